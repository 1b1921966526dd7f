"""Builds the import graph of Python packages from their syntax trees, without running them."""

import ast
import sys
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from importlib.util import decode_source
from pathlib import Path
from typing import Any, NamedTuple

from anvil.filesystem import check_file_size


class _Import(NamedTuple):
    module: str
    name: str | None
    """The imported name, or None for `import module`."""
    line: int
    text: str
    deferred: str | None


@dataclass
class _Module:
    name: str
    file: Path
    summary: str | None = None
    parse_error: str | None = None
    imports: list[_Import] = field(default_factory=list)
    names: dict[str, _Import | None] = field(default_factory=dict)
    """The module's global names, each with the import that binds it, if any."""

    @cached_property
    def star_imports(self) -> list[str]:
        return [imported.module for imported in self.imports if imported.name == "*"]

    @property
    def is_package(self) -> bool:
        return self.file.stem == "__init__"


def is_package(directory: Path) -> bool:
    return (directory / "__init__.py").is_file()


def find_import_root(package: Path) -> Path:
    """Return the directory that must be on `sys.path` to import `package`."""
    return next((parent for parent in package.parents if not is_package(parent)), package.parent)


def read_modules(packages: Sequence[Path]) -> Iterator[tuple[Path, dict[str, Any], str | None]]:
    """Yield `(file, record, parse error)` for each module. Only imports within `packages` are recorded."""
    modules = {
        name: _parse_module(_Module(name, file))
        for package in packages
        for name, file in _iter_module_files(package)
    }
    # A namespace package has no marker file, so any parent directories may prefix a module's name.
    roots = {find_import_root(package).parts for package in packages}
    namespaces = sorted({".".join(parts[n:]) + "." for parts in roots for n in range(1, len(parts))})
    for module in modules.values():
        imports: dict[str, dict[str, Any]] = {}
        for imported in sorted(module.imports, key=lambda imported: (bool(imported.deferred), imported.line)):
            target = _resolve_import_target(imported, modules, namespaces)
            # A module's parent packages are already loading, so importing one adds no dependency.
            if (
                target
                and target != module.name
                and (imported.name or not module.name.startswith(f"{target}."))
            ):
                line = {
                    "target": target,
                    "line": imported.line,
                    "text": imported.text,
                    "deferred": imported.deferred,
                }
                imports.setdefault(target, line)
        record = {
            "id": module.name,
            "description": module.summary,
            "imports": sorted(imports.values(), key=lambda line: line["line"]),
            "binary": bool(module.parse_error),
        }
        yield module.file, record, module.parse_error


def _iter_module_files(package: Path) -> Iterator[tuple[str, Path]]:
    root = find_import_root(package)
    # A package sorts after a module of the same name, and so shadows it as in Python.
    for file in sorted(package.rglob("*.py"), key=str):
        subpackages = file.relative_to(package).parts[:-1]
        if (
            all(map(str.isidentifier, subpackages))
            and "." not in file.stem
            and file.is_file()
            and not file.is_symlink()
        ):
            yield ".".join(file.relative_to(root).with_suffix("").parts).removesuffix(".__init__"), file


def _parse_module(module: _Module) -> _Module:
    check_file_size(module.file)
    try:
        text = decode_source(module.file.read_bytes())
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(text)
    except (OSError, SyntaxError, ValueError, RecursionError, MemoryError) as error:
        module.parse_error = str(error).replace("<unknown>, ", "") or type(error).__name__
        return module
    module.summary = (ast.get_docstring(tree) or "").strip().partition("\n")[0] or None
    lines = text.split("\n")
    for node, deferred in _iter_statements(tree):
        bindings: list[tuple[str, _Import | None]] = []
        location = node.lineno, lines[node.lineno - 1], deferred
        if isinstance(node, ast.Import):
            bindings = [(a.asname or a.name, _Import(a.name, None, *location)) for a in node.names]
        elif isinstance(node, ast.ImportFrom):
            origin = _resolve_from_module(node, module)
            bindings = [(a.asname or a.name, _Import(origin, a.name, *location)) for a in node.names]
        elif isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            bindings = [(node.name, None)]
        elif isinstance(node, ast.Assign | ast.AnnAssign):
            targets = node.targets if isinstance(node, ast.Assign) else [node.target]
            bindings = [
                (n.id, None) for target in targets for n in ast.walk(target) if isinstance(n, ast.Name)
            ]
        module.imports += [imported for _, imported in bindings if imported]
        if deferred != "inside a function":
            for name, imported in bindings:
                module.names.setdefault(name, imported)
    return module


def _iter_statements(tree: ast.Module) -> Iterator[tuple[ast.stmt, str | None]]:
    """Yield every statement in order, with the reason why it does not run at import time, if any."""
    stack: list[tuple[ast.AST, str | None]] = [(tree, None)]
    while stack:
        node, deferred = stack.pop()
        if isinstance(node, ast.stmt):
            yield node, deferred
        deferral_by_block = {}
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            deferred = "inside a function"
        elif isinstance(node, ast.If):
            deferral_by_block = _get_deferred_blocks(node.test)
        for block in ("finalbody", "orelse", "handlers", "cases", "body"):
            stack += [
                (child, deferred or deferral_by_block.get(block))
                for child in reversed(getattr(node, block, ()))
            ]


def _get_deferred_blocks(test: ast.expr) -> dict[str, str]:
    """Map the block of an `if` that does not run at import time to the reason."""
    match test:
        case (
            ast.Name(id="TYPE_CHECKING" | "MYPY")
            | ast.Attribute(attr="TYPE_CHECKING")
            | ast.Constant(value=False)
        ):
            return {"body": "for type checking"}
        case ast.UnaryOp(ast.Not(), ast.Name(id="TYPE_CHECKING") | ast.Attribute(attr="TYPE_CHECKING")):
            return {"orelse": "for type checking"}
        case ast.Compare(ast.Name(id="__name__"), [ast.Eq()], [ast.Constant(value="__main__")]):
            return {"body": "when run as a script"}
    return {}


def _resolve_from_module(node: ast.ImportFrom, module: _Module) -> str:
    """Return the module of a `from` import.

    A relative one keeps a leading dot, so it cannot match the standard library.
    """
    if not node.level:
        return node.module or ""
    parts = module.name.split(".")
    kept_part_count = max(len(parts) + module.is_package - node.level, 0)
    return "." + ".".join([*parts[:kept_part_count], *filter(None, [node.module])])


def _find_module(name: str, modules: dict[str, _Module], namespaces: Sequence[str]) -> _Module | None:
    if name.partition(".")[0] in sys.stdlib_module_names:
        return None
    names = [
        name.lstrip("."),
        *(name.removeprefix(prefix) for prefix in namespaces if name.startswith(prefix)),
    ]
    return next((modules[name] for name in names if name in modules), None)


def _resolve_import_target(
    start: _Import, modules: dict[str, _Module], namespaces: Sequence[str]
) -> str | None:
    """Return the module that an import depends on.

    A re-exported name resolves to the module that defines it.
    """
    source_module = _find_module(start.module, modules, namespaces)
    if start.name is None:
        return source_module.name if source_module else None
    stack, seen = [(start.module, start.name)], set()
    while stack:
        origin, name = step = stack.pop()
        if step in seen:
            continue
        seen.add(step)
        if submodule := _find_module(f"{origin}.{name}", modules, namespaces):
            return submodule.name
        if (module := _find_module(origin, modules, namespaces)) is None:
            continue
        if name not in module.names:
            stack += [
                (star, name)
                for star in module.star_imports
                if module.is_package or module is not source_module
            ]
        elif module.is_package and (imported := module.names[name]) and imported.name and name != "*":
            stack.append((imported.module, imported.name))
        else:
            return module.name
    return source_module.name if source_module else None
