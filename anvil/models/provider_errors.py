"""Classify the exceptions of pydantic-ai and the providers' SDKs."""

import re

lazy from pydantic_ai import exceptions

from anvil.engine.errors import AnvilError, InputError
from anvil.engine.model_config import ModelConfig
from anvil.models.messages import (
    AccountFailure,
    ContextLengthExceeded,
    ForbiddenFailure,
    ModelFailure,
    OverloadFailure,
    TransientFailure,
    sanitize_error_message,
)

# The messages of llama.cpp, vLLM, Ollama, LM Studio and TGI, where pydantic-ai has no category for it.
_CONTEXT_ERROR = re.compile(
    r"(?i)exceeds? the (?:\w+ )?context|context (?:size|length|window) (?:has been |is )?exceeded"
    r"|context_length_exceeded|maximum (?:context|model) length|(?:prompt|input) is too long"
    r"|context length of only|`inputs` tokens \+ `max_new_tokens`"
)
_QUOTA_ERROR = re.compile(r"(?i)insufficient_quota|credit balance is too low")
_FILTER_ERROR = re.compile(r"(?i)content_filter|content_policy_violation|usage polic")
_GATEWAY_STATUSES = (502, 504, 524)
"""A proxy gave up on the upstream server, which may have completed the request."""


def classify_error(error: Exception, config: ModelConfig) -> AnvilError:
    """Return the error to raise for an exception from a request to the model of `config`."""
    status = error.status_code if isinstance(error, exceptions.ModelHTTPError) else None
    api_error = error if isinstance(error, exceptions.ModelAPIError) else None
    detail = f"HTTP {status}: {api_error.body}" if status and api_error else str(error) or repr(error)

    def describe_error(summary: str) -> str:
        return sanitize_error_message(f"{config.model} {summary} ({detail})", config.api_key_env)

    def create_transient_failure(
        summary: str, failure_type: type[TransientFailure] = TransientFailure, *, may_be_billed: bool = False
    ) -> ModelFailure:
        may_be_billed = may_be_billed or status in _GATEWAY_STATUSES
        if getattr(error, "provider_retry_hint", None) is False:
            return ModelFailure(describe_error(summary), may_be_billed=may_be_billed)
        retry_after = api_error.retry_after if api_error else None
        return failure_type(describe_error(summary), retry_after, may_be_billed=may_be_billed)

    if (
        isinstance(error, exceptions.ModelContextWindowExceededError)
        or status == 413
        or (api_error and status != 429 and _CONTEXT_ERROR.search(detail))
    ):
        return ContextLengthExceeded(describe_error("rejected the request as exceeding its context window"))
    if _is_unsent_request(error):
        if "over Chat Completions" in detail:
            name = config.model.partition(":")[2]
            detail = f"it accepts no tools while it reasons over Chat Completions; use openai:{name}"
        return InputError(describe_error("does not support this request, so it was not sent"))
    if isinstance(error, exceptions.ModelQuotaExceededError) or status == 402 or _QUOTA_ERROR.search(detail):
        return AccountFailure(describe_error("has exhausted the account's quota or credit"))
    if isinstance(error, exceptions.ContentFilterError) or (
        status in (400, 403) and _FILTER_ERROR.search(detail)
    ):
        return ModelFailure(describe_error("blocked the request with a content filter"))
    if status == 403:
        return ForbiddenFailure(describe_error("denied permission for the request"))
    if isinstance(error, exceptions.ModelAuthenticationError) or status == 401:
        return AccountFailure(describe_error("rejected the API key: authentication failed"))
    if isinstance(error, exceptions.ModelRateLimitError) or status == 429:
        return create_transient_failure("is rate limited", OverloadFailure)
    if isinstance(error, exceptions.ModelOverloadedError) or status == 529:
        return create_transient_failure("is overloaded", OverloadFailure)
    was_sent = getattr(error, "phase", None) not in ("pool", "connect")
    if isinstance(
        error, exceptions.ModelTimeoutError | exceptions.ModelRequestTimeout | TimeoutError
    ) or status in (408, 504, 524):
        return create_transient_failure("timed out", may_be_billed=was_sent)
    if isinstance(error, exceptions.ModelConnectionError):
        return create_transient_failure(
            "closed the connection" if was_sent else "could not be reached", may_be_billed=was_sent
        )
    if isinstance(error, exceptions.ModelEmptyResponseError):
        return create_transient_failure("sent an empty response", may_be_billed=True)
    if status is None and isinstance(error, exceptions.ModelServerError | exceptions.ModelUnavailableError):
        return create_transient_failure("had a server error", may_be_billed=True)
    if status is not None and (status == 409 or (status >= 500 and status not in (501, 505))):
        return create_transient_failure(
            "is unavailable" if status == 503 else "had a server error", OverloadFailure
        )
    if status == 404 or isinstance(error, exceptions.ModelNotFoundError):
        return AccountFailure(describe_error("was not found: check the model name and the endpoint"))
    if status is not None or isinstance(error, exceptions.ModelRequestRejectedError):
        return ModelFailure(describe_error("rejected the request"))
    return ModelFailure(describe_error("sent no valid response"), may_be_billed=True)


def _is_unsent_request(error: Exception) -> bool:
    """Whether pydantic-ai rejected the request itself, without contacting the provider."""
    if isinstance(error, exceptions.ModelHTTPError):
        return False
    if isinstance(error, exceptions.ModelRequestRejectedError):
        return error.body is None and error.provider_error_code is None
    return isinstance(error, exceptions.UserError)
