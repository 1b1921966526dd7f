"""The records of a data set: cases, defects, reviewer variants and per-case results."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, NamedTuple, Self, Unpack

from pydantic import ConfigDict, Field, model_validator

from anvil.engine.model_config import ModelLike
from anvil.engine.records import Anchor, CaseInsensitive, Record, Severity, Side, hash_json
from anvil.engine.run import Run
from anvil.engine.settings import Settings
from anvil.packs.contract import Pack
from anvil.pipeline.options import OneOrMany, SettingsOptions
from anvil.pipeline.planning import Plan, make_plan
from anvil.sources.review_input import ReviewInput


class Location(Record):
    """A line range. Without lines it covers the document, and without a path the entire input."""

    path: str | None = None
    start: int | None = Field(default=None, ge=1)
    end: int | None = Field(default=None, ge=1)
    side: Annotated[Side | None, CaseInsensitive] = None

    @model_validator(mode="after")
    def _validate_line_order(self) -> Self:
        if self.end is not None and (self.start is None or self.end < self.start):
            raise ValueError("end: requires a start, and must not be less than it")
        return self


class Defect(Location):
    """A known defect that a reviewer is expected to report."""

    description: str = Field(min_length=1)
    severity: Annotated[Severity | None, CaseInsensitive] = None
    also: tuple[Location, ...] = ()
    """Other locations at which a finding may report this defect."""


class Case(Record):
    """One input and its known defects. A clean case has none."""

    model_config = ConfigDict(coerce_numbers_to_str=True)

    id: str = Field(min_length=1)
    group: str = ""
    """The unit of resampling and of held-out splits, such as a pull request."""
    domain: str = "code-review"
    input: dict[str, Any] | None = None
    """The pack's payload. Without it, only imported findings can be scored."""
    defects: tuple[Defect, ...] = ()
    exhaustive: bool = True
    """Whether a finding that matches no defect is a false positive. If not, it is unjudged until labelled."""

    @model_validator(mode="before")
    @classmethod
    def _default_group_to_id(cls, data: Any) -> Any:
        if isinstance(data, Mapping) and data.get("group") in (None, ""):
            return {**data, "group": data.get("id", "")}
        return data

    def create_plan(self, pack: Pack[Any], settings: Settings) -> Plan:
        return make_plan(pack, ReviewInput(self.id, self.input), settings)


class Comment(Location):
    """A finding that another tool reported for a case."""

    model_config = ConfigDict(extra="ignore", coerce_numbers_to_str=True)

    case: str
    message: str = Field(min_length=1)
    quote: str | None = None
    severity: Annotated[Severity, CaseInsensitive] = "medium"
    rule: str | None = None
    confidence: float | None = Field(default=None, ge=0, le=1)
    anchor: Anchor | None = None
    """Recomputed from the case's input, where it has one."""
    defects: tuple[int, ...] | None = None
    """The indices of the defects that the data set's publisher matched this comment to."""
    counted: bool = True
    """False if the publisher counts it as neither a true nor a false positive."""


class VariantOptions(SettingsOptions, total=False):
    """The settings that can differ between the variants of an experiment."""

    model: OneOrMany[ModelLike] | None


@dataclass(frozen=True, init=False)
class Variant:
    """A named reviewer configuration to measure in an experiment.

    Args:
        name: The name in the `reviewer` column of the results.
        description: A description for reports.
        is_isolated: Ignore the prompts, rules and policy of the user's settings files. The variants that
            a data set declares are isolated.
        **settings: Settings such as `model`, `prompts`, `rules` and `orientation`. They are validated when
            an experiment is planned.

    Example:
        >>> import anvil
        >>> anvil.Variant("strict", model="checks", min_severity="high").settings["min_severity"]
        'high'
    """

    name: str
    settings: Mapping[str, Any]
    description: str
    is_isolated: bool

    def __init__(
        self,
        name: str,
        /,
        description: str = "",
        *,
        is_isolated: bool = False,
        **settings: Unpack[VariantOptions],
    ) -> None:
        values: dict[str, Any] = {**settings}
        if "model" in values:
            values["models"] = values.pop("model")
        vars(self).update(name=name, settings=values, description=description, is_isolated=is_isolated)

    def with_settings(self, name: str, /, **settings: Unpack[VariantOptions]) -> Variant:
        """Return a copy called `name`, with `settings` overriding this variant's."""
        overrides = dict(Variant(name, **settings).settings)
        if configs := self.settings.get("model_configs"):
            overrides["model_configs"] = {**configs, **(overrides.get("model_configs") or {})}
        return Variant(name, is_isolated=self.is_isolated, **{**self.settings, **overrides})


def get_recording_path(directory: Path, variant: str) -> Path:
    """Return the path of a variant's recorded replies in a data set's directory."""
    return directory / "recordings" / f"{variant}.jsonl"


class FindingSpan(NamedTuple):
    """The fields of a finding that matching reads."""

    path: str | None
    start: int | None
    end: int | None
    side: str | None
    message: str


@dataclass(frozen=True)
class CaseResult:
    """One review of one case: an anvil run, or another tool's comments. `rows` holds its findings."""

    reviewer: str
    case: str
    repeat: int = 0
    run: Run | None = None
    comments: Sequence[Comment] = ()
    rows: list[dict[str, Any]] = field(init=False, repr=False)

    def __post_init__(self) -> None:
        rows = [_comment_to_row(comment, self.reviewer) for comment in self.comments]
        for finding in self.run.findings if self.run else ():
            rows.append(
                dict(finding) | _anchor_to_row(finding.anchor) | {"reviewers": list(finding.reviewers)}
            )
        object.__setattr__(self, "rows", rows)

    @property
    def spans(self) -> list[FindingSpan]:
        return [FindingSpan(*(row[name] for name in FindingSpan._fields)) for row in self.rows]

    @property
    def status(self) -> str:
        """The run's status, or `unfinished` if the budget was exhausted before the run ended."""
        if self.run is None:
            return "complete"
        return "unfinished" if self.run.is_budget_exhausted else self.run.status

    @property
    def failure_reasons(self) -> list[str]:
        """The reasons for the run's problems and for its unreviewed candidates."""
        if self.run is None:
            return []
        unreviewed_reasons = [c.reason for c in self.run.candidates if c.reason and c.outcome != "excluded"]
        return [problem.reason for problem in self.run.problems] + unreviewed_reasons

    @property
    def cost(self) -> dict[str, Any]:
        """The original usage of the run's replies, before caching."""
        if self.run is None:
            return {}
        usage = self.run.worth
        # Replies imported from files have no latency.
        has_latency = usage.seconds or not usage.requests
        return {
            "requests": usage.requests,
            "tokens": usage.tokens,
            "usd": usage.usd,
            "seconds": usage.seconds if has_latency else None,
        }


def _anchor_to_row(anchor: Anchor) -> dict[str, Any]:
    return {name: getattr(anchor, name) for name in ("anchored", "tier", "start", "end", "side")}


def _comment_to_row(comment: Comment, tool: str) -> dict[str, Any]:
    row = dict(comment) | {"anchored": True, "verdict": "not-verified", "agreement": 1.0, "reviewers": [tool]}
    row["id"] = hash_json(comment.path, comment.quote, comment.message.split(), length=12)
    if comment.anchor:
        row |= _anchor_to_row(comment.anchor) | {"path": comment.anchor.path or comment.path}
    return row
