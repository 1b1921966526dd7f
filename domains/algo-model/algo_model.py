"""The algo-model pack: reviews each metric of each experiment against its baseline and data splits."""

import json
import re
from collections.abc import Iterator
from functools import cached_property, partial
from math import isfinite
from typing import Annotated, Any, Self

from pydantic import AfterValidator, AliasChoices, Field, field_validator

from anvil.packs import (
    READ,
    SEARCH,
    Candidate,
    Enumeration,
    EvidenceTool,
    Fact,
    Input,
    Locator,
    Mismatch,
    Pack,
    Shape,
    Subject,
    anchor_claim,
)
from anvil.packs.tables import Table, unique

_CANCELLED_STATUSES = ("cancelled", "canceled", "killed", "aborted", "deleted")
_HASH_ID = re.compile(r"[0-9a-f]{32}")
_LOWER_IS_BETTER = re.compile(
    r"(?i)error|latency|perplexity|memory|regret|brier|损失|误差|延迟|耗时"
    r"|(?:loss|cost|(?<!up)(?<!life)time)(?:e?s)?(?![a-z])"
    r"|(?<![a-z])(?:r?mse|rmsle|mae|s?mape|[wce]er|ppl|nll|ece|fid|fpr|fnr|ms)(?![a-z])"
)
_CAMEL_CASE_BOUNDARY = re.compile(r"(?<=[a-z])(?=[A-Z])")

# A run that diverged logs NaN, which JSON cannot hold.
FiniteValue = Annotated[float | None, AfterValidator(lambda x: x if x is not None and isfinite(x) else None)]


class Metric(Shape):
    name: str
    value: FiniteValue = None
    definition: str = ""
    ci: tuple[float, float] | None = None
    higher_is_better: bool | None = None
    """If None, it is inferred from the name: lower is better for a loss, an error or a latency."""

    @field_validator("ci")
    @classmethod
    def _validate_interval_order(cls, ci: tuple[float, float] | None) -> tuple[float, float] | None:
        if ci and not ci[0] <= ci[1]:
            raise ValueError("give the interval as [low, high]")
        return ci

    @property
    def display_text(self) -> str:
        value = "not a number" if self.value is None else f"{self.value:.12g}"
        bounds = [float(f"{bound:.12g}") for bound in self.ci or ()]
        return f"{self.name} = {value}" + (f", interval {bounds}" if bounds else "")

    def interval_contains(self, value: float | None) -> bool:
        return self.ci is not None and value is not None and self.ci[0] <= value <= self.ci[1]


class Splits(Shape):
    train: str | None = None
    valid: str | None = None
    test: str | None = None
    splits_hash: str | None = None


class Result(Shape):
    """What a run and a baseline have in common."""

    dataset: Splits = Splits()
    metrics: Annotated[list[Metric], unique("name")] = []
    hyperparams: dict[str, Any] = {}
    budget: dict[str, Any] = {}

    @cached_property
    def metrics_by_name(self) -> Table[Metric]:
        return Table("metric", self.metrics, by="name")


class Baseline(Result):
    id: str | None = None


class Experiment(Result):
    id: str
    name: str = ""
    seed: int | str | list[int] | None = None
    status: str = ""
    notes: str = Field(default="", validation_alias=AliasChoices("notes", "conclusion", "description"))
    baseline: Baseline | None = None
    is_baseline: bool = False
    deleted: bool = Field(default=False, validation_alias=AliasChoices("deleted", "cancelled"))
    binary: bool = False
    """True if the run contains only weights or other binary artifacts."""
    bytes: int | None = Field(default=None, validation_alias=AliasChoices("bytes", "logBytes"))

    @field_validator("baseline", mode="before")
    @classmethod
    def _expand_baseline_id(cls, value: Any) -> Any:
        return {"id": value} if isinstance(value, str) else value

    @property
    def path(self) -> str:
        return f"experiment/{self.id}"

    @property
    def label(self) -> str:
        """The run's id, or its name and a short id if the id is a hash."""
        return f"{self.name} ({self.id[:8]})" if self.name and _HASH_ID.fullmatch(self.id) else self.id

    @property
    def is_cancelled(self) -> bool:
        return self.deleted or self.status.lower() in _CANCELLED_STATUSES


class Record(Input):
    experiments: Annotated[list[Experiment], unique("id")] = []

    @cached_property
    def runs_by_id(self) -> Table[Experiment]:
        return Table("experiment", self.experiments)

    @cached_property
    def baseline_run_ids(self) -> set[str | None]:
        """The ids of runs that are baselines themselves, and so need no baseline."""
        referenced_ids = {
            run.baseline.id for run in self.experiments if run.baseline and run.baseline.id != run.id
        }
        return referenced_ids | {run.id for run in self.experiments if run.is_baseline}

    @cached_property
    def baselines_by_run_id(self) -> dict[str, Baseline]:
        """Each run's baseline.

        Fields that the run omits come from the referenced run, unless that is cancelled or binary.
        """
        baselines = {}
        for run in self.experiments:
            declared = run.baseline or Baseline()
            baseline_run = self.runs_by_id.get(declared.id or "")
            if (
                baseline_run is None
                or baseline_run is run
                or baseline_run.is_cancelled
                or baseline_run.binary
            ):
                baselines[run.id] = declared
                continue
            baselines[run.id] = Baseline(
                id=declared.id,
                dataset=baseline_run.dataset.model_copy(
                    update=declared.dataset.model_dump(exclude_none=True)
                ),
                metrics=list((baseline_run.metrics_by_name | declared.metrics_by_name).values()),
                hyperparams=declared.hyperparams or baseline_run.hyperparams,
                budget=declared.budget or baseline_run.budget,
            )
        return baselines


class RunLocator(Locator[Record]):
    experiment_id: str

    @classmethod
    def suspects(cls, data: Record) -> Iterator[Self]:
        return (cls(experiment_id=run.id) for run in data.experiments)


class MetricLocator(Locator[Record]):
    experiment_id: str
    metric_name: str

    def get_run_and_metrics(self, data: Record) -> tuple[Experiment, Metric, Metric | None]:
        """Return the run, its metric, and the baseline's metric of the same name."""
        run = data.runs_by_id[self.experiment_id]
        return (
            run,
            run.metrics_by_name[self.metric_name],
            data.baselines_by_run_id[run.id].metrics_by_name.get(self.metric_name),
        )

    @classmethod
    def suspects(cls, data: Record) -> Iterator[Self]:
        return (
            cls(experiment_id=run.id, metric_name=m.name) for run in data.experiments for m in run.metrics
        )


class ReportedMetric(MetricLocator):
    fact = "metric"
    prompt_description = "The experiment reports this metric, with this value."
    value: float | None = None

    def recompute(self, data: Record) -> Fact:
        run, metric, _ = self.get_run_and_metrics(data)
        return Fact(run.path, f"{run.label} reports {metric.display_text}.", {"value": metric.value})


class NoBaseline(RunLocator):
    fact = "no-baseline"
    rule = "missing-baseline"
    prompt_description = "The experiment has results, and no baseline's to compare them with."

    def recompute(self, data: Record) -> Fact:
        run = data.runs_by_id[self.experiment_id]
        baseline = data.baselines_by_run_id[run.id]
        if baseline.metrics:
            raise Mismatch(f"{run.id} has a baseline")
        if not run.metrics or (run.id in data.baseline_run_ids and not baseline.id):
            raise Mismatch(f"{run.id} is itself a baseline, or reports nothing")
        problem = (
            f"its baseline {baseline.id} has no results that stand" if baseline.id else "has no baseline"
        )
        return Fact(
            run.path, f"{run.label} reports {run.metrics[0].display_text} but {problem}, so it shows no gain."
        )


class UncomparedMetric(MetricLocator):
    fact = "uncompared-metric"
    rule = "missing-baseline"
    prompt_description = "The experiment's baseline has results, but none for this metric."

    def recompute(self, data: Record) -> Fact:
        run, metric, baseline_metric = self.get_run_and_metrics(data)
        if baseline_metric is not None or not data.baselines_by_run_id[run.id].metrics:
            raise Mismatch(f"the baseline has {metric.name}, or no results at all")
        return Fact(
            run.path, f"{run.label} reports {metric.display_text}, but its baseline has no {metric.name}."
        )


class MismatchedSplits(RunLocator):
    fact = "unlike-splits"
    rule = "unlike-splits"
    prompt_description = "The experiment and its baseline differ in test set or in the hash of their splits."

    def recompute(self, data: Record) -> Fact:
        run = data.runs_by_id[self.experiment_id]
        run_splits, baseline_splits = run.dataset, data.baselines_by_run_id[run.id].dataset
        differing_fields = {
            name
            for name, value in run_splits
            if value and getattr(baseline_splits, name) not in (None, value)
        }
        if "test" in differing_fields:
            difference = f"was tested on {run_splits.test}, and its baseline on {baseline_splits.test}"
        elif "splits_hash" in differing_fields and not (
            run_splits.test and baseline_splits.test and "train" in differing_fields
        ):
            difference = (
                f"has the splits hash {run_splits.splits_hash}, "
                f"and its baseline {baseline_splits.splits_hash}"
            )
        else:
            raise Mismatch(f"nothing shows that {run.id} and its baseline were scored on different data")
        return Fact(run.path, f"{run.label} {difference}, so their scores cannot be compared.")


class GainInInterval(MetricLocator):
    fact = "gain-in-interval"
    rule = "gain-within-interval"
    prompt_description = "The metric beats the baseline's, but one value lies inside the other's interval."

    def recompute(self, data: Record) -> Fact:
        run, metric, baseline_metric = self.get_run_and_metrics(data)
        if baseline_metric is None or baseline_metric.value is None or metric.value is None:
            raise Mismatch(f"there are not two values of {metric.name} to compare")
        higher_is_better = metric.higher_is_better
        if higher_is_better is None:
            higher_is_better = not _LOWER_IS_BETTER.search(_CAMEL_CASE_BOUNDARY.sub(" ", metric.name))
        gain = (metric.value - baseline_metric.value) * (1 if higher_is_better else -1)
        if gain <= 0 or not (
            metric.interval_contains(baseline_metric.value) or baseline_metric.interval_contains(metric.value)
        ):
            raise Mismatch(f"{metric.name} shows no gain that lies inside an interval")
        comparison = f"{run.label} has {metric.display_text} and its baseline {baseline_metric.display_text}"
        return Fact(
            run.path, f"{comparison}: the gain of {gain:.3g} lies inside the interval, and may be noise."
        )


class SplitReuse(RunLocator):
    fact = "split-reuse"
    rule = "split-reuse"
    prompt_description = "The experiment's test set is also its training or validation set."

    def recompute(self, data: Record) -> Fact:
        run = data.runs_by_id[self.experiment_id]
        splits = run.dataset
        if not splits.test or splits.test not in (splits.train, splits.valid):
            raise Mismatch(f"{run.id} has no test set that it also uses otherwise")
        use = "training" if splits.test == splits.train else "validation"
        return Fact(run.path, f"{run.label} is tested on {splits.test}, which is also its {use} set.")


def _format_setup_lines(run: Experiment, baseline: Baseline, *, is_baseline: bool) -> list[str]:
    """Format the setup of `run` and `baseline`.

    Equal values are written once, so that a quote of one is unambiguous.
    """
    fields = {"name": run.name or run.id, "role": "baseline" * is_baseline}
    fields |= run.model_dump(include={"status", "seed", "notes"})
    run_setup, baseline_setup = (
        result.model_dump(include={"dataset", "hyperparams", "budget"}, by_alias=True, exclude_none=True)
        for result in (run, baseline)
    )
    baseline_fields = {
        f"baseline {name}": value and ("same" if value == run_setup[name] else value)
        for name, value in baseline_setup.items()
    }
    all_fields = {**fields, **run_setup, "baseline id": baseline.id, **baseline_fields}
    return [f"{name}: {_format_value(value)}" for name, value in all_fields.items() if value or value == 0]


def _format_value(value: Any) -> str:
    if isinstance(value, dict):
        return ", ".join(f"{name}={_format_value(item)}" for name, item in value.items())
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _format_metric(metric: Metric) -> str:
    return metric.display_text + (f" ({metric.definition})" if metric.definition else "")


def list_metrics(data: Record) -> Enumeration:
    """Return one candidate per metric. The first candidate of a run also contains the run's setup."""
    candidates = []
    for run in data.experiments:
        baseline = data.baselines_by_run_id[run.id]
        make_candidate = partial(
            Candidate,
            path=run.path,
            binary=run.binary,
            deleted=run.is_cancelled,
            size=run.bytes,
            part={"experiments": [run]},
        )
        lines = _format_setup_lines(run, baseline, is_baseline=run.id in data.baseline_run_ids)
        if not run.metrics:
            candidates.append(make_candidate(id=run.path, text="\n".join(lines)))
        for metric in run.metrics:
            baseline_metric = baseline.metrics_by_name.get(metric.name)
            lines += [
                _format_metric(metric),
                *([f"baseline {_format_metric(baseline_metric)}"] if baseline_metric else []),
            ]
            locator = ReportedMetric(experiment_id=run.id, metric_name=metric.name).as_json()
            candidates.append(
                make_candidate(id=f"{run.path}#{metric.name}", text="\n".join(lines), locator=locator)
            )
            lines = []
    return Enumeration(candidates)


def list_metric_results(subject: Subject, metric: str) -> Iterator[str]:
    for run in subject.data.experiments:
        if run.path in subject.documents and metric in run.metrics_by_name:
            yield (
                f"{run.id}: {run.metrics_by_name[metric].display_text}; seed {run.seed}; "
                f"test set {run.dataset.test}"
            )


RESULTS_TOOL = EvidenceTool(
    list_metric_results,
    name="results",
    description="List every experiment's value of one metric, with its seed and test set.",
)


pack = Pack(
    id="algo-model",
    title="Model experiments",
    orientation="precision-first",
    format="experiment-record",
    input=Record,
    convention="experiments/record.json",
    source=list_metrics,
    anchorer=anchor_claim,
    tools=[READ, SEARCH, RESULTS_TOOL],
    locators=[ReportedMetric, NoBaseline, UncomparedMetric, MismatchedSplits, GainInInterval, SplitReuse],
    default_paths=(),
)
