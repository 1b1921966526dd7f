"""The results of the Python API, which display in a notebook and convert to frames."""

import os
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, Literal, Self, Unpack

import pydantic_core
from pydantic import Field, GetPydanticSchema, model_validator
lazy import polars as pl

from anvil.engine.calibration import Calibration
from anvil.engine.errors import InputError, suggest_name, validate_input
from anvil.engine.policy import Policy
from anvil.engine.run import Run, Usage
from anvil.filesystem import PathLike
from anvil.reporting import frames
from anvil.reporting.publication import PostedReview, RewriteResult
from anvil.reporting.summary import format_headline
from anvil.sources.files import read_record
lazy from anvil.fix_loop.outcome import LoopOutcome
lazy from anvil.fix_loop.records import Loop
lazy from anvil.pipeline.options import PolicyOptions
lazy from anvil.reporting.html import table
lazy from anvil.reporting.loop_frames import LOOP_FRAME_BUILDERS
lazy from anvil.reporting.loop_pages import render_loop_page
lazy from anvil.reporting.loop_report import build_loop_report
lazy from anvil.reporting.loop_summary import format_outcome
lazy from anvil.reporting.pages import render_run_page
lazy from anvil.reporting.report import Report
lazy from anvil.store.transcripts import load_run_calls

type FrameName = Literal["findings", "raised", "candidates", "problems", "calls", "rounds", "seats", "events"]

_LOOP_FIELDS = ("loop", "clarity", "pushed", "posted")
# pydantic would validate `loop` against the default of its type parameter, which is None.
_OPTIONAL_LOOP_SCHEMA = GetPydanticSchema(lambda _, handler: handler(Loop | None))


def _is_none(value: object) -> bool:
    return value is None


class Review[LoopT: Loop | None = None](Run):
    """The result of a review, or as `Review[Loop]` of a loop.

    A loop's findings are those of all rounds, under their RAV ids, and `kept` lists those that are still
    open or suggested. Its candidates, input and commit are those of the last round.
    """

    loop: Annotated[LoopT, _OPTIONAL_LOOP_SCHEMA] = Field(default=None, exclude_if=_is_none)  # type: ignore[assignment]
    """The loop's record, or None for a single review."""
    clarity: RewriteResult = Field(
        default=RewriteResult.model_construct(), exclude_if=lambda value: value == RewriteResult()
    )
    """The findings that a loop's clarity pass rewrote."""
    pushed: str | None = Field(default=None, exclude_if=_is_none)
    """The commit that a loop pushed."""
    posted: PostedReview | None = Field(default=None, exclude_if=_is_none)
    """The review that a loop posted."""

    @staticmethod
    def from_run(run: Run) -> Review:
        """Wrap `run` as the result of a single review."""
        return Review.model_construct(**_get_run_fields(run))

    @staticmethod
    def from_loop(loop_outcome: LoopOutcome) -> Review[Loop]:
        """Build the result of a loop, before anything is rewritten, pushed or posted."""
        return Review.model_construct(**dict(loop_outcome.to_run()), loop=loop_outcome.loop)

    @model_validator(mode="before")
    @classmethod
    def _drop_derived_keys(cls, data: Any) -> Any:
        """Accept the output of `to_json`."""
        if isinstance(data, dict):
            return {key: value for key, value in data.items() if key not in ("headline", "unread")}
        return data

    @property
    def report(self) -> Report:
        """The model from which Markdown, SARIF and the GitHub review are rendered."""
        return (
            Report.from_run(self) if self.loop is None else build_loop_report(self, self.loop, self.clarity)
        )

    def to_json(self) -> str:
        """Serialize the result as `--format json` prints it.

        Returns:
            A JSON object with `headline`, `unread` and every field of a run except `input`. A loop's
            object also has `loop`, `clarity`, `pushed` and `posted`.

        Example:
            >>> import anvil, json
            >>> json.loads(anvil.review(input="").to_json())["status"]
            'complete'
        """
        # Serializing as a `Run` saves a single review from building the schema of a loop.
        fields = Run.model_construct(**_get_run_fields(self)).model_dump(mode="json", exclude={"input"})
        if self.loop is not None:
            fields |= {name: getattr(self, name) for name in _LOOP_FIELDS}
        document = {"headline": format_headline(self), "unread": self.unread, **fields}
        return pydantic_core.to_json(document, indent=2, inf_nan_mode="null").decode()

    def frame(self, name: FrameName = "findings") -> pl.DataFrame:
        """Convert one table of the result to a polars frame, whose columns do not depend on the data.

        Args:
            name: `findings`, `raised` (each reviewer's findings before merging), `candidates`,
                `problems` or `calls` (the model calls). A loop also has `rounds`, `seats` (each reviewer in
                each round) and `events`.

        Returns:
            The frame.

        Raises:
            InputError: The result has no frame called `name`, or `name` is `calls` and it has no transcript.

        Example:
            >>> import anvil
            >>> anvil.review(input="").frame("candidates").columns[:3]
            ['run', 'id', 'path']
        """
        if self.loop is not None and name in LOOP_FRAME_BUILDERS:
            return LOOP_FRAME_BUILDERS[name](self.loop)
        if name == "calls":
            return frames.build_calls_frame(load_run_calls(self))
        if name not in frames.RUN_FRAME_BUILDERS:
            valid_names = [
                *frames.RUN_FRAME_BUILDERS,
                "calls",
                *(() if self.loop is None else LOOP_FRAME_BUILDERS),
            ]
            raise InputError(f"name: the result has no frame {name!r}. {suggest_name(name, valid_names)}")
        return frames.RUN_FRAME_BUILDERS[name](self)

    def to_parquet(self, directory: PathLike) -> list[Path]:
        """Write the frames `findings`, `raised`, `candidates`, `problems` and `calls` as Parquet files.

        A result that has no transcript gets no `calls` file.

        Args:
            directory: Each frame goes to DIRECTORY/NAME/RUN_ID.parquet, so that the files of many runs
                read as one table.

        Returns:
            The paths of the files.

        Raises:
            OSError: A file cannot be written.

        Example:
            >>> import anvil
            >>> anvil.review(input="").to_parquet("runs")[0].parent.as_posix()
            'runs/findings'
        """
        tables = {name: build_frame(self) for name, build_frame in frames.RUN_FRAME_BUILDERS.items()}
        with suppress(InputError):
            tables["calls"] = self.frame("calls")
        paths = {name: Path(directory, name, f"{self.id}.parquet") for name in tables}
        for name, path in paths.items():
            tables[name].write_parquet(path, mkdir=True)
        return list(paths.values())

    def decide(self, policy: Policy | None = None, **changes: Unpack[PolicyOptions]) -> Self:
        """Apply another policy to the findings. No model is called, and the stored run is not changed.

        Args:
            policy: The policy to apply. By default, the run's own.
            **changes: Overrides of its `orientation`, `min_severity` or `calibration`. None removes the
                calibration, and leaves the other two unchanged.

        Returns:
            A copy with the new dispositions.

        Raises:
            InputError: An override is invalid, the calibration was fitted to other models or prompts, or
                this is a loop, which has already acted on its decisions.

        Example:
            >>> import anvil
            >>> anvil.review(input="").decide(min_severity="high").policy.min_severity
            'high'
        """
        if self.loop is not None:
            raise InputError(
                "decide: a loop has already acted on its decisions, so they cannot be changed. "
                "Decide one round again with anvil.load_run(result.loop.rounds[0].run)."
            )
        if isinstance(path := changes.get("calibration"), str | os.PathLike):
            changes["calibration"] = read_record(Calibration, path)
        overrides = {
            name: value
            for name, value in changes.items()
            if value is not None or name not in ("orientation", "min_severity")
        }
        policy = validate_input(Policy, dict(policy or self.policy) | overrides, "decide")
        if policy.calibration:
            policy.calibration.check_provenance(self.provenance)
        settings = {name: value for name, value in self.settings.items() if name not in Policy.model_fields}
        return self.model_copy(
            update={
                "policy": policy,
                "findings": policy.decide(self.findings),
                "usage": Usage(cached=self.worth.requests),
                "settings": settings | policy.model_dump(mode="json", exclude_none=True),
            }
        )

    def __repr__(self) -> str:
        if self.loop is None:
            return f"<Review {self.id} of {self.target!r}: {format_headline(self)}>"
        return f"<Loop {self.id[:12]} of {self.target!r}, {self.status}: {format_outcome(self.loop)}>"

    __str__ = __repr__

    def _repr_html_(self) -> str:
        return (render_run_page(self) if self.loop is None else render_loop_page(self.loop, self)).html


def _get_run_fields(run: Run) -> dict[str, Any]:
    return {name: value for name, value in run if name not in _LOOP_FIELDS}


class RecordList[T](list[T]):
    """A list of records or dictionaries that displays as a table and converts to a frame."""

    def __init__(self, items: Iterable[T], schema: Mapping[str, Any]) -> None:
        super().__init__(items)
        self._schema = schema

    def frame(self) -> pl.DataFrame:
        """Convert the list to a polars frame with one row for each item."""
        return frames.build_frame(
            (item if isinstance(item, dict) else vars(item) for item in self), self._schema
        )

    def _repr_html_(self) -> str:
        return table(self.frame()).html
