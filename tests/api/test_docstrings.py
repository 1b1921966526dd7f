"""Every public function documents its interface, and every public example runs without an API key."""

import doctest
import inspect
from importlib import import_module

import griffe
import pytest

import anvil

PUBLIC_OBJECTS = {name: getattr(anvil, name) for name in anvil.__all__}
FUNCTION_NAMES = [name for name, value in PUBLIC_OBJECTS.items() if inspect.isfunction(value)]
RESULT_MODULE_NAMES = [
    "anvil.evaluation.calibration",
    "anvil.evaluation.results",
    "anvil.lab.tuning.session",
]


def find_examples(value):
    """Return the doctests of `value`. Those of a public name must do their own imports."""
    namespace = None if inspect.ismodule(value) else {}
    return [test for test in doctest.DocTestFinder().find(value, globs=namespace) if test.examples]


def assert_examples_pass(examples):
    assert examples
    assert [test.name for test in examples if doctest.DocTestRunner().run(test).failed] == []


@pytest.mark.parametrize(
    "name", [name for name, value in PUBLIC_OBJECTS.items() if name in FUNCTION_NAMES or find_examples(value)]
)
def test_public_example_passes(name):
    assert_examples_pass(find_examples(PUBLIC_OBJECTS[name]))


@pytest.mark.parametrize("module_name", RESULT_MODULE_NAMES)
def test_module_examples_pass(module_name):
    assert_examples_pass(find_examples(import_module(module_name)))


@pytest.mark.parametrize("name", FUNCTION_NAMES)
def test_docstring_describes_each_parameter_and_the_result(name):
    function = PUBLIC_OBJECTS[name]
    docstring = griffe.Docstring(function.__doc__)
    sections = {section.kind.value: section.value for section in docstring.parse("google", warnings=False)}
    documented = [parameter.name.lstrip("*") for parameter in sections["parameters"]]
    assert sorted(documented) == sorted(inspect.signature(function).parameters)
    assert "returns" in sections
