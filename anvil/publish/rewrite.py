"""The clarity pass: a model rewrites a loop's findings, and a rewrite is used only if it passes an audit."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal

from anvil.engine.errors import AnvilError
from anvil.engine.masking import mask_secrets
from anvil.engine.records import CaseInsensitive, Record
from anvil.engine.replies import MalformedReplyError, parse_reply_as
from anvil.engine.schema import build_compact_schema
from anvil.engine.text import wrap_in_code_fence
from anvil.models.budget import UsageTracker
from anvil.models.messages import Prompt
from anvil.models.session import ModelSession, gather_all
from anvil.packs.rule_loader import read_prompts
from anvil.reporting.publication import RewriteResult, Wording
from anvil.reporting.report import Row

_BATCH_SIZE = 20
_WORD = re.compile(r"[@#]?\w+(?:(?:[./:-]|://)\w+)*")
_CODE_TOKEN = re.compile(r"[\d_./:@#]|[a-z][A-Z]")
_ABBREVIATIONS = {"e.g", "i.e", "E.g", "I.e", "and/or"}
"""Abbreviations that match `_CODE_TOKEN` but that a rewrite may expand."""


class _Rewording(Record):
    rows: list[Wording]


class _Audit(Record):
    id: str
    verdict: Annotated[Literal["pass", "fail"], CaseInsensitive]
    reason: str = ""


class _Audits(Record):
    audits: list[_Audit]


class _RewriteRejectedError(AnvilError):
    """A rewrite failed validation or its audit."""


async def rewrite_findings(
    rows: Sequence[Row], session: ModelSession, models: Sequence[str], timeout: float
) -> RewriteResult:
    """Rewrite `rows` with the first model. The next two audit it, or new samples if there is only one."""
    rewriter = _Rewriter(session, models, timeout)
    batches = [rows[start : start + _BATCH_SIZE] for start in range(0, len(rows), _BATCH_SIZE)]
    try:
        edited = await gather_all(rewriter.rewrite_batch(batch) for batch in batches)
    except AnvilError as error:
        return RewriteResult(fallback=str(error), usage=rewriter.usage_tracker.usage)
    return RewriteResult(
        wordings=tuple(rewrite for batch in edited for rewrite in batch), usage=rewriter.usage_tracker.usage
    )


def find_rewrite_error(source: Wording, rewritten: Wording) -> str | None:
    """Return why `rewritten` is invalid, such as a changed identifier or number, or None if it is valid."""
    if not rewritten.issue.strip() or bool(rewritten.fix.strip()) != bool(source.fix.strip()):
        return "it lost its issue, or lost or gained a fix"
    before, after = f"{source.issue}\n{source.fix}", f"{rewritten.issue}\n{rewritten.fix}"
    if len(after) > 2 * len(before) + 120:
        return "it is far longer than its source"
    for verb, text, other in (("lost", before, after), ("invented", after, before)):
        words = {*_WORD.findall(other), *_ABBREVIATIONS}
        missing = [word for word in _WORD.findall(text) if _CODE_TOKEN.search(word) and word not in words]
        spans = re.findall("`([^`]+)`", text)
        missing += [span for span in spans if not re.search(rf"(?<!\w){re.escape(span)}(?!\w)", other)]
        if missing:
            return f"it {verb} {missing[0]!r}"
    return None


def _get_original_text(row: Row) -> Wording:
    return Wording(id=row.id, issue=row.finding.message, fix=row.finding.fix or "")


def _get_rewrite_mode(row: Row) -> str:
    return "boundary" if row.state != "active" else "required" if row.is_significant else "suggested"


def _check_one_entry_per_id(entries: Sequence[Wording | _Audit], rows: Sequence[Any]) -> None:
    if sorted(answer.id for answer in entries) != sorted(row["id"] for row in rows):
        raise MalformedReplyError("give exactly one entry for each id")


def _parse_rewrites(text: str, rows: Sequence[Any]) -> list[Wording]:
    _check_one_entry_per_id(rewrites := parse_reply_as(_Rewording, text).rows, rows)
    return [Wording.model_validate(mask_secrets(rewrite.model_dump())) for rewrite in rewrites]


def _parse_audits(text: str, rows: Sequence[Any]) -> list[_Audit]:
    _check_one_entry_per_id(audits := parse_reply_as(_Audits, text).audits, rows)
    return audits


@dataclass
class _Rewriter:
    session: ModelSession
    models: Sequence[str]
    timeout: float
    usage_tracker: UsageTracker = field(default_factory=UsageTracker)

    async def rewrite_batch(self, rows: Sequence[Row]) -> list[Wording]:
        """Rewrite and audit `rows`.

        Failed rows are retried once, and two new auditors then check every row.
        """
        sources = {row.id: _get_original_text(row) for row in rows}
        requests = {row.id: {**sources[row.id].model_dump(), "mode": _get_rewrite_mode(row)} for row in rows}
        pending, drafts = list(requests.values()), {}
        for attempt in range(2):
            for draft in await self._call_model("reword", 0, attempt, pending):
                if error := find_rewrite_error(sources[draft.id], draft):
                    raise _RewriteRejectedError(f"the rewording of {draft.id} is invalid: {error}")
                drafts[draft.id] = draft
            changed = {name: d.model_dump(exclude={"id"}) for name, d in drafts.items() if d != sources[name]}
            errors = await self._audit_rewrites(
                [{**requests[name], "rewording": new} for name, new in changed.items()], attempt
            )
            if not errors:
                return [drafts[name] for name in changed]
            pending = [
                {**requests[name], "attempt": changed[name], "faults": reason}
                for name, reason in errors.items()
            ]
        raise _RewriteRejectedError(f"the rewording of {', '.join(errors)} failed its audit after one repair")

    async def _audit_rewrites(self, rows: list[dict[str, Any]], attempt: int) -> dict[str, list[str]]:
        """Return the reasons for each row that either of two independent auditors fails."""
        errors: dict[str, list[str]] = {}
        for audits in await gather_all(
            self._call_model("audit", model_index, attempt, rows) for model_index in (1, 2) if rows
        ):
            for audit in audits:
                if audit.verdict == "fail":
                    errors.setdefault(audit.id, []).append(audit.reason)
        return errors

    async def _call_model(
        self, role: str, model_index: int, attempt: int, rows: list[dict[str, Any]]
    ) -> list[Any]:
        reply, read = (_Rewording, _parse_rewrites) if role == "reword" else (_Audits, _parse_audits)
        prompt = Prompt(
            role=role,
            label=rows[0]["id"],
            system=read_prompts(Path(__file__).with_name("prompts"), ("reword", "audit"))[role],
            user=wrap_in_code_fence(json.dumps(rows, ensure_ascii=False, indent=1), "json"),
            reply_schema=build_compact_schema(reply),
        )
        return await self.session.call_model(
            self.models[model_index % len(self.models)],
            prompt,
            partial(read, rows=rows),
            sample=f"{model_index}/{attempt}",
            usage_tracker=self.usage_tracker,
            finding_keys=[row["id"] for row in rows],
            settings=self.session.settings.model_copy(update={"timeout": self.timeout}),
        )
