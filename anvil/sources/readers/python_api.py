"""Extracts the public functions, classes and methods of a Python package without importing it."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import griffe

from anvil.engine.errors import InputError

_KINDS = {
    griffe.ParameterKind.positional_only: "positional",
    griffe.ParameterKind.keyword_only: "keyword",
    griffe.ParameterKind.var_positional: "rest",
    griffe.ParameterKind.var_keyword: "rest-keywords",
}
# Any other decorator may change a function's signature.
_SIGNATURE_PRESERVING_DECORATORS = {
    *("staticmethod", "classmethod", "abstractmethod", "override", "final", "deprecated", "dataclass"),
    *("contextmanager", "asynccontextmanager", "cache", "lru_cache"),
}
_BASES_WITHOUT_INIT = {"object", "Generic", "Protocol", "ABC"}


class _StublessFinder(griffe.ModuleFinder):
    """A finder that ignores stubs, which griffe cannot merge if they refer to another package."""

    def find_package(self, module_name: str) -> griffe.Package | griffe.NamespacePackage:
        package = super().find_package(module_name)
        return replace(package, stubs=None) if isinstance(package, griffe.Package) else package


def read_api(path: Path, notes: list[str]) -> list[dict[str, Any]]:
    """Return an entry for each public callable of a package or module, under its shortest name."""
    path = path.parent if path.name == "__init__.py" else path
    top_package = path
    while (top_package.parent / "__init__.py").is_file():
        top_package = top_package.parent
    module_name = ".".join(path.relative_to(top_package.parent).with_suffix("").parts)
    loader = griffe.GriffeLoader(search_paths=[top_package.parent], allow_inspection=False)
    loader.finder = _StublessFinder([top_package.parent])
    try:
        module = loader.load(module_name, try_relative_path=False)
        loader.resolve_aliases(implicit=True, external=False)
    except (griffe.GriffeError, ImportError, KeyError, RecursionError) as error:
        raise InputError(f"{path}: not a Python package that can be parsed ({error}).") from None
    modules = [module]
    for parent in modules:
        modules += [m for m in parent.members.values() if isinstance(m, griffe.Module)]
    parsed = {m.filepath for m in modules if isinstance(m.filepath, Path)}
    if failed := [f for f in sorted(path.rglob("*.py")) if f not in parsed and _is_module(f, path)]:
        notes.append(
            f"The API lacks {len(failed)} of the modules, which were not parsed, such as {failed[0].name}."
        )
    names: dict[griffe.Function | griffe.Class, list[str]] = {}
    for parent in modules:
        for name, member in _iter_public_callables(parent, top_package):
            if member.parent is parent or parent.is_init_module or name in (parent.exports or ()):
                names.setdefault(member, []).append(f"{parent.path}.{name}")
    for owner, qualified_names in list(names.items()):
        qualified_names.sort(key=lambda name: (name.count("."), name))
        for name, member in _iter_public_callables(owner, top_package) if owner.is_class else ():
            method_names = names.setdefault(member, [])
            method_names.insert(
                0 if member.parent is owner else len(method_names), f"{qualified_names[0]}.{name}"
            )
    return [_build_api_entry(member, *qualified_names) for member, qualified_names in names.items()]


def _is_module(file: Path, package: Path) -> bool:
    return (
        file.stem.isidentifier()
        and (file.parent / "__init__.py").is_file()
        and file.parent.is_relative_to(package)
    )


def _iter_public_callables(
    parent: griffe.Object | griffe.Alias, top_package: Path
) -> Iterator[tuple[str, griffe.Function | griffe.Class]]:
    for name, member in parent.all_members.items():
        with suppress(griffe.AliasResolutionError, griffe.CyclicAliasError):  # Defined in another package.
            target = member.final_target if isinstance(member, griffe.Alias) else member
            if isinstance(target, griffe.Function | griffe.Class) and not name.startswith("_"):
                file = target.filepath
                if isinstance(file, Path) and file.resolve().is_relative_to(top_package):
                    yield name, target


def _has_unknown_decorator(member: griffe.Function | griffe.Class) -> bool:
    return any(
        d.callable_path.rpartition(".")[2] not in _SIGNATURE_PRESERVING_DECORATORS for d in member.decorators
    )


def _find_constructor(class_object: griffe.Class) -> griffe.Function | None:
    """Return the class's `__init__`, or None if `__new__`, a decorator or an external base may replace it."""
    try:
        ancestors = [class_object, *class_object.mro()]
    except ValueError:
        return None
    for ancestor in ancestors:
        if "__new__" in ancestor.members or _has_unknown_decorator(ancestor):
            return None
        if isinstance(init := ancestor.members.get("__init__"), griffe.Function):
            return init
        bases = {str(base).partition("[")[0].rpartition(".")[2] for base in ancestor.bases}
        if len(bases - _BASES_WITHOUT_INIT) > len(ancestor.resolved_bases):
            return None
    return None


def _build_api_entry(member: griffe.Function | griffe.Class, name: str, *aliases: str) -> dict[str, Any]:
    entry: dict[str, Any] = {
        "name": name,
        "aliases": list(aliases),
        "language": "python",
        "signature": f"{name}(...)",
    }
    function = _find_constructor(member) if isinstance(member, griffe.Class) else member
    if function is None or _has_unknown_decorator(function):
        return entry
    parameters = list(function.parameters)
    is_bound = function.parent and function.parent.is_class and "staticmethod" not in function.labels
    if is_bound and parameters and parameters[0].kind is not griffe.ParameterKind.var_positional:
        del parameters[0]
    returns = function.returns if function is member else None
    unbound_function = griffe.Function(name, parameters=griffe.Parameters(*parameters), returns=returns)
    return entry | {
        "signature": unbound_function.signature(),
        "params": list(map(_serialize_parameter, parameters)),
    }


def _serialize_parameter(parameter: griffe.Parameter) -> dict[str, Any]:
    kind = _KINDS.get(parameter.kind, "any") if parameter.kind else "any"
    default = None if parameter.default is None or kind.startswith("rest") else str(parameter.default)
    required = default is None and not kind.startswith("rest")
    return {"name": parameter.name, "kind": kind, "required": required, "default": default}
