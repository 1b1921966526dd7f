"""Scored reviews: the result of an experiment, and the input of `compare` and `calibrate`."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from html import escape
from pathlib import Path
from typing import Any, Self

import polars as pl

from anvil.datasets import formats
from anvil.datasets.cases import Case, CaseResult
from anvil.datasets.dataset import Dataset
from anvil.engine.errors import InputError, suggest_name
from anvil.engine.policy import Policy
from anvil.engine.run import Status, Usage
from anvil.engine.specs import REPLAY
from anvil.engine.text import format_count
from anvil.evaluation.confusion_counts import add_confusion_counts, pool_counts, sweep_policies
from anvil.evaluation.llm_judge import Judge
from anvil.evaluation.matching import score_word_overlap
from anvil.evaluation.scoring import score_reviews
from anvil.filesystem import PathLike
from anvil.models.replay import describe_recording_sources
from anvil.reporting.result import Review
from anvil.store.labels import Label, get_latest_labels

WORD_OVERLAP_JUDGE = "word overlap"
"""The name of the judge when no model is used."""


@dataclass(frozen=True, eq=False, repr=False)
class Results:
    """Reviews of a data set, matched to its defects. No method calls a model."""

    dataset: Dataset
    case_results: tuple[CaseResult, ...]
    labels: tuple[Label, ...] = ()
    judge: Judge | None = None
    policy: Policy | None = None
    """If set, it overrides each run's policy."""
    usage: Usage = field(default_factory=Usage)
    """The usage that this experiment paid for."""

    @cached_property
    def _scoring_output(self) -> tuple[list[Case], pl.DataFrame, pl.DataFrame]:
        scorer = self.judge.score_match if self.judge else score_word_overlap
        return score_reviews(
            self.dataset.cases, self.case_results, (*self.dataset.labels, *self.labels), scorer
        )

    @cached_property
    def cases(self) -> dict[str, Case]:
        """The cases by id, with the defects that labels added."""
        return {case.id: case for case in self._scoring_output[0]}

    @cached_property
    def findings(self) -> pl.DataFrame:
        """One row per finding, including dropped ones. `defects` holds indices into the case's defects."""
        findings = self._scoring_output[2]
        if self.policy:
            findings = findings.with_columns(
                *self.policy.build_decision_columns(), self.policy.build_kept_expression()
            ).drop("reason")
        return findings

    @cached_property
    def reviews(self) -> pl.DataFrame:
        """One row per reviewer, case and repeat, with its status, cost, `tp`, `fp` and `fn`."""
        return add_confusion_counts(self._scoring_output[1], self.findings)

    @cached_property
    def runs(self) -> Mapping[tuple[str, str, int], Review]:
        """Each run, by reviewer, case and repeat."""
        return {(r.reviewer, r.case, r.repeat): Review.from_run(r.run) for r in self.case_results if r.run}

    @cached_property
    def reviewers(self) -> list[str]:
        return list(dict.fromkeys(review.reviewer for review in self.case_results))

    @property
    def unreviewed_count(self) -> int:
        """The number of reviews that failed or that the budget stopped."""
        return int(self.reviews["status"].is_in(["failed", "unfinished"]).sum())

    @property
    def status(self) -> Status:
        if self.unreviewed_count == len(self.reviews):
            return "failed"
        return "complete" if (self.reviews["status"] == "complete").all() else "partial"

    @property
    def non_exhaustive_cases(self) -> list[str]:
        """The cases in which an unmatched finding is unjudged until it is labelled."""
        return [id for id, case in self.cases.items() if not case.exhaustive]

    @property
    def notes(self) -> list[str]:
        """Caveats to display with the figures."""
        models = {model for run in self.runs.values() for model in run.provenance.models}
        # A stored run's recording file may have been deleted.
        existing_recordings = (model for model in models if Path(model.removeprefix(REPLAY)).is_file())
        notes = [*self.dataset.notes, *describe_recording_sources(existing_recordings)]
        for (reviewer, status), rows in self.reviews.group_by("reviewer", "status", maintain_order=True):
            if status == "unfinished":
                notes.append(
                    f"The budget ended before {reviewer} finished {format_count(len(rows), 'review')}."
                )
            elif status != "complete":
                run = self.runs[rows.select("reviewer", "case", "repeat").row(0)]
                cause = f" The first: {run.problems[0].reason}" if run.problems else ""
                notes.append(f"{reviewer} has {format_count(len(rows), f'{status} review')}.{cause}")
        for reviewer, unanchored_count in (
            self.findings.filter(~pl.col("anchored")).group_by("reviewer").len().sort("reviewer").rows()
        ):
            notes.append(
                f"{reviewer} has {format_count(unanchored_count, 'unanchored finding')}, counted neither "
                "right nor wrong."
            )
        if unjudged_count := len(
            self.findings.filter(
                "kept", pl.col("right").is_null(), pl.col("case").is_in(self.non_exhaustive_cases)
            )
        ):
            notes.append(
                f"The rates leave out {format_count(unjudged_count, 'kept finding')} that nobody "
                f"has judged yet."
            )
        if unmatchable := self._defects_outside_input:
            defects = format_count(len(unmatchable), "defect")
            notes.append(
                f"No finding can match {defects} whose path is not in the input, such as {unmatchable[0]}."
            )
        if self.judge and self.judge.unanswered_count:
            pairs = format_count(self.judge.unanswered_count, "pair")
            notes.append(
                f"The judge returned no verdict on {pairs}, which fell back to {WORD_OVERLAP_JUDGE}."
            )
        return notes

    @property
    def _defects_outside_input(self) -> list[str]:
        paths = {case: {c.path for c in run.candidates} | {None} for (_, case, _), run in self.runs.items()}
        return [
            f"{defect.path} in {case}"
            for case, input_paths in paths.items()
            for defect in self.cases[case].defects
            if input_paths.isdisjoint(location.path for location in (defect, *defect.also))
        ]

    def totals(self, *by: str) -> pl.DataFrame:
        """Pool the counts of each reviewer.

        Args:
            *by: Additional columns of `reviews` to group by.

        Returns:
            One row per group, with `tp`, `fp`, `fn`, `precision`, `recall` and `f1`.

        Example:
            >>> import anvil
            >>> totals = anvil.experiment("bundled", "checks").totals("domain")
        """
        return pool_counts(self.reviews, "reviewer", *by)

    def select(
        self,
        reviewers: str | Collection[str] | None = None,
        *,
        domain: str | None = None,
        groups: Collection[str] | None = None,
    ) -> Self:
        """Select a subset of the results.

        Args:
            reviewers: One or more reviewer names. None selects all.
            domain: The pack's id. None selects all.
            groups: The group names. None selects all.

        Returns:
            The results of these reviewers on the matching cases.

        Raises:
            InputError: A reviewer is unknown, or no case matches.

        Example:
            >>> import anvil
            >>> subset = anvil.experiment("bundled", "checks").select(domain="code-review")
        """
        names = [reviewers] if isinstance(reviewers, str) else reviewers or self.reviewers
        for name in set(names) - set(self.reviewers):
            raise InputError(f"There is no reviewer {name!r}. {suggest_name(name, self.reviewers)}")
        dataset = self.dataset.select(domain=domain, groups=groups)
        ids = {case.id for case in dataset.cases}
        case_results = tuple(r for r in self.case_results if r.reviewer in names and r.case in ids)
        subset = replace(self, dataset=dataset, case_results=case_results)
        # Reuse the defects that labels added to the full results, so that selecting does not change recall.
        cases, *frames = self._scoring_output
        is_selected = pl.col("reviewer").is_in(list(names)) & pl.col("case").is_in(list(ids))
        vars(subset)["_scoring_output"] = (
            [c for c in cases if c.id in ids],
            *(f.filter(is_selected) for f in frames),
        )
        return subset

    def decide(self, policy: Policy) -> Self:
        """Apply another policy to the same findings.

        Args:
            policy: The policy that replaces each run's.

        Returns:
            The results with new dispositions and counts.

        Example:
            >>> import anvil
            >>> strict = anvil.experiment("bundled", "checks").decide(anvil.Policy(min_severity="high"))
        """
        decided = replace(self, policy=policy)
        vars(decided)["_scoring_output"] = self._scoring_output
        return decided

    def sweep(self, policies: Iterable[Policy]) -> pl.DataFrame:
        """Evaluate many policies on the same findings.

        Args:
            policies: The policies to evaluate.

        Returns:
            One row of counts and rates per policy, pooled over all reviews.

        Example:
            >>> import anvil
            >>> rates = anvil.experiment("bundled", "checks").sweep([anvil.Policy(min_severity="high")])
        """
        return sweep_policies(self._scoring_output[1], self.findings, list(policies))

    def write_labels(self, path: PathLike) -> None:
        """Write the existing labels, and an empty row for every other anchored finding.

        The file omits reviewers and verdicts, because labels influenced by them cannot measure them.

        Args:
            path: A new `.csv` or `.jsonl` file.

        Raises:
            InputError: The file exists, or its suffix is unsupported.

        Example:
            >>> import anvil
            >>> anvil.experiment("bundled", "checks").write_labels("labels.csv")
        """
        findings = self.findings.filter("anchored").unique(["case", "id"], keep="first", maintain_order=True)
        rows = findings.rename({"id": "finding", "message": "description"}).to_dicts()
        listed = {(row["case"], row["finding"]) for row in rows}
        for label in get_latest_labels((*self.dataset.labels, *self.labels)):
            if label.case in self.cases and (label.case, label.finding) not in listed:
                rows.append(label.model_dump())
        rows.sort(key=lambda row: (row["case"], row["path"] or "", row["start"] or 0, row["description"]))
        formats.write_labels(Path(path), rows)

    def __repr__(self) -> str:
        return "\n".join([f"Results on {self.dataset.name}", str(self.totals()), *self.notes])

    def _repr_html_(self) -> Any:
        return self.totals()._repr_html_() + "".join(f"<p>{escape(note)}</p>" for note in self.notes)
