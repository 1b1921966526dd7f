"""Grouping findings into fix plans, each the size of one commit, and naming their commits."""

import re
from collections.abc import Sequence
from pathlib import PurePosixPath
from textwrap import shorten

from anvil.engine.records import SEVERITIES, Finding
from anvil.engine.text import escape_control_characters
from anvil.fix_loop.deduplication import is_deletion
from anvil.fix_loop.ids import ID_PATTERN, make_id
from anvil.fix_loop.records import FixPlan, Loop, TrackedFinding

_CONVENTIONAL_SUBJECT = re.compile(
    r"(?:fix|feat|refactor|perf|test|docs|style|build|ci|chore|revert)(?:\([^()]+\))?!?: \S"
)
_RISK_PATTERNS = frozendict(
    {
        "dependency": r"\b(?:dependenc\w+|librar(?:y|ies)|pip install|npm install)\b",
        "non-local": r"\b(?:callers?|call sites?|everywhere|public api|across)\b",
        "abstraction": r"\b(?:abstraction|extract|introduce|refactor|base class)\w*",
        "sensitive": r"\b(?:auth(?!or\b)|secur|schema|migrat|concurren|race\b|locks?\b|config)",
    }
)


def plan_fixes(loop: Loop, items: Sequence[TrackedFinding]) -> list[FixPlan]:
    """Return one plan per file, most severe first.

    Deletions get a separate plan, so that they can be rejected separately.
    """
    groups: dict[tuple[str, bool], list[TrackedFinding]] = {}
    for item in sorted(items, key=lambda item: (SEVERITIES.index(item.finding.severity), item.finding.path)):
        groups.setdefault((item.finding.path, is_deletion(item.finding)), []).append(item)
    plans = []
    for ordinal, ((path, deletion), group) in enumerate(groups.items(), len(loop.plans) + 1):
        text = " ".join([path, *(f"{item.finding.message} {item.finding.fix or ''}" for item in group)])
        risks = [risk for risk, pattern in _RISK_PATTERNS.items() if re.search(pattern, text, re.IGNORECASE)]
        plans.append(
            FixPlan(
                id=make_id(loop.context.run_ordinal, len(loop.rounds), "P", ordinal),
                round=len(loop.rounds),
                items=tuple(item.id for item in group),
                subject=format_commit_subject("", group[0].finding),
                risks=("deletion", *risks) if deletion else tuple(risks),
            )
        )
    return plans


def format_commit_subject(proposed: str, primary_finding: Finding) -> str:
    """Return `proposed` as a Conventional Commit subject, deriving missing parts from `primary_finding`."""
    line = " ".join(escape_control_characters(proposed.strip().partition("\n")[0]).split())
    if not _CONVENTIONAL_SUBJECT.match(line):
        scope = re.sub(r"[^\w.-]+", "-", PurePosixPath(primary_finding.path).stem)[:24] or "code"
        description = line or " ".join(
            escape_control_characters(ID_PATTERN.sub("", primary_finding.message)).split()
        ).lstrip(": ")
        commit_type = "refactor" if is_deletion(primary_finding) else "fix"
        line = f"{commit_type}({scope}): {description.rstrip('.') or 'address a finding'}"
    short = shorten(line, 72, placeholder="…")
    return short if _CONVENTIONAL_SUBJECT.match(short) else line[:72]
