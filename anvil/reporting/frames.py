"""Converting a run to polars frames. The columns do not depend on the data, so frames can be concatenated."""

from collections.abc import Iterable, Mapping
from functools import cache
from types import UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from pydantic import BaseModel
from pydantic_core import to_json
lazy import polars as pl

from anvil.engine.records import Anchor, Finding, RawFinding, Remark
from anvil.engine.run import Coverage, Problem, Run, Usage
lazy from anvil.engine.model_call import ModelCall

_ANCHOR_FIELDS = ("tier", "side", "start", "end", "locator", "fact", "changed", "drift")


def _to_column_type(annotation: Any) -> Any:
    """Convert a field's annotation to a polars type. `dict` denotes a column of JSON text."""
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin in (Union, UnionType, Annotated):
        return _to_column_type(arguments[0])
    if origin is tuple:
        return list[_to_column_type(arguments[0])]  # type: ignore[misc]
    return str if origin is Literal else origin or annotation


@cache
def get_column_types(record: type[BaseModel], *excluded_names: str) -> dict[str, Any]:
    fields = record.model_fields
    return {name: _to_column_type(fields[name].annotation) for name in fields if name not in excluded_names}


def build_frame(rows: Iterable[Mapping[str, Any]], schema: Mapping[str, Any]) -> pl.DataFrame:
    """Build a frame with the columns of `schema` from `rows`."""
    rows = list(rows)
    data = {name: [row[name] for row in rows] for name in schema}
    for name, kind in schema.items():
        if kind is dict:
            data[name] = [None if value is None else to_json(value).decode() for value in data[name]]
    return pl.DataFrame(data, schema={name: str if kind is dict else kind for name, kind in schema.items()})


def _get_anchor_values(anchor: Anchor) -> dict[str, Any]:
    return {"anchored": anchor.anchored, **{name: getattr(anchor, name) for name in _ANCHOR_FIELDS}}


def _get_anchor_column_types() -> dict[str, Any]:
    return {"anchored": bool, **{name: get_column_types(Anchor)[name] for name in _ANCHOR_FIELDS}}


def build_findings_frame(run: Run) -> pl.DataFrame:
    """Return a row for each merged finding, including the columns that the policy reads."""
    rows = ({"run": run.id, **vars(f), **_get_anchor_values(f.anchor)} for f in run.findings)
    return build_frame(
        rows, {"run": str, **get_column_types(Finding, "anchor", "excerpt"), **_get_anchor_column_types()}
    )


def build_raw_findings_frame(run: Run) -> pl.DataFrame:
    """Return a row for each finding before merging, with its merged finding's id and the policy's columns."""
    merged = {index: finding for finding in run.findings for index in finding.raised}
    rows = (
        {"run": run.id, "finding": merged[index].id, "agreement": merged[index].agreement}
        | vars(item)
        | vars(item.remark)
        | _get_anchor_values(item.anchor)
        | {"path": item.anchor.path or item.remark.path}
        for index, item in enumerate(run.raised)
    )
    schema = {
        "run": str,
        "finding": str,
        **get_column_types(RawFinding, "remark", "anchor"),
        **get_column_types(Remark),
    }
    return build_frame(rows, {**schema, "agreement": float, **_get_anchor_column_types()})


def build_candidates_frame(run: Run) -> pl.DataFrame:
    """Return a row for each candidate, with its outcome."""
    return build_frame(
        ({"run": run.id, **vars(c)} for c in run.candidates), {"run": str, **get_column_types(Coverage)}
    )


def build_problems_frame(run: Run) -> pl.DataFrame:
    """Return a row for each problem, with the model's raw output."""
    return build_frame(
        ({"run": run.id, **vars(p)} for p in run.problems), {"run": str, **get_column_types(Problem)}
    )


def build_calls_frame(calls: Iterable[ModelCall]) -> pl.DataFrame:
    """Return a row for each model call. Its usage is that of its replies when they were first requested."""
    rows = (
        vars(call)
        | vars(call.original_usage)
        | {
            "run": call.run_id,
            "loop": call.loop_id,
            "bundle": call.bundle or (call.label if call.role == "review" else None),
            "reply": call.reply,
            "turn_count": len(call.turns),
            "tool_call_count": len(call.tool_calls),
            "is_cached": call.is_cached,
            "billed_usd": call.usage.usd,
        }
        for call in calls
    )
    schema = {
        **dict.fromkeys(("run", "loop", "role", "label", "model", "reviewer", "bundle", "sample"), str),
        "round": int,
        "finding_keys": list[str],
        "started": pl.Datetime("us", "UTC"),
        "error": str,
        "is_cached": bool,
        "turn_count": int,
        "tool_call_count": int,
        **get_column_types(Usage, "requests", "cached"),
        "billed_usd": float,
        **dict.fromkeys(("system", "user", "reply"), str),
        **dict.fromkeys(("turns", "config", "options"), dict),
    }
    return build_frame(rows, schema)


RUN_FRAME_BUILDERS = frozendict(
    findings=build_findings_frame,
    raised=build_raw_findings_frame,
    candidates=build_candidates_frame,
    problems=build_problems_frame,
)
