"""The retry policy: which failures are retried, and which stop all of a model's requests."""

import random

from anvil.engine.settings import Settings
from anvil.models.messages import (
    AccountFailure,
    ForbiddenFailure,
    ModelFailure,
    OverloadFailure,
    TransientFailure,
)

INITIAL_DELAY_SECONDS = 0.5
_MAX_BACKOFF_MULTIPLIER = 40
_MAX_RETRY_AFTER_SECONDS = 300
_OVERLOAD_RETRIES = 13
"""The backoff delays of this many retries add up to between 86 and 172 seconds."""
_CONNECTION_RETRIES = 2
_FORBIDDEN_LIMIT = 16
"""A firewall can answer HTTP 403 to one prompt, so only this many in sequence imply a missing permission."""


class RetryPolicy:
    """The retry decisions for one model, which depend on the outcomes of its other requests."""

    def __init__(self) -> None:
        self.success_count = 0
        self._is_unavailable = False
        self._forbidden_count = 0
        self._final_error: str | None = None

    def raise_final_error(self) -> None:
        """Raise `ModelFailure` if an earlier failure implies that no request can succeed."""
        if self._final_error is not None:
            raise ModelFailure(f"{self._final_error} (from an earlier request; this one was not sent)")

    def record_success(self) -> None:
        self.success_count += 1
        self._is_unavailable, self._forbidden_count = False, 0

    def get_retry_delay(
        self, failure: ModelFailure, retry_count: int, initial_success_count: int, settings: Settings
    ) -> float:
        """Return the seconds to wait before the next attempt, or raise `failure` if there is none.

        `initial_success_count` is `success_count` at the time of the request's first attempt.
        """
        if not isinstance(failure, TransientFailure):
            self._forbidden_count += isinstance(failure, ForbiddenFailure)
            if isinstance(failure, AccountFailure) or self._forbidden_count >= _FORBIDDEN_LIMIT:
                self._final_error = self._final_error or str(failure)
            raise failure
        is_overload = isinstance(failure, OverloadFailure)
        max_retries = settings.retries
        if max_retries is None:
            if self._is_unavailable:
                raise failure
            max_retries = _OVERLOAD_RETRIES if is_overload else _CONNECTION_RETRIES
        if retry_count >= max_retries:
            # A timeout can be specific to one prompt.
            if self.success_count == initial_success_count and (is_overload or not failure.may_be_billed):
                self._is_unavailable = True
            raise failure
        retry_after = failure.retry_after or 0
        if retry_after > _MAX_RETRY_AFTER_SECONDS:
            self._final_error = f"{failure} (Retry-After is {retry_after:.0f} s, which is too long)"
            raise ModelFailure(self._final_error) from None
        multiplier = min(1 << retry_count, _MAX_BACKOFF_MULTIPLIER)
        return max(retry_after, INITIAL_DELAY_SECONDS * multiplier * random.uniform(0.5, 1))
