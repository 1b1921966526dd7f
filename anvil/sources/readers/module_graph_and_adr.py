"""Reads modules from Python packages, and decision records from Markdown, for the architecture pack."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from anvil.sources import files
from anvil.sources.input_source import InputSource
from anvil.sources.readers.adrs import read_adrs
from anvil.sources.readers.python_imports import find_import_root, is_package, read_modules

ACCEPTED_INPUTS = "a Python package's directory, or a directory of ADRs in Markdown"

_MODULE_REFERENCE = re.compile(r"\w+(?:[./]\w+)+|(?<=`)\w+(?=`)")


class _PackagesPayload(dict[str, Any]):
    """A payload that retains its package paths, so that imports between several inputs can be resolved."""

    def __init__(self, packages: Sequence[Path], source: InputSource) -> None:
        self.packages, self.source = packages, source
        roots, modules = {find_import_root(package) for package in packages}, []
        for file, module, parse_error in read_modules(packages):
            path = _get_relative_path(file, source, next(root for root in roots if file.is_relative_to(root)))
            modules.append({**module, "path": path})
            if parse_error:
                source.notes.append(f"{path} is not reviewed, as this Python cannot parse it: {parse_error}.")
        super().__init__(modules=modules)


def read_payload(source: InputSource) -> dict[str, Any] | None:
    if source.path is None or not source.path.is_dir():
        return None
    directory = source.path.resolve()
    if is_package(directory):
        return _PackagesPayload([directory], source)
    root = directory / "src" if (directory / "src").is_dir() else directory
    if packages := sorted(file.parent for file in root.glob("*/__init__.py")):
        source.notes.append(f"Packages read in {source.name}: {', '.join(p.name for p in packages)}.")
        return _PackagesPayload(packages, source)
    if adrs := [
        {**adr, "path": _get_relative_path(file, source, directory.parent)}
        for file, adr in read_adrs(directory)
    ]:
        return {"adrs": adrs}
    return _PackagesPayload([directory], source) if any(directory.rglob("*.py")) else None


def combine_payloads(payloads: Sequence[Any], source: InputSource) -> Any:
    """Read all packages together, and link each Markdown ADR to the modules that it mentions."""
    package_payloads = [payload for payload in payloads if isinstance(payload, _PackagesPayload)]
    if len(package_payloads) > 1:
        merged = _PackagesPayload(
            [package for package_payload in package_payloads for package in package_payload.packages],
            package_payloads[0].source,
        )
        payloads = [merged, *(payload for payload in payloads if not isinstance(payload, _PackagesPayload))]
    combined = files.merge_payloads(payloads, source.name)
    match combined:
        case {"modules": list(modules), "adrs": list(adrs)}:
            ids = {str(module.get("id")) for module in modules if isinstance(module, dict)}
            return {**combined, "adrs": [_add_affected_modules(adr, ids) for adr in adrs]}
    return combined


def _add_affected_modules(adr: Any, modules: set[str]) -> Any:
    match adr:
        case {"text": str(text)} if "affects" not in adr:
            mentioned = (
                name.removesuffix(".py").replace("/", ".") for name in _MODULE_REFERENCE.findall(text)
            )
            return {**adr, "affects": [name for name in dict.fromkeys(mentioned) if name in modules]}
    return adr


def _get_relative_path(file: Path, source: InputSource, fallback_root: Path) -> str:
    """Return the path relative to the repository root, or to `fallback_root` if it is outside."""
    root = source.root.resolve()
    return file.relative_to(root if file.is_relative_to(root) else fallback_root).as_posix()
