"""A fitted score and threshold, which replace the verdict in the policy."""

from collections import Counter
from typing import Any, Literal

from pydantic import Field, FiniteFloat
lazy import polars as pl

from anvil.engine.errors import InputError
from anvil.engine.records import Record
from anvil.engine.specs import REPLAY, REPLAY_DIRECTORY_PATTERN, normalize_spec

Feature = Literal["confirmed", "refuted", "confidence", "verdict_confidence", "agreement"]


def build_reviewer_indicator(reviewer: str) -> pl.Expr:
    """Return an expression that is 1 for a finding reported by `reviewer` (a normalized spec), else 0."""
    names = pl.col("reviewers")
    if reviewer.startswith(REPLAY):
        names = names.list.eval(pl.element().str.replace(REPLAY_DIRECTORY_PATTERN, REPLAY))
    return names.list.contains(pl.lit(reviewer)).cast(pl.Float64)


def build_feature_expressions() -> dict[Feature, pl.Expr]:
    """Return the score's features as expressions over a frame of findings. A null confidence is 0.5."""
    confirmed = (pl.col("verdict") == "confirmed").cast(pl.Float64)
    refuted = (pl.col("verdict") == "refuted").cast(pl.Float64)
    return {
        "confirmed": confirmed,
        "refuted": refuted,
        "confidence": pl.col("confidence").fill_null(0.5) - 0.5,
        "verdict_confidence": (pl.col("verdict_confidence").fill_null(0.5) - 0.5) * (confirmed - refuted),
        "agreement": pl.col("agreement"),
    }


class Provenance(Record):
    """The models, prompts and rules that produced a run's findings."""

    models: tuple[str, ...] = ()
    verifier: str | None = None
    model_configs: dict[str, dict[str, Any]] = Field(default={}, exclude_if=lambda configs: not configs)
    """The resolved options of each model that is a config, by name."""
    prompts: dict[str, str] = {}
    """For each domain, a hash of its review and verifier templates."""
    rules: dict[str, str] = {}
    """A hash of each rule."""


class Calibration(Record):
    """A logistic score, and the minimum score at which a finding is kept."""

    format: Literal[1] = 1
    intercept: FiniteFloat
    weights: dict[Feature, FiniteFloat]
    reviewers: dict[str, FiniteFloat] = {}
    """With several reviewers, the weight that each adds to the logit of a finding that it reported."""
    threshold: FiniteFloat = Field(ge=0)
    fitted_to: Provenance
    report: dict[str, Any] = {}
    """The objective and the metrics of the fit. The policy does not read it."""

    def build_score_expression(self) -> pl.Expr:
        columns = build_feature_expressions()
        logit = pl.lit(self.intercept)
        for name, weight in sorted(self.weights.items()):
            logit = logit + weight * columns[name]
        for reviewer, weight in sorted(self.reviewers.items()):
            logit = logit + weight * build_reviewer_indicator(reviewer)
        return 1 / (1 + (-logit).exp())

    def check_provenance(self, provenance: Provenance) -> None:
        """Raise `InputError` if the models, configs or prompts of `provenance` differ from `fitted_to`."""
        fitted = self.fitted_to
        if Counter(map(normalize_spec, fitted.models)) != Counter(map(normalize_spec, provenance.models)):
            mismatch = f"the reviewers {list(fitted.models)}, not {list(provenance.models)}"
        elif normalize_spec(fitted.verifier or "") != normalize_spec(provenance.verifier or ""):
            mismatch = f"the verifier {fitted.verifier}, not {provenance.verifier}"
        elif changed_options := [
            f"{name} with {key}={fitted_options.get(key)!r}, not {options.get(key)!r}"
            for name, options in provenance.model_configs.items()
            for fitted_options in [fitted.model_configs.get(name, {})]
            for key in fitted_options | options
            if fitted_options.get(key) != options.get(key)
        ]:
            mismatch = changed_options[0]
        elif new_domains := sorted(provenance.prompts.keys() - fitted.prompts.keys()):
            mismatch = f"{', '.join(sorted(fitted.prompts))}, not {new_domains[0]}"
        elif changed_domains := [
            domain
            for domain, prompt_hash in provenance.prompts.items()
            if fitted.prompts.get(domain) != prompt_hash
        ]:
            mismatch = f"other prompts than those that {changed_domains[0]} now uses"
        else:
            return
        raise InputError(f"The calibration was fitted to {mismatch}. Review with those, or fit it again.")
