"""Counting the outcomes of trials, diagnosing gaps, and finding regressions against a baseline."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Literal

from pydantic import ConfigDict

from anvil.engine.records import Record
from anvil.engine.text import format_count
from anvil.probing.claims import UNREPORTABLE_KIND, Truth
from anvil.probing.trials import MODES, REQUIRED_MODES, Mode, Trial

Diagnosis = Literal[
    "no gap", "a", "b", "c", "d", "failed to load", "false anchors", "wrong refusals", "no claims"
]

DIAGNOSIS_DESCRIPTIONS: dict[Diagnosis, str] = {
    "no gap": "Every true claim anchors under M2, M3 and full, and no false claim under any mode.",
    "a": "The documents contain what the missed claims need, and the anchorer does not read it.",
    "b": "The pack does not read its structure from a document, so the convention document does not help.",
    "c": "The plan's context is sufficient, but the context that a real run passes to the anchorer is not.",
    "d": "Only the convention document works: pass it, or give each candidate its `part` of the input.",
    "failed to load": "The pack could not be run, and no fallback was used.",
    "false anchors": "A false or ambiguous claim was anchored, or a true one at the wrong location.",
    "wrong refusals": "The anchorer has the context that it needs, and still refuses true claims.",
    "no claims": "There was no true claim to measure: the pack has no fixture, or nothing was admitted.",
}


class Refusal(Record):
    claim: str
    """The claim's id."""
    truth: Truth
    kind: str
    path: str
    tier: str
    reason: str


class ProbeRow(Record):
    """The counts of one domain in one mode."""

    model_config = ConfigDict(extra="ignore")

    format: Literal[1] = 1
    domain: str
    mode: Mode
    positives: int
    anchored: int
    """True claims that were anchored at their expected location."""
    negatives: int
    """False and ambiguous claims."""
    false_anchors: int
    """Negatives that were anchored, and true claims that were anchored at another location."""
    diagnosis: Diagnosis | None = None
    """The diagnosis of the domain, which is the same in each of its rows."""
    error: str | None = None
    wrong: tuple[str, ...] = ()
    """The ids of the missed claims and the false anchors."""
    refusals: tuple[Refusal, ...] = ()

    @property
    def anchored_share(self) -> float:
        return self.anchored / self.positives if self.positives else 0.0


def diagnose_trials(trials: Sequence[Trial]) -> Diagnosis:
    """Return the first diagnosis that matches one domain's trials."""
    if any(trial.get_outcome(mode) == "false anchor" for trial in trials for mode in MODES):
        return "false anchors"
    if not any(trial.labelled.truth == "true" for trial in trials):
        return "no claims"
    missed = {mode: [trial for trial in trials if trial.get_outcome(mode) == "missed"] for mode in MODES}
    if not any(missed[mode] for mode in REQUIRED_MODES):
        return "no gap"
    if missed["full"] and not (missed["M1"] and missed["M3"]):
        return "c"
    if not missed["M2"]:
        return "d"
    if all(trial.documents_suffice for trial in missed["M2"]):
        return "a"
    # `no-documents` means that the anchorer received the locator but not the input's structure.
    lacks_structure = any(
        t.get_outcome("full") == "anchored"
        or (t.anchors["M2"].tier == "no-documents" and t.labelled.kind != UNREPORTABLE_KIND)
        for t in missed["M2"]
    )
    return "b" if lacks_structure else "wrong refusals"


def count_outcomes_by_mode(domain: str, trials: Sequence[Trial], error: str | None) -> Iterator[ProbeRow]:
    diagnosis = "failed to load" if error else diagnose_trials(trials)
    positives = sum(trial.labelled.truth == "true" for trial in trials)
    for mode in MODES:
        outcomes = [trial.get_outcome(mode) for trial in trials]
        counts = Counter(outcomes)
        failed_trials = (
            t for t, outcome in zip(trials, outcomes, strict=True) if outcome in ("missed", "false anchor")
        )
        yield ProbeRow(
            domain=domain,
            mode=mode,
            positives=positives,
            anchored=counts["anchored"],
            negatives=len(trials) - positives,
            false_anchors=counts["false anchor"],
            diagnosis=diagnosis,
            error=error,
            wrong=tuple(trial.labelled.id for trial in failed_trials),
            refusals=tuple(
                _build_refusal(trial, mode) for trial in trials if not trial.anchors[mode].anchored
            ),
        )


def _build_refusal(trial: Trial, mode: Mode) -> Refusal:
    labelled, anchor = trial.labelled, trial.anchors[mode]
    claim_fields = {
        "claim": labelled.id,
        "truth": labelled.truth,
        "kind": labelled.kind,
        "path": labelled.claim.path,
    }
    return Refusal.model_validate({**claim_fields, "tier": anchor.tier, "reason": anchor.detail})


def find_regressions(baseline: Iterable[ProbeRow], rows: Iterable[ProbeRow]) -> Iterator[str]:
    """Yield a message for each regression. A gap that `baseline` also has is not a regression."""
    baseline_by_key = {(row.domain, row.mode): row for row in baseline}
    current_by_key = {(row.domain, row.mode): row for row in rows}
    for domain in sorted({domain for domain, _ in baseline_by_key.keys() - current_by_key.keys()}):
        yield f"{domain}: it is no longer there."
    modes: dict[tuple[str, str], list[str]] = {}
    for (domain, mode), row in current_by_key.items():
        baseline_row = baseline_by_key.get((domain, mode))
        if row.diagnosis in ("failed to load", "no claims"):
            if mode == "full" and (baseline_row is None or baseline_row.diagnosis != row.diagnosis):
                yield f"{domain}: {row.diagnosis}."
        elif regression := _describe_regression(baseline_row or row.model_copy(update=_EMPTY_COUNTS), row):
            modes.setdefault((domain, regression), []).append(mode)
    yield from (
        f"{domain} {', '.join(affected_modes)}: {regression}."
        for (domain, regression), affected_modes in modes.items()
    )


_EMPTY_COUNTS = {"positives": 0, "anchored": 0, "false_anchors": 0, "wrong": ()}


def _describe_regression(baseline_row: ProbeRow, row: ProbeRow) -> str | None:
    if row.false_anchors > baseline_row.false_anchors:
        return f"{format_count(row.false_anchors, 'false anchor')}, up from {baseline_row.false_anchors}"
    if (
        row.anchored < baseline_row.anchored
        and row.positives - row.anchored > baseline_row.positives - baseline_row.anchored
    ):
        previous = f"{baseline_row.anchored} of {baseline_row.positives}"
        return f"{row.anchored} of {row.positives} anchored, down from {previous}"
    # Equal counts can hide one claim fixed and another broken. M1 is expected to miss a new locator claim.
    if row.mode in REQUIRED_MODES and (new_failures := set(row.wrong) - set(baseline_row.wrong)):
        return f"{format_count(len(new_failures), 'claim')} went wrong that did not before"
    return None
