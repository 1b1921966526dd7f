"""Reads W3C Design Tokens files for the ui-visual pack, which resolves their aliases."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any
from urllib.parse import unquote

from anvil.engine.errors import InputError
from anvil.engine.limits import MAX_NESTING
from anvil.engine.text import join_eliding_middle
from anvil.packs.notations.colours import format_css_colour
from anvil.sources import files
from anvil.sources.input_source import InputSource

ACCEPTED_INPUTS = "W3C design tokens, each with a $value, or a directory of such files"

MAX_PARTS = 2_000_000
"""The limit on groups, tokens and value parts. `$extends` and `$ref` can expand exponentially."""

type KeyPath = tuple[str, ...]


def read_payload(source: InputSource) -> dict[str, Any] | None:
    if source.path and source.path.is_dir():
        paths = [path for path in sorted(source.path.rglob("[!.$]*")) if path.suffix in (".json", ".tokens")]
        payloads = [
            _parse_token_file(files.read_json(path), str(path)) for path in paths if not path.is_symlink()
        ]
        return (
            combine_payloads([payload for payload in payloads if payload], source) if any(payloads) else None
        )
    data = files.read_json(source.path) if source.path and source.suffix == ".tokens" else source.json
    return _parse_token_file(data, source.name)


def combine_payloads(payloads: Sequence[Any], source: InputSource) -> Any:
    """Merge token files. A redefined token takes its last value, as when a theme overrides its base."""
    groups: dict[str, dict[str, Any]] = {}
    redefined = []
    try:
        for group, members in (item for payload in payloads for item in payload.get("tokens", {}).items()):
            group_tokens = groups.setdefault(group, {})
            redefined += [
                f"{group}/{name}" for name, token in members.items() if group_tokens.get(name, token) != token
            ]
            group_tokens.update(members)
    except AttributeError:
        raise InputError(f"{source.name}: tokens: give an object of groups, each an object.") from None
    if redefined:
        source.notes.append(
            f"The last file's value is used for {join_eliding_middle(list(dict.fromkeys(redefined)))}."
        )
    rest = files.merge_payloads([{**payload, "tokens": {}} for payload in payloads], source.name)
    return {**rest, "tokens": groups}


def _parse_token_file(data: Any, source: str) -> dict[str, Any] | None:
    if not isinstance(data, Mapping) or ("layers" in data and isinstance(data["layers"], list)):
        return None
    groups: dict[str, dict[str, Any]] = {}
    for (*group, name), token in _TokenFile(data, source).iter_tokens():
        groups.setdefault("".join(group[:1]), {})["/".join([*group[1:], name])] = token
    return {"tokens": groups} if groups else None


class _TokenFile:
    def __init__(self, data: Mapping[str, Any], name: str) -> None:
        self.data, self.name, self.part_count = data, name, 0

    def make_error(self, key_path: KeyPath, hint: str) -> InputError:
        return InputError(f"{self.name}: {'.'.join(key_path[:8]) or 'the top level'}: {hint}")

    def check_expansion_limits(self, key_path: KeyPath, depth: int) -> None:
        self.part_count += 1
        if depth > MAX_NESTING or self.part_count > MAX_PARTS:
            raise self.make_error(
                key_path, "its $extends or $ref forms a loop or exceeds the expansion limit. Remove it."
            )

    def iter_tokens(self) -> Iterator[tuple[KeyPath, dict[str, Any]]]:
        """Yield each token in file order, with its inherited type and deprecation."""
        pending: list[tuple[KeyPath, list[Mapping[str, Any]], dict[str, Any]]] = [((), [self.data], {})]
        while pending:
            key_path, versions, inherited = pending.pop()
            versions = self.expand_extends(key_path, versions)
            node = {key: value for version in versions for key, value in version.items()}
            definition = versions[-1] if "$value" in versions[-1] else node
            inherited = inherited | {
                key: definition[key] for key in ("$type", "$deprecated") if key in definition
            }
            if key_path and ("$value" in definition or "$ref" in definition):
                metadata = {
                    "type": inherited.get("$type"),
                    "description": definition.get("$description"),
                    "deprecated": bool(inherited.get("$deprecated")),
                }
                value = self.format_css_value(
                    key_path, definition.get("$value", {"$ref": definition.get("$ref")})
                )
                yield (
                    key_path,
                    {
                        "value": value,
                        **{name: field_value for name, field_value in metadata.items() if field_value},
                    },
                )
            if isinstance(node.get("path"), list):  # Build metadata that Style Dictionary adds to a token.
                continue
            for key in reversed(node):
                if isinstance(node[key], Mapping) and (key == "$root" or not key.startswith("$")):
                    members = [version[key] for version in versions if isinstance(version.get(key), Mapping)]
                    pending.append(((*key_path, key), members, inherited))

    def expand_extends(self, key_path: KeyPath, versions: list[Mapping[str, Any]]) -> list[Mapping[str, Any]]:
        """Return a group's definitions, each preceded by those that it extends."""
        definitions: list[Mapping[str, Any]] = []
        for version in reversed(versions):
            while True:
                self.check_expansion_limits(key_path, len(key_path) + len(definitions))
                definitions.append(version)
                if "$extends" not in version:
                    break
                version = self.resolve_reference(key_path, version["$extends"])[1]
                if not isinstance(version, Mapping) or "$value" in version:
                    raise self.make_error(key_path, "$extends must refer to a group.")
        return definitions[::-1]

    def resolve_reference(self, key_path: KeyPath, reference: Any) -> tuple[KeyPath, Any]:
        """Return the keys and value that `{group.name}` or the JSON pointer `#/group/name` refers to."""
        text = str(reference.get("$ref") if isinstance(reference, Mapping) else reference)
        keys = text.strip("{}").split(".")
        if text.startswith("#/"):
            keys = [key.replace("~1", "/").replace("~0", "~") for key in unquote(text[2:]).split("/")]
        target: Any = self.data
        try:
            for key in keys:
                target = target[int(key) if isinstance(target, list) else key]
        except LookupError, TypeError, ValueError:
            raise self.make_error(
                key_path, f"{text} does not exist in this file. Fix the reference."
            ) from None
        return tuple(keys), target

    def format_css_value(self, key_path: KeyPath, value: Any, depth: int = 0) -> str:
        """Format `value` as CSS text. `check_expansion_limits` bounds the recursion."""
        self.check_expansion_limits(key_path, depth)
        if isinstance(value, list):
            return ", ".join([self.format_css_value(key_path, item, depth + 1) for item in value])
        if not isinstance(value, Mapping):
            return str(value)
        if "$ref" in value:
            keys, target = self.resolve_reference(key_path, value)
            if keys[-1] == "$value" or (isinstance(target, Mapping) and "$value" in target):
                return "{" + ".".join(key for key in keys if key != "$value") + "}"
            return self.format_css_value(key_path, target, depth + 1)
        parts = {key: self.format_css_value(key_path, item, depth + 1) for key, item in value.items()}
        if "colorSpace" in parts:
            return format_css_colour(
                parts["colorSpace"], parts.get("components", "").split(", "), parts.get("alpha", "1")
            )
        if parts.keys() == {"value", "unit"}:
            return parts["value"] + parts["unit"]
        return "; ".join(f"{key}: {part}" for key, part in parts.items())
