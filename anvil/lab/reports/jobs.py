"""Planning which notebook runs with which parameters. All validation happens before any file is written."""

import json
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any

from anvil.engine.errors import InputError, suggest_name
from anvil.engine.model_config import ModelConfig
from anvil.filesystem import PathLike, get_bundled_directory
from anvil.lab.jupyter.parameters import Parameter, parse_parameters, reject_secrets, reject_unknown_names
from anvil.sources.files import read_json

NOTEBOOKS = ("review", "probe", "tiers", "compare", "calibrate", "tune", "loop")
MAX_REPORTS = 500


class CommandLineValue(str):
    """An unparsed `-p` value. Each notebook converts it to the type that it declares for the parameter."""


@dataclass(frozen=True)
class Job:
    """One execution of a notebook."""

    name: str
    """The stem of the output files: the notebook's name and the values of the parameters that vary."""
    notebook: Path
    defaults: dict[str, Any]
    parameters: dict[str, Any]


def plan_jobs(names: Iterable[PathLike], grid: Mapping[str, Sequence[Any]]) -> list[Job]:
    """Return a job for each notebook and each combination of values of the parameters that it declares."""
    reject_secrets(grid)
    declarations = {path: _read_parameters(path) for path in map(_resolve_notebook, list(names) or NOTEBOOKS)}
    first_path, *other_paths = declarations
    label = "This set of notebooks" if other_paths else f"The notebook {first_path.stem}"
    reject_unknown_names(grid, {name for declared in declarations.values() for name in declared}, label)
    for name, values in grid.items():
        if not values:
            raise InputError(f"grid: {name} has no values. Give it at least one.")
    jobs: dict[str, Job] = {}
    for path, declared in declarations.items():
        defaults = {name: parameter.value for name, parameter in declared.items()}
        keys = [key for key in grid if key in declared]
        for values in product(*(grid[key] for key in keys)):
            arguments = {
                key: _convert_argument(declared[key], value) for key, value in zip(keys, values, strict=True)
            }
            name = "-".join([path.stem, *(_make_slug(arguments[key]) for key in keys if len(grid[key]) > 1)])
            if name.lower() in jobs or name.lower() == "index":
                name += f"-{len(jobs) + 1}"
            jobs[name.lower()] = Job(name, path, defaults, arguments)
            if len(jobs) > MAX_REPORTS:
                raise InputError(f"The grid makes more than {MAX_REPORTS} reports. Give fewer values.")
    return list(jobs.values())


def _resolve_notebook(name: PathLike) -> Path:
    if name in NOTEBOOKS:
        return get_bundled_directory("notebooks") / f"{name}.ipynb"
    if Path(name).suffix.lower() != ".ipynb":
        raise InputError(
            f"There is no notebook {os.fspath(name)!r}. {suggest_name(os.fspath(name), NOTEBOOKS)} "
            "For a notebook of your own, give the path of its .ipynb file."
        )
    return Path(name).absolute()


def _read_parameters(path: Path) -> dict[str, Parameter]:
    notebook = read_json(path)
    try:
        cells = [cell for cell in notebook["cells"] if "parameters" in cell["metadata"].get("tags", ())]
        return parse_parameters("".join(cells[0]["source"])) if cells else {}
    except KeyError, TypeError:
        raise InputError(f"{path}: this is not a Jupyter notebook. Check the path.") from None
    except SyntaxError as error:
        raise InputError(f"{path}: line {error.lineno} of the parameters cell: {error.msg}.") from None


def _convert_argument(parameter: Parameter, value: Any) -> Any:
    """Return `value` as JSON data of the declared type. papermill can pass nothing else to a notebook."""
    if isinstance(value, CommandLineValue):
        value = parameter.parse_argument(value)
    try:
        value = json.loads(json.dumps(value, default=_serialize_value, allow_nan=False))
    except TypeError, ValueError:
        raise InputError(
            f"{parameter.name}: expected text, a finite number, a path, a ModelConfig or a list of these, "
            f"got {type(value).__name__}."
        ) from None
    parameter.check_type(value)
    return value


def _serialize_value(value: Any) -> Any:
    """Convert a model config or a path to JSON data."""
    if isinstance(value, ModelConfig) and not value.object_identity:
        return value.model_dump(mode="json", exclude_defaults=True)
    return os.fspath(value)


def _make_slug(value: Any) -> str:
    text = "+".join(map(str, value)) if isinstance(value, list) else str(value)
    return re.sub(r"[^\w.+]+", "-", text)[-60:].strip("-.")
