"""Generates the command and API reference while the site is built. zensical.toml loads this module."""

import argparse
import re
from collections.abc import Iterable, Iterator
from functools import cache
from pathlib import Path
from typing import Any

import griffe

from anvil.cli.main import build_parser

ROOT = Path(__file__).resolve().parents[2]


class SyncWrapperExtension(griffe.Extension):
    """Documents a public `name = wrapper(async_function)` as a function with that function's signature."""

    def on_package(self, *, pkg: griffe.Module, **kwargs: Any) -> None:
        for name in pkg.exports or ():
            attribute = pkg[str(name)].final_target
            if attribute.is_attribute and isinstance(attribute.value, griffe.ExprCall):
                wrapped = pkg.modules_collection[attribute.value.arguments[0].canonical_path]
                function = griffe.Function(
                    attribute.name,
                    parameters=wrapped.parameters,
                    returns=wrapped.returns,
                    docstring=wrapped.docstring,
                    lineno=attribute.lineno,
                )
                attribute.parent.set_member(attribute.name, function)


class DoctestExtension(griffe.Extension):
    """Renders an `Example:` section as code. griffe parses doctests only under the heading `Examples:`."""

    def on_instance(self, *, obj: griffe.Object, **kwargs: Any) -> None:
        if obj.docstring:
            obj.docstring.value = re.sub(r"(?m)^Example:$", "Examples:", obj.docstring.value)


def escape_cell(text: str) -> str:
    """Escape help text for a Markdown table cell."""
    return "".join(f"\\{character}" if character in "\\|*_[]" else character for character in text).replace(
        "<", "&lt;"
    )


def format_argument_row(action: argparse.Action) -> str:
    """Format one command-line argument as a table row."""
    syntax = ", ".join(action.option_strings)
    if action.nargs != 0:
        syntax = f"{syntax} {action.metavar or action.dest.upper()}".strip()
    description = escape_cell((action.help or "") % vars(action))
    if action.choices:
        choices = ", ".join(f"`{choice}`" for choice in action.choices)
        description = f"One of {choices}; {description}" if description else f"One of {choices}"
    return f"| `{syntax}` | {description} |"


def render_commands() -> str:
    """Render a section for each command, with its usage and arguments."""
    [subparsers] = [a for a in build_parser()._actions if isinstance(a, argparse._SubParsersAction)]
    lines = []
    for name, parser in subparsers.choices.items():
        parser.color = False
        lines += [
            f"## anvil {name}",
            "",
            parser.description,
            "",
            "```text",
            parser.format_usage() + "```",
            "",
        ]
        lines += ["| Argument | Description |", "|---|---|"]
        lines += [
            format_argument_row(action)
            for action in parser._actions
            if action.dest != "help" and action.help != argparse.SUPPRESS
        ]
        lines += ["", parser.epilog or "", ""]
    return "\n".join(lines)


@cache
def load_package() -> griffe.Module:
    """Parse the source of anvil."""
    return griffe.load("anvil", search_paths=[ROOT], extensions=griffe.load_extensions(SyncWrapperExtension))


def iter_public_modules(package: griffe.Module) -> Iterator[griffe.Module]:
    """Yield each module under `package` that defines `__all__`."""
    for _, module in sorted(package.modules.items()):
        if not module.is_alias:
            if module.exports:
                yield module
            yield from iter_public_modules(module)


def iter_types(annotations: Iterable[str | griffe.Expr | None]) -> Iterator[griffe.Object]:
    """Yield each class and type alias of anvil that `annotations` name."""
    for annotation in annotations:
        for part in annotation.iterate(flat=True) if isinstance(annotation, griffe.Expr) else ():
            if isinstance(part, griffe.ExprName) and part.canonical_path.startswith("anvil."):
                try:
                    member = load_package().modules_collection[part.canonical_path]
                except KeyError:  # A type parameter.
                    continue
                if member.is_class or member.is_type_alias:
                    yield member.final_target if member.is_alias else member


def get_public_members(parent: griffe.Object) -> list[griffe.Object]:
    """Return the members of `parent`, including inherited ones, whose names are public."""
    return [member for name, member in parent.all_members.items() if not name.startswith("_")]


def collect_types(annotations: Iterable[str | griffe.Expr | None]) -> set[str]:
    """Return the paths of the types in `annotations`, and of the types of their fields or alias values."""
    types = list(iter_types(annotations))
    nested_annotations = [alias.value for alias in types if alias.is_type_alias]
    nested_annotations += [
        member.annotation for parent in types for member in get_public_members(parent) if member.is_attribute
    ]
    return {member.path for member in (*types, *iter_types(nested_annotations))}


def get_exports(module: griffe.Module) -> list[griffe.Object]:
    """Return the objects in the `__all__` of `module`."""
    return [module[str(name)] for name in module.exports]


def render_types(paths: set[str]) -> str:
    """Render the types at `paths`, except those that a public module exports and therefore documents."""
    modules = (load_package(), *iter_public_modules(load_package()))
    exported_paths = {member.canonical_path for module in modules for member in get_exports(module)}
    return "\n".join(
        f"::: {path}\n    options:\n      show_root_full_path: false\n"
        for path in sorted(paths - exported_paths, key=lambda path: path.split(".")[::-1])
    )


def get_public_functions() -> list[griffe.Function]:
    """Return the functions of `anvil.__all__`, and the methods of its classes and of `Tuning`."""
    members = [*get_exports(load_package()), load_package()["lab.tuning.session.Tuning"]]
    for cls in [member for member in members if member.is_class]:
        members += get_public_members(cls)
        if "__init__" in cls.members:
            members.append(cls["__init__"])
    return [member for member in members if member.is_function]


def collect_result_types() -> set[str]:
    """Return the paths of the types that the public functions return."""
    return collect_types(function.returns for function in get_public_functions())


def render_result_types() -> str:
    """Render the types that the public functions return."""
    return render_types(collect_result_types())


def render_option_types() -> str:
    """Render the types of the public functions' parameters, except those that are also results."""
    parameters = [parameter for function in get_public_functions() for parameter in function.parameters]
    return render_types(
        collect_types(parameter.annotation for parameter in parameters) - collect_result_types()
    )


def render_lab_modules() -> str:
    """Render each public module of `anvil.lab`."""
    return "\n".join(f"::: {module.path}\n" for module in iter_public_modules(load_package()["lab"]))


def define_env(env: Any) -> None:
    """Register the macros that the pages in this directory call."""
    for macro in (render_commands, render_result_types, render_option_types, render_lab_modules):
        env.macro(macro)
