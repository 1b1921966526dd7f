"""The verifier: numbered cases with the engine's excerpts, and one verdict for each.

It serves P6, external verifiers, and the loop's reproduction, adversaries and feedback checks.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from itertools import batched
from typing import Any

from pydantic import BaseModel, create_model

from anvil.engine.masking import mask_secrets
from anvil.engine.merging import compute_fingerprint, get_anchor_excerpt
from anvil.engine.records import RawFinding, VerifierVerdict
from anvil.engine.replies import parse_json_reply, parse_numbered_verdicts
from anvil.engine.schema import build_compact_schema
from anvil.engine.symbol_references import RowLocation, find_referenced_rows
from anvil.engine.text import format_count, wrap_in_code_fence
from anvil.models.budget import UsageTracker
from anvil.models.messages import Prompt
from anvil.models.session import ModelSession, gather_all
from anvil.pipeline.anchoring import get_rule_subject, parse_protected_subject
from anvil.pipeline.planning import Plan
from anvil.pipeline.splitting import CallError, SplittingCall, split_sequence

VERIFIER_BATCH_SIZE = 25
"""The maximum number of findings in one verifier request."""
_CONTEXT_LINES = 12
_CONTEXT_CHARS = 240


@dataclass(frozen=True)
class VerifierCase:
    """One item that gets a verdict."""

    text: str
    finding_keys: Sequence[str] = ()
    """The fingerprints or loop ids of the findings that it concerns, for the transcript."""
    finding: RawFinding | None = None
    """If set, the prompt also contains the source lines that its message refers to."""


@dataclass(frozen=True)
class MissingVerdicts:
    """The number of cases that got no verdict. `error` is None if a valid reply omitted them."""

    count: int
    error: CallError | None = None

    @property
    def reason(self) -> str:
        cause = self.error or "the verifier gave no valid verdict"
        return f"{format_count(self.count, 'finding')} not verified: {cause}"


@dataclass
class VerifierResult[VerdictT]:
    """The verdicts by 0-based case index, and an account of every case that has none."""

    verdicts: dict[int, VerdictT] = field(default_factory=dict)
    missing: list[MissingVerdicts] = field(default_factory=list)

    def add_batch(self, indexes: Sequence[int], reply: Mapping[int, VerdictT] | CallError) -> None:
        """Add the reply to the cases at `indexes`: verdicts by 1-based number, or the call's error."""
        if isinstance(reply, Exception):
            self.missing.append(MissingVerdicts(len(indexes), reply))
            return
        self.verdicts |= {indexes[number - 1]: verdict for number, verdict in reply.items()}
        if len(reply) < len(indexes):
            self.missing.append(MissingVerdicts(len(indexes) - len(reply)))


@dataclass(frozen=True)
class Verifier[VerdictT: BaseModel]:
    """The instructions and the verdict type of one verifying role."""

    plan: Plan
    role: str
    label: str
    system: str
    verdict_type: type[VerdictT]
    has_tools: bool = False
    """Whether the model can call the pack's evidence tools."""
    has_exact_count: bool = True
    """Whether the reply schema fixes the number of verdicts, as a small model otherwise adds extra ones."""

    def build_prompt(self, cases: Sequence[VerifierCase]) -> Prompt:
        """Build the prompt for `cases`, numbered from 1."""
        sections = [f"Finding {number}\n{case.text}" for number, case in enumerate(cases, 1)]
        sections += _format_referenced_lines(self.plan, [case.finding for case in cases if case.finding])
        return Prompt(
            role=self.role,
            label=self.label,
            system=self.system,
            user="\n\n".join(sections),
            reply_schema=_build_reply_schema(self.verdict_type, len(cases) if self.has_exact_count else None),
        )

    def parse_verdicts(self, data: Any, case_count: int) -> dict[int, VerdictT]:
        """Mask the JSON reply `data`, and return its verdicts by 1-based number."""
        masked_data = mask_secrets(data, set(self.plan.secrets))
        return parse_numbered_verdicts(self.verdict_type, masked_data, case_count)

    async def request_verdicts(
        self,
        session: ModelSession,
        model: str,
        cases: Sequence[VerifierCase],
        *,
        sample: str,
        usage_tracker: UsageTracker,
        reviewer: str | None = None,
    ) -> VerifierResult[VerdictT]:
        """Request verdicts in batches. A batch that exceeds the context length is split."""

        def build_batch_prompt(indexes: Sequence[int]) -> Prompt:
            return self.build_prompt([cases[index] for index in indexes])

        async def send_prompt(indexes: Sequence[int], prompt: Prompt) -> dict[int, VerdictT]:
            return await session.call_model(
                model,
                prompt,
                lambda text: self.parse_verdicts(parse_json_reply(text), len(indexes)),
                sample=sample,
                subject=self.plan.subject if self.has_tools else None,
                usage_tracker=usage_tracker,
                settings=self.plan.settings,
                reviewer=reviewer,
                finding_keys=dict.fromkeys(key for index in indexes for key in cases[index].finding_keys),
            )

        call = SplittingCall(
            session, model, self.plan.settings, sample, build_batch_prompt, split_sequence, send_prompt
        )
        batches = batched(range(len(cases)), VERIFIER_BATCH_SIZE, strict=False)
        result = VerifierResult[VerdictT]()
        for parts in await gather_all(map(call.request_parts, batches)):
            for indexes, reply in parts:
                result.add_batch(indexes, reply)
        return result


@cache
def _build_reply_schema(verdict_type: type[BaseModel], verdict_count: int | None) -> dict[str, Any]:
    schema = build_compact_schema(create_model("Reply", verdicts=(list[verdict_type], ...)))  # type: ignore[valid-type]
    if verdict_count is not None:
        schema["properties"]["verdicts"] |= {"minItems": verdict_count, "maxItems": verdict_count}
    return schema


def format_finding_evidence(plan: Plan, finding: RawFinding) -> str:
    """Format a finding's claim, location and source excerpt for a verifier."""
    anchor = finding.anchor
    lines = [f"Claim: {' '.join(finding.remark.message.split())}", f"At: {anchor.location}"]
    if anchor.fact:
        lines.append(f"Recomputed: {anchor.fact}")
    for line in get_anchor_excerpt(anchor, plan.subject.documents, _CONTEXT_LINES):
        text = line.text if line.quoted or anchor.start is None else _truncate_line(line.text)
        text = _clip_to_quote(text, finding.remark.quote or "", plan.settings.bundle_chars // 4)
        lines.append(f"{'>' * line.quoted}{line.number} {line.mark}{text}")
    return wrap_in_code_fence("\n".join(lines))


def _clip_to_quote(line: str, quote: str, context_chars: int) -> str:
    """Return `line`, or if it is very long, its quoted part with `context_chars` characters around it."""
    context_chars = max(context_chars, 2000)
    if len(line) <= len(quote) + context_chars:
        return line
    offsets = (line.find(part.strip()) for part in quote.split("\n") if part.strip())
    start = max(0, next((offset for offset in offsets if offset >= 0), 0) - context_chars // 2)
    end = start + len(quote) + context_chars
    return "…" * (start > 0) + line[start:end] + "…" * (end < len(line))


def _truncate_line(text: str) -> str:
    return text[:_CONTEXT_CHARS] + "…" if len(text) > _CONTEXT_CHARS else text


def _format_referenced_lines(plan: Plan, findings: Sequence[RawFinding]) -> list[str]:
    """Format the bundle's lines that the claims refer to and that no claim's excerpt contains."""
    documents = plan.subject.documents
    claims, excerpt_rows = [], set[RowLocation]()
    for finding in findings:
        anchor = finding.anchor
        if (
            anchor.path in plan.bundle_documents_by_path
            and anchor.start is not None
            and anchor.end is not None
        ):
            claims.append((finding.remark.message, plan.bundle_documents_by_path[anchor.path]))
            rows = documents[anchor.path].get_excerpt_row_indexes(
                anchor.side or "new", anchor.start, anchor.end, _CONTEXT_LINES
            )
            excerpt_rows |= {(anchor.path, index) for index in rows}
    referenced_rows = {
        location
        for message, bundle_documents in claims
        for location in find_referenced_rows(message, bundle_documents, excerpt_rows)
    }
    lines = []
    for path, index in sorted(referenced_rows):
        if (path, index - 1) not in referenced_rows:
            lines.append(f"## {path}")
        row = documents[path].rows[index]
        lines.append(f"{row.display_number} {row.mark}{_truncate_line(row.text.rstrip())}")
    return ["Other source that the claims name:\n" + wrap_in_code_fence("\n".join(lines))] if lines else []


def create_finding_verifier(plan: Plan, findings: Sequence[RawFinding]) -> Verifier[VerifierVerdict]:
    """Create the verifier of P6, which gets no tools, for the anchored `findings` of one pass."""
    label = next((finding.bundle for finding in findings), None) or "submitted"
    return Verifier(plan, "verify", label, plan.prompts.verifier_prompt, VerifierVerdict)


def build_finding_cases(plan: Plan, findings: Sequence[RawFinding]) -> list[VerifierCase]:
    """Build the cases of P6, which contain only each finding's message and the engine's excerpts."""
    return [
        VerifierCase(format_finding_evidence(plan, finding), [compute_fingerprint(finding)], finding)
        for finding in findings
    ]


def build_verifier_prompt(plan: Plan, findings: Sequence[RawFinding]) -> Prompt:
    """Build the prompt of P6 for the anchored `findings`."""
    return create_finding_verifier(plan, findings).build_prompt(build_finding_cases(plan, findings))


def attach_verdicts(
    plan: Plan, findings: Sequence[RawFinding], verdicts: Mapping[int, VerifierVerdict]
) -> list[RawFinding]:
    """Return the findings with their `verdicts`, by index. The verifier's subject replaces the reviewer's."""
    return [
        finding.model_copy(
            update={
                "verdict": verdict.verdict,
                "verdict_reason": verdict.reason,
                "verdict_confidence": verdict.confidence,
                "protected": get_rule_subject(plan, finding.remark, finding.anchor)
                or parse_protected_subject(verdict.subject),
            }
        )
        if (verdict := verdicts.get(index))
        else finding
        for index, finding in enumerate(findings)
    ]
