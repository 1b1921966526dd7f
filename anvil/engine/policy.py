"""The policy that decides which findings are kept. Reviews and sweeps use the same polars expressions.

They read the columns in `INPUT_SCHEMA`: `anchored`, `protected`, `severity` and `verdict`, and with a
calibration also `confidence`, `verdict_confidence`, `agreement` and `reviewers`.
"""

from collections.abc import Sequence
from typing import Any

lazy import polars as pl

from anvil.engine.calibration import Calibration
from anvil.engine.records import (
    SEVERITIES,
    Disposition,
    Finding,
    Orientation,
    Record,
    Severity,
    is_severity_at_least,
)

INPUT_SCHEMA: frozendict[str, Any] = frozendict(
    {
        "anchored": bool,
        "protected": str,
        "severity": str,
        "verdict": str,
        "confidence": float,
        "verdict_confidence": float,
        "agreement": float,
        "reviewers": list[str],
    }
)


class Policy(Record):
    """The settings that map each finding's anchor and verdict to a disposition.

    No prompt contains them, so a different policy can be applied to a run without a model request.
    An unanchored finding is always deferred, and an anchored one with a protected subject is always kept.

    Attributes:
        orientation: `precision-first` defers a finding that is unclear or not verified, and `recall-first`
            keeps it.
        min_severity: The lowest severity that is kept: `critical`, `high`, `medium`, `low` or `nit`.
        calibration: A fitted score and threshold. If set, it replaces the verdict and `orientation`.
    """

    orientation: Orientation = "precision-first"
    min_severity: Severity = "nit"
    calibration: Calibration | None = None

    def _build_decision_cases(self) -> list[tuple[pl.Expr, Disposition, str]]:
        """Return (condition, disposition, reason) cases in order. The first true condition applies."""
        verdict = pl.col("verdict")
        is_below_minimum = pl.lit(False)
        for severity in SEVERITIES:
            if not is_severity_at_least(severity, self.min_severity):
                is_below_minimum = is_below_minimum | (pl.col("severity") == severity)
        cases: list[tuple[pl.Expr, Disposition, str]] = [
            (~pl.col("anchored"), "deferred", "unanchored"),
            (pl.col("protected").is_not_null(), "kept", "protected subject"),
            (is_below_minimum, "dropped", f"below the minimum severity ({self.min_severity})"),
        ]
        if self.calibration:
            reaches_threshold = self.calibration.build_score_expression() >= self.calibration.threshold
            return [
                *cases,
                (reaches_threshold, "kept", "score reaches the calibrated threshold"),
                (pl.lit(True), "dropped", "score below the calibrated threshold"),
            ]
        uncertain_disposition: Disposition = "deferred" if self.orientation == "precision-first" else "kept"
        return [
            *cases,
            (verdict == "refuted", "dropped", "refuted"),
            (verdict == "confirmed", "kept", "confirmed"),
            (verdict == "unclear", uncertain_disposition, f"unclear, and {self.orientation}"),
            (pl.lit(True), uncertain_disposition, f"not verified, and {self.orientation}"),
        ]

    def _build_case_expression(self, values: Sequence[Any]) -> pl.Expr:
        chain: Any = pl
        for (condition, _, _), value in zip(self._build_decision_cases(), values, strict=True):
            chain = chain.when(condition).then(pl.lit(value))
        expression: pl.Expr = chain
        return expression

    def build_kept_expression(self) -> pl.Expr:
        """Build the filter for a frame of findings. It creates no strings, so it is fast in sweeps.

        Returns:
            A boolean polars expression named `kept`.
        """
        return self._build_case_expression(
            [disposition == "kept" for _, disposition, _ in self._build_decision_cases()]
        ).alias("kept")

    def build_decision_columns(self) -> list[pl.Expr]:
        """Build the decision columns of a frame of findings, for `with_columns`.

        Returns:
            Polars expressions named `disposition`, `reason`, `veto` and `score`.
        """
        _, dispositions, reasons = zip(*self._build_decision_cases(), strict=True)
        score = self.calibration.build_score_expression() if self.calibration else pl.lit(None, pl.Float64)
        return [
            self._build_case_expression(dispositions).alias("disposition"),
            self._build_case_expression(reasons).alias("reason"),
            self._build_case_expression([reason == "protected subject" for reason in reasons]).alias("veto"),
            score.alias("score"),
        ]

    def decide(self, findings: Sequence[Finding]) -> tuple[Finding, ...]:
        """Apply the policy.

        Args:
            findings: The findings to decide. Their current dispositions are ignored.

        Returns:
            Copies of `findings`, in order, with `disposition`, `reason`, `veto` and `score` set.
        """
        if not findings:
            return ()
        columns = {
            name: [getattr(f, name) for f in findings] for name in INPUT_SCHEMA.keys() & Finding.model_fields
        }
        columns["anchored"] = [finding.anchor.anchored for finding in findings]
        columns["reviewers"] = [list(finding.reviewers) for finding in findings]
        frame = pl.DataFrame(columns, schema=INPUT_SCHEMA).with_columns(self.build_decision_columns())
        decided = []
        for finding, row in zip(findings, frame.drop(*INPUT_SCHEMA).iter_rows(named=True), strict=True):
            if not finding.anchor.anchored:
                row["reason"] += f" ({finding.anchor.tier})"
            elif row["veto"]:
                row["reason"] += f" ({finding.protected})"
            decided.append(finding.model_copy(update=row))
        return tuple(decided)
