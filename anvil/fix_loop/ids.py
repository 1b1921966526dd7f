"""The ids of findings and fix plans: `RAV-RUN3-R2-F001` on a pull request, and `RAV-R2-F001` locally."""

import re
from typing import Literal

ID_PATTERN = re.compile(
    r"\bRAV-(?:RUN[1-9][0-9]*-)?R[1-9][0-9]*-[FP](?:00[1-9]|0[1-9][0-9]|[1-9][0-9]{2,})(?![0-9A-Za-z])"
)
LEGACY_ID_PATTERN = re.compile(r"\b(?:RAV[FW]|[FW]-)[0-9]{3,}\b")
"""Id formats in old comments. They are recognised as aliases and never assigned."""


def make_id(run_ordinal: int | None, round_number: int, kind: Literal["F", "P"], ordinal: int) -> str:
    """Return the id of a finding (F) or fix plan (P) that was created in round `round_number`.

    `run_ordinal` is the pull request's trusted run number, or None for a local loop.
    """
    return f"RAV-{f'RUN{run_ordinal}-' if run_ordinal else ''}R{round_number}-{kind}{ordinal:03}"


def is_valid_id(text: str) -> bool:
    return ID_PATTERN.fullmatch(text) is not None
