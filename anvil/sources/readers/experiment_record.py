"""Reads experiments from an MLflow export, or any table with one row per run or per metric."""

import re
from collections.abc import Iterable
from typing import Any

from anvil.engine.errors import InputError
from anvil.engine.text import join_eliding_middle
from anvil.sources import cells
from anvil.sources.input_source import InputSource
from anvil.sources.readers.tickets import TABLE_INPUTS, drop_empty_values
from anvil.sources.sheets import Row, Sheet, read_source_sheets

ACCEPTED_INPUTS = TABLE_INPUTS


def _with_mlflow_prefixes(*names: str) -> list[str]:
    return [prefix + name for name in names for prefix in ("", "params.", "tags.")]


_FIELDS = {
    "id": ["Run ID", "id", "run_uuid", "Experiment ID", "Experiment", "Run"],
    "name": ["tags.mlflow.runName", "Run name"],
    "status": ["State"],
    "notes": ["tags.mlflow.note.content", "Description", "Conclusion"],
    "seed": _with_mlflow_prefixes("seed", "random_seed", "random_state"),
    "baseline": _with_mlflow_prefixes("baseline_run_id", "baseline_id", "baseline_run", "baseline"),
    "isBaseline": _with_mlflow_prefixes("is_baseline", "baseline"),
    "train": _with_mlflow_prefixes("train_data", "train_dataset", "train_set", "dataset.train"),
    "valid": _with_mlflow_prefixes(
        "valid_data", "val_data", "valid_dataset", "validation_set", "dataset.valid"
    ),
    "test": _with_mlflow_prefixes("test_data", "test_dataset", "test_set", "dataset.test"),
    "splitsHash": _with_mlflow_prefixes("splits_hash", "split_hash", "dataset.splitsHash"),
    "metrics": [],
    "metric": ["Metric name"],
    "value": ["Metric value"],
    "baselineValue": [],
    "ciLow": ["CI lower"],
    "ciHigh": ["CI upper"],
    "definition": [],
}
_METADATA_HEADER = re.compile(
    r"(?i)tags\..*|(start|end)[ _]time|duration|source (type|name)|user|artifact_uri|experiment_id|unnamed.*"
)
_HYPERPARAMETER_HEADER = re.compile(
    r"(?i)(?<![a-z])(lr|learning|alpha|beta\d?|gamma|lambda|eps(ilon)?|momentum|decay|dropout|weights?|size"
    r"|threshold|ratio|depth|epochs?|steps?|temperature|seed|batch|subsample|tol|c|max|min|n|num)(?![a-z])"
)
_METRIC_HEADER = re.compile(
    r"(?i)accuracy|loss|error|score|precision|recall|latency|perplexity"
    r"|(?<![a-z])(acc|auc|f1|ndcg|mrr|map|bleu|rouge|r?mse|mae|r2|wer)(?![a-z])"
)
_INTERVAL_BOUND_HEADER = re.compile(r"(?i)(.+?)[ _.-](?:ci[ _.-]?(low|high)|(?:ci[ _.-]?)?(lower|upper))")


def read_payload(source: InputSource) -> dict[str, Any] | None:
    if not (sheets := read_source_sheets(source, _FIELDS, ["id", "name"])):
        return None
    runs: dict[str, dict[str, Any]] = {}
    rows: list[tuple[Row, dict[str, Any]]] = []
    for sheet in sheets:
        is_long_format = "metric" in sheet and "value" in sheet
        unmapped_columns = [
            (index, header)
            for index, header in sheet.list_unmapped_columns()
            if not _METADATA_HEADER.fullmatch(header)
        ]
        metric_columns = {} if is_long_format else _select_metric_columns(sheet, unmapped_columns, source)
        hyperparameter_columns = {
            index: re.sub(r"(?i)^params\.", "", header)
            for index, header in unmapped_columns
            if index not in metric_columns
        }
        for row in sheet:
            id = row.get_required_text("id" if "id" in sheet else "name")
            if id in runs and not is_long_format:
                raise row.build_error("id", f"{id!r} is a duplicate. Give each run a unique id.")
            run = runs.setdefault(id, {"id": id, "metrics": []})
            run |= _parse_run_fields(row, hyperparameter_columns)
            run["metrics"] += (
                [_parse_long_format_metric(row)]
                if is_long_format
                else _parse_wide_format_metrics(row, metric_columns)
            )
            rows.append((row, run))
    _link_baselines(rows, runs, source)
    return {"experiments": list(runs.values())}


def _select_metric_columns(
    sheet: Sheet, unmapped_columns: list[tuple[int, str]], source: InputSource
) -> dict[int, str]:
    """Return the metric names by column index.

    `search_runs` and `mlflow experiments csv` prefix them with `metrics.`. For the web UI's download they are
    inferred.
    """
    if user_headers := source.columns.get("metrics"):
        requested = {name.strip().casefold() for name in user_headers.split(",")}
        return {index: header for index, header in enumerate(sheet.header) if header.casefold() in requested}
    if prefixed := {
        index: header[8:] for index, header in unmapped_columns if header.lower().startswith("metrics.")
    }:
        return prefixed
    inferred = {
        index: header
        for index, header in unmapped_columns
        if _looks_like_metric_column(header, (row.get_text(index) for row in sheet))
    }
    hint = "Name them with --column metrics=HEADER,HEADER."
    if not inferred and sheet.lines:
        raise InputError(f"{sheet.name}: no column looks like a metric. {hint}")
    source.notes.append(
        f"{sheet.name}: taken as metrics: {join_eliding_middle(list(inferred.values()))}. Wrong? {hint}"
    )
    return inferred


def _looks_like_metric_column(header: str, texts: Iterable[str]) -> bool:
    values = [
        cells.parse_number_candidates(text) for text in texts if text.lower() not in cells.MISSING_VALUES
    ]
    if header.lower().startswith("params.") or not any(values):
        return False
    if _METRIC_HEADER.search(header):
        return not re.search(r"(?i)weight|threshold|scale", header)
    has_fractions = any(not number.is_integer() for value in values for number in value.values())
    return all(values) and has_fractions and not _HYPERPARAMETER_HEADER.search(header)


def _parse_run_fields(row: Row, hyperparameter_columns: dict[int, str]) -> dict[str, Any]:
    seed = row.get_text("seed").removesuffix(".0")
    return drop_empty_values(
        {
            **{name: row.get_text(name) for name in ("name", "status", "notes")},
            "seed": int(seed) if re.fullmatch(r"\d{1,20}", seed) else seed,
            "dataset": drop_empty_values(
                {name: row.get_text(name) for name in ("train", "valid", "test", "splitsHash")}
            ),
            "hyperparams": drop_empty_values(
                {
                    name: _normalize_hyperparameter(row, index)
                    for index, name in hyperparameter_columns.items()
                }
            ),
        }
    )


def _normalize_hyperparameter(row: Row, position: int) -> str:
    """Normalize a number, so that `1e-3` and `0,001` compare equal. `64,32` stays text."""
    text = row.get_text(position)
    interpretations = cells.parse_number_candidates(text)
    if row.sheet.delimiter == ";" and len(set(interpretations.values())) > 1:
        try:
            return cells.format_cell(row.get_number(position))
        except InputError:
            return text
    if "." in interpretations and "," not in text:
        return cells.format_cell(interpretations["."]) if "." in text or "e" in text.lower() else text
    return (
        cells.format_cell(interpretations[","])
        if "," in interpretations and row.sheet.delimiter == ";"
        else text
    )


def _parse_metric_value(row: Row, field: str | int) -> float | None:
    return None if row.get_text(field).lower().lstrip("+-") in ("inf", "infinity") else row.get_number(field)


def _build_metric(name: str, value: float | None, low: float | None, high: float | None) -> dict[str, Any]:
    return {"name": name, "value": value} | ({} if low is None or high is None else {"ci": [low, high]})


def _parse_long_format_metric(row: Row) -> dict[str, Any]:
    metric = _build_metric(
        row.get_required_text("metric"),
        _parse_metric_value(row, "value"),
        row.get_number("ciLow"),
        row.get_number("ciHigh"),
    )
    return metric | drop_empty_values({"definition": row.get_text("definition")})


def _parse_wide_format_metrics(row: Row, columns: dict[int, str]) -> list[dict[str, Any]]:
    """Return a run's metrics.

    A column such as `auc_ci_low` is a bound of `auc`, and a blank cell is skipped.
    """
    values = {name: _parse_metric_value(row, index) for index, name in columns.items() if row.get_text(index)}
    bounds: dict[tuple[str, bool], float | None] = {}
    for name in list(values):
        if (bound := _INTERVAL_BOUND_HEADER.fullmatch(name)) and bound[1] in values:
            bounds[bound[1], (bound[2] or bound[3]).lower().startswith("low")] = values.pop(name)
    return [
        _build_metric(n, value, bounds.get((n, True)), bounds.get((n, False))) for n, value in values.items()
    ]


def _link_baselines(
    rows: list[tuple[Row, dict[str, Any]]], runs: dict[str, dict[str, Any]], source: InputSource
) -> None:
    """Set each run's baseline. A `baseline` cell is a run's id or name, a flag, or a metric value."""
    ids_by_name: dict[str, str | None] = {}
    for id, run in runs.items():
        name = run.get("name", id)
        ids_by_name[name] = None if name in ids_by_name else id
    for row, run in rows:
        baseline_cell = row.get_text("baseline")
        is_baseline = row.get_text("isBaseline") not in runs and cells.BOOLEAN_VALUES.get(
            row.get_text("isBaseline").lower()
        )
        if is_baseline or run.get("name", run["id"]).lower() == "baseline":
            run["isBaseline"] = True
        value_field = "baselineValue"
        if baseline_cell in runs or ids_by_name.get(baseline_cell):
            run.setdefault("baseline", {})["id"] = (
                baseline_cell if baseline_cell in runs else ids_by_name[baseline_cell]
            )
        elif "metric" in row.sheet and cells.parse_number_candidates(baseline_cell):
            value_field = "baseline"
        elif baseline_cell.lower() not in cells.MISSING_VALUES | cells.BOOLEAN_VALUES.keys():
            run.setdefault("baseline", {})["id"] = baseline_cell
        if "metric" in row.sheet and (value := row.get_number(value_field)) is not None:
            metrics = run.setdefault("baseline", {}).setdefault("metrics", [])
            metrics.append({"name": row.get_text("metric"), "value": value})
    baseline_runs = [run for run in runs.values() if run.get("isBaseline")]
    if len(baseline_runs) == 1 and not any("baseline" in run for run in runs.values()):
        source.notes.append(
            f"{source.name}: every run is compared with {baseline_runs[0]['id']}, the one baseline."
        )
        for run in runs.values():
            if run is not baseline_runs[0]:
                run["baseline"] = {"id": baseline_runs[0]["id"]}
