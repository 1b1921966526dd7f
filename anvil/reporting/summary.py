"""Plain-text summaries and counts of a run, shared by all formats."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from anvil.engine.records import Anchor
from anvil.engine.run import Run, Usage
from anvil.engine.specs import normalize_spec
from anvil.engine.text import format_count, join_first_names
from anvil.engine.unread import (
    INCOMPLETE_REASONS,
    format_unread_count,
    format_unread_groups,
    format_unread_remedy,
)

CHECKS_ONLY = "Only deterministic checks ran, and no model."

_PREDICATE_DESCRIPTIONS = frozendict(
    {
        "secret": "never sent",
        "user-exclude": "your exclude globs",
        "extension": "not a kind that is reviewed",
        "default-path": "left out unless you include it",
        "too-large": "over max_bytes",
        "max_candidates": "past that limit",
    }
)


@dataclass(frozen=True)
class FunnelStage:
    """One stage of the funnel: how many items remain after it, and how many it removed for each reason."""

    unit: str
    name: str
    left: int
    lost: dict[str, int]


def compute_funnel(run: Run) -> list[FunnelStage]:
    """Count the candidates from listed to reviewed, and the findings from reported to kept."""
    stages: list[FunnelStage] = []

    def add_stage(name: str, reasons: Iterable[str]) -> None:
        removed_counts = dict(Counter(reasons).most_common())
        stages.append(
            FunnelStage(stages[-1].unit, name, stages[-1].left - sum(removed_counts.values()), removed_counts)
        )

    unreviewed_candidates = [c for c in run.candidates if c.outcome in ("failed", "skipped")]
    stages.append(FunnelStage("candidates", "listed", len(run.candidates), {}))
    add_stage("admitted", (c.reason for c in run.candidates if c.outcome == "excluded"))
    add_stage("reviewed", (f"{c.outcome}: {c.reason}" for c in unreviewed_candidates))

    malformed = ["malformed" for problem in run.problems if problem.stage == "finding"]
    stages.append(FunnelStage("findings", "raised", len(run.raised) + len(malformed), {}))
    add_stage("distinct", malformed + ["merged into another"] * (len(run.raised) - len(run.findings)))
    add_stage("anchored", (f"deferred: {f.anchor.tier}" for f in run.findings if not f.anchor.anchored))
    not_kept = [f for f in run.findings if f.anchor.anchored and f.disposition != "kept"]
    add_stage("kept", (f"{f.disposition}: {f.reason}" for f in not_kept))
    return stages


def format_headline(run: Run) -> str:
    """Summarise what was reviewed and found, whether a model took part, and which files were not read."""
    sentences = [_format_counts(run), *format_caveats(run)]
    return " ".join(sentences)


def format_caveats(run: Run) -> list[str]:
    """Return the warnings that keep a result with no findings from being mistaken for a clean one."""
    sentences = [CHECKS_ONLY] if run.is_checks_only else []
    if unread := run.unread:
        paths = list(dict.fromkeys(file.path for file in unread))
        sentences.append(f"{format_unread_count(unread)}: {join_first_names(paths, 5)}.")
    return sentences


def format_unread_details(run: Run) -> list[str]:
    """List the unread files by reason, with the remedy. Failed and skipped requests are listed elsewhere."""
    files = [file for file in run.unread if file.reason not in INCOMPLETE_REASONS]
    return [*format_unread_groups(files), format_unread_remedy(files)] if files else []


def _format_counts(run: Run) -> str:
    """Format the numbers of findings and candidates, after the status if the run is not complete."""
    outcomes: Counter[str] = Counter(candidate.outcome for candidate in run.candidates)
    dispositions: Counter[str] = Counter(finding.disposition for finding in run.findings)

    def format_other_counts(counts: Counter[str], *names: str) -> str:
        listed = ", ".join(f"{counts[name]:,} {name}" for name in names if counts[name])
        return f" ({listed})" if listed else ""

    if outcomes["excluded"] == len(run.candidates) and not run.findings and run.status == "complete":
        reason = (
            f"{format_count(len(run.candidates), 'candidate')} excluded"
            if run.candidates
            else "no candidates"
        )
        return f"{'Nothing was reviewed' if run.unread else 'There was nothing to review'}: {reason}."
    coverage_summary = (
        f"{outcomes['reviewed']:,} of {format_count(len(run.candidates), 'candidate')} reviewed"
    )
    coverage_summary += format_other_counts(outcomes, "failed", "skipped", "excluded")
    if run.status == "failed":
        return f"The review FAILED, so it says nothing about the input: {coverage_summary}."
    finding_summary = f"{format_count(dispositions['kept'], 'finding')} kept"
    finding_summary += format_other_counts(dispositions, "deferred", "dropped")
    prefix = "The review is PARTIAL: " if run.status == "partial" else ""
    return f"{prefix}{finding_summary}; {coverage_summary}."


def format_usage(usage: Usage) -> str:
    """Return text such as `3 requests, 9,100 tokens in and 420 out, $0.034`."""
    if not usage.requests:
        return "no request"
    price = "at no known price" if usage.usd is None else f"${usage.usd:,.{2 if usage.usd >= 1 else 4}f}"
    tokens = f"{usage.input_tokens:,} tokens in and {usage.output_tokens:,} out"
    return f"{format_count(usage.requests, 'request')}, {tokens}, {price}"


def format_run_cost(run: Run) -> str:
    replayed = f"; {format_count(run.usage.cached, 'reply', 'replies')} replayed" if run.usage.cached else ""
    return format_usage(run.usage) + replayed


def group_unreviewed_paths(candidates: Iterable[Any]) -> dict[tuple[str, str], list[str]]:
    """Group the unreviewed paths of a run or a plan by (outcome, reason), failures first."""
    paths: dict[tuple[str, str], dict[str, None]] = {}
    for candidate in sorted(candidates, key=lambda candidate: candidate.outcome == "excluded"):
        if candidate.reason or candidate.outcome in ("failed", "skipped"):
            outcome = "partly reviewed" if candidate.outcome == "reviewed" else candidate.outcome
            description = _PREDICATE_DESCRIPTIONS.get(candidate.reason)
            reason = f"{candidate.reason} ({description})" if description else candidate.reason
            paths.setdefault((outcome, reason), {})[candidate.path] = None
    return {key: list(listed) for key, listed in paths.items()}


def format_problems(run: Run) -> list[str]:
    """Describe the malformed findings and missing verdicts, with a count for repeats."""
    counts = Counter(
        f"{format_model_names(p.reviewer)}: "
        f"{'a malformed finding: ' if p.stage == 'finding' else ''}{p.reason}"
        for p in run.problems
        if p.stage != "review"
    )
    return [text + (f" ({count:,} times)" if count > 1 else "") for text, count in counts.items()]


def format_unanchored_reason(anchor: Anchor) -> str:
    """Return a sentence that explains why `anchor` has no location."""
    copies = f" ({join_first_names(anchor.ambiguous_in, 20)})" if anchor.ambiguous_in else ""
    return f"Not anchored: {anchor.detail.rstrip('.') or anchor.tier}{copies}."


def format_model_names(*specs: str) -> str:
    """Join model specs for display. A recording is shown by its file name."""
    return ", ".join(map(normalize_spec, specs))
