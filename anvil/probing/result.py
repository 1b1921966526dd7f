"""The result of a probe, as text, frames and JSON."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from pathlib import Path
from typing import Any

lazy import polars as pl

from anvil.engine.text import format_count
from anvil.filesystem import PathLike, translate_file_errors
from anvil.probing.diagnosis import DIAGNOSIS_DESCRIPTIONS, Diagnosis, ProbeRow
from anvil.probing.trials import MODES, Mode, Trial
from anvil.reporting.frames import build_frame, get_column_types
from anvil.reporting.html import View, note, stack, table

_MAX_DISPLAYED_FAILURES = 20
_TRIAL_COLUMNS = ("domain", "input", "mode", "claim", "truth", "kind", "path", "quote", "outcome", "tier")


@dataclass(frozen=True, repr=False)
class ProbeResult:
    """The rows and trials of a probe. Iterating over it yields the rows."""

    rows: Sequence[ProbeRow]
    trials: Sequence[Trial]
    regressions: Sequence[str] | None = None
    """None if there was no baseline."""

    def __iter__(self) -> Iterator[ProbeRow]:
        return iter(self.rows)

    @cached_property
    def diagnoses(self) -> dict[str, Diagnosis | None]:
        return {row.domain: row.diagnosis for row in self.rows}

    @property
    def passed(self) -> bool:
        """Whether there is no regression or, without a baseline, whether no domain has a gap."""
        if self.regressions is not None:
            return not self.regressions
        return all(diagnosis == "no gap" for diagnosis in self.diagnoses.values())

    def frame(self) -> pl.DataFrame:
        """Tabulate the counts.

        Returns:
            A row for each domain and mode, with its counts, `diagnosis` and `error`.

        Example:
            >>> import anvil
            >>> table = anvil.probe(domain="code-review").frame()
        """
        return build_frame(map(vars, self.rows), get_column_types(ProbeRow, "format", "wrong", "refusals"))

    def claims(self) -> pl.DataFrame:
        """Tabulate the outcome of every claim.

        Returns:
            A row for each claim and mode, with its `outcome`, `tier` and `reason`.

        Example:
            >>> import anvil
            >>> table = anvil.probe(domain="code-review").claims()
        """
        rows = (_flatten_trial(trial, mode) for trial in self.trials for mode in MODES)
        return build_frame(rows, {**dict.fromkeys(_TRIAL_COLUMNS, str), "locator": dict, "reason": str})

    def kinds(self) -> pl.DataFrame:
        """Count the claims of each kind.

        Returns:
            A row for each truth and kind, with the number of claims and the number anchored in each mode.

        Example:
            >>> import anvil
            >>> table = anvil.probe(domain="code-review").kinds()
        """
        anchored = pl.col("outcome").is_in(["anchored", "false anchor"])
        claims = self.claims().group_by("truth", "kind")
        counts = claims.agg(pl.len().cast(int).alias("claims") // len(MODES), *_count_by_mode(anchored))
        return counts.sort("truth", "claims", "kind", descending=[True, True, False])

    def refusals(self) -> pl.DataFrame:
        """Count the refused claims of each tier.

        Returns:
            A row for each truth and tier, with the number refused in each mode and an example reason.

        Example:
            >>> import anvil
            >>> table = anvil.probe(domain="code-review").refusals()
        """
        refused = self.claims().filter(pl.col("outcome").is_in(["missed", "refused"]))
        reason = pl.col("reason").sort_by(pl.col("mode") == "full", maintain_order=True).last()
        grouped = refused.group_by("truth", "tier").agg(*_count_by_mode(True), for_example=reason)
        return grouped.sort("truth", "full", "tier", descending=[True, True, False])

    def to_json(self) -> str:
        return json.dumps([row.model_dump() for row in self.rows], indent=2, ensure_ascii=False)

    def save(self, path: PathLike) -> None:
        """Write the rows to `path` as JSON, for use as the `baseline` of a later probe."""
        with translate_file_errors(path):
            Path(path).write_text(self.to_json() + "\n", encoding="utf-8")

    @property
    def headline(self) -> str:
        if len(self.diagnoses) == 1:
            ((domain, diagnosis),) = self.diagnoses.items()
            return f"{domain} has no gap" if diagnosis == "no gap" else f"{domain} falls short ({diagnosis})"
        passed_count = sum(diagnosis == "no gap" for diagnosis in self.diagnoses.values())
        return (
            f"{passed_count} of {len(self.diagnoses)} packs {'has' if passed_count == 1 else 'have'} no gap"
        )

    @property
    def sentence(self) -> str:
        def sum_field(mode: Mode, field: str) -> int:
            return sum(getattr(row, field) for row in self.rows if row.mode == mode)

        false_anchor_count = sum(
            any(trial.get_outcome(mode) == "false anchor" for mode in MODES) for trial in self.trials
        )
        negatives = format_count(sum_field("full", "negatives"), "false or ambiguous claim")
        sentences = [f"{self.headline}."]
        if self.trials:
            sentences += [
                f"A real run anchors {sum_field('full', 'anchored'):,} of "
                f"{format_count(sum_field('full', 'positives'), 'true claim')} "
                f"(M1 {sum_field('M1', 'anchored'):,}, "
                f"M2 {sum_field('M2', 'anchored'):,}, M3 {sum_field('M3', 'anchored'):,}).",
                f"Over all modes: {format_count(false_anchor_count, 'false anchor')}, with {negatives} tried."
                if false_anchor_count
                else f"No mode anchors any of {negatives}.",
            ]
        if self.regressions is not None:
            sentences.append(f"Against the baseline: {format_count(len(self.regressions), 'regression')}.")
        return " ".join(sentences)

    def render_summary(self) -> View:
        """Render a table with a row for each domain."""
        lines = []
        for domain, group in groupby(self.rows, key=lambda row: row.domain):
            rows = list(group)
            shares: dict[str, str] = {row.mode: f"{row.anchored}/{row.positives}" for row in rows}
            refused = {"negatives": rows[0].negatives, "false_anchors": max(r.false_anchors for r in rows)}
            lines.append({"domain": domain, **shares, **refused, "diagnosis": rows[0].diagnosis})
        return table(lines, limit=len(lines))

    def render_failures(self) -> View:
        """Render the explanation of each gap, the claims that failed, and the regressions."""
        gaps = [
            note(
                f"{row.domain} ({row.diagnosis}): {row.error or DIAGNOSIS_DESCRIPTIONS[row.diagnosis]}",
                "warning",
            )
            for row in self.rows
            if row.mode == "full" and row.diagnosis and row.diagnosis != "no gap"
        ]
        failure_rows = [
            {"input": trial.input, "mode": mode, **trial.to_table_row(mode)}
            for trial in self.trials
            if (mode := trial.failing_mode)
        ]
        regression_notes = [
            note(f"Regression: {regression}", "warning") for regression in self.regressions or ()
        ]
        failure_table = table(failure_rows, limit=_MAX_DISPLAYED_FAILURES) if failure_rows else None
        return (
            stack(*gaps, failure_table, *regression_notes)
            if gaps or regression_notes
            else note("No pack has a gap.")
        )

    @cached_property
    def _view(self) -> View:
        is_clean = self.passed and set(self.diagnoses.values()) == {"no gap"}
        return stack(self.render_summary(), None if is_clean else self.render_failures(), note(self.sentence))

    def __repr__(self) -> str:
        return self._view.text

    def _repr_html_(self) -> str:
        return self._view.html


def _count_by_mode(condition: pl.Expr | bool) -> list[pl.Expr]:
    return [((pl.col("mode") == mode) & condition).sum().cast(int).alias(mode) for mode in MODES]


def _flatten_trial(trial: Trial, mode: Mode) -> dict[str, Any]:
    labelled, anchor = trial.labelled, trial.anchors[mode]
    return {
        **vars(labelled.claim),
        "domain": trial.domain,
        "input": trial.input,
        "mode": mode,
        "claim": labelled.id,
        "truth": labelled.truth,
        "kind": labelled.kind,
        "outcome": trial.get_outcome(mode),
        "tier": anchor.tier,
        "reason": trial.describe_anchor(mode),
    }
