"""The bundled notebooks use documented names only, and the documentation of those names is correct."""

import ast
from importlib import import_module
from types import ModuleType

import nbformat
import pytest

import anvil
from anvil.lab import loops
from anvil.lab import notebook as nb
from anvil.lab.jupyter.parameters import parse_parameters
from anvil.lab.probing.probe import Probe
from anvil.lab.probing.tiers import tiers
from anvil.lab.reports.jobs import plan_jobs
from anvil.lab.reports.options import BundledParameters
from tests.notebooks.refresh import NOTEBOOKS
from tests.support.docstrings import assert_example_passes


def find_private_names(source):
    """Return the anvil names that `source` uses and that no documented module lists in `__all__`."""
    nodes, modules, used_names = list(ast.walk(ast.parse(source))), {}, []
    for node in nodes:
        if isinstance(node, ast.Import):
            for alias in (alias for alias in node.names if alias.name.split(".")[0] == "anvil"):
                modules[alias.asname or alias.name] = import_module(alias.name)
        elif isinstance(node, ast.ImportFrom) and node.module.split(".")[0] == "anvil":
            for alias in node.names:
                parent = __import__(node.module, fromlist=[alias.name])
                if isinstance(value := getattr(parent, alias.name), ModuleType):
                    modules[alias.asname or alias.name] = value
                else:
                    used_names.append((parent, alias.name))
    for node in nodes:
        if isinstance(node, ast.Attribute) and (prefix := ast.unparse(node.value)) in modules:
            used_names.append((modules[prefix], node.attr))
    return {f"{module.__name__}.{name}" for module, name in used_names if not is_public(module, name)}


def is_public(module, name):
    is_public_module = module is anvil or module.__name__.startswith("anvil.lab.")
    is_exported = name in getattr(module, "__all__", ()) and hasattr(module, name)
    return is_public_module and bool(module.__doc__) and is_exported


@pytest.mark.parametrize("path", sorted(NOTEBOOKS.glob("*.ipynb")), ids=lambda path: path.stem)
def test_notebook_uses_only_public_names(path):
    cells = nbformat.read(path, as_version=4).cells
    assert find_private_names("\n".join(cell.source for cell in cells if cell.cell_type == "code")) == set()


def test_private_names_are_detected():
    source = "from anvil.engine.run import Run\nfrom anvil.lab import notebook as nb\nnb.start()\nnb.json"
    assert find_private_names(source) == {"anvil.engine.run.Run", "anvil.lab.notebook.json"}


def test_report_signature_lists_every_bundled_parameter():
    assert {name for job in plan_jobs([], {}) for name in job.defaults} == BundledParameters.__optional_keys__


def test_every_bundled_parameter_declares_its_type():
    cells = [cell for path in NOTEBOOKS.glob("*.ipynb") for cell in nbformat.read(path, as_version=4).cells]
    sources = [cell.source for cell in cells if "parameters" in cell.metadata.get("tags", ())]
    parameters = [parameter for source in sources for parameter in parse_parameters(source).values()]
    # `final` is a boolean or "again", which an annotation that papermill can parse does not express.
    assert [parameter.name for parameter in parameters if not parameter.types] == ["final"]


@pytest.mark.parametrize(
    "function",
    [
        *(tiers, loops.example_project),
        *(nb.start, nb.interactive, nb.conclude),
        *(Probe.frame, Probe.claims, Probe.kinds, Probe.refusals, Probe.chart),
    ],
    ids=lambda function: function.__name__,
)
def test_docstring_example_runs(function):
    assert_example_passes(function)
