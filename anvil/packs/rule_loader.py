"""Loads rules and prompt templates from a pack's or a user's directory."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import yaml

from anvil.engine.errors import InputError, suggest_name, validate_input
from anvil.engine.rules import Rule
from anvil.filesystem import get_bundled_directory, read_text
from anvil.packs.notations.markdown import FRONT_MATTER

PROMPT_NAMES = ("review", "verify", "review-contract", "verify-contract")

_YAML_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_BUNDLED_DIRECTORIES = (Path(__file__).parents[1], get_bundled_directory("domains"))


def parse_rule(text: str, source: str, name: str | None = None) -> Rule:
    """Parse a rule from Markdown with YAML front matter. `name` is the default for the rule's name."""
    parts = FRONT_MATTER.match(text)
    if not parts:
        raise InputError(
            f"{source}: a rule begins with `name` and `match` between two `---` lines. Add them."
        )
    try:
        front_matter = yaml.load(parts[1], _YAML_LOADER)
    except yaml.YAMLError as error:
        cause = " ".join(str(error).split())
        raise InputError(f"{source}: the front matter is not YAML ({cause}). Put globs in quotes.") from None
    if not isinstance(front_matter, dict):
        raise InputError(f"{source}: the front matter must be `key: value` lines.")
    fields = {str(key).lower(): value for key, value in front_matter.items()}
    return validate_input(Rule, {"name": name, **fields, "text": text[parts.end() :].strip()}, source)


def read_rules(path: Path) -> list[Rule]:
    """Read the rule file at `path`, or every rule in that directory, ordered by file name."""
    files = _list_markdown_files(path) if path.is_dir() else [path]
    rules: dict[str, Rule] = {}
    for file in files:
        rule = parse_rule(_read_markdown(file), str(file), file.stem)
        if rules.setdefault(rule.name, rule) is not rule:
            raise InputError(f"{file}: name: another rule in the directory is named {rule.name}. Rename one.")
    return list(rules.values())


def read_prompts(directory: Path, names: Sequence[str] = PROMPT_NAMES) -> dict[str, str]:
    """Read the templates in `directory`, by name."""
    if not directory.is_dir():
        raise InputError(f"{directory}: no such directory. Pass one that contains review.md or verify.md.")
    return index_prompts_by_name(
        {file: _read_markdown(file) for file in _list_markdown_files(directory)}, names
    )


def index_prompts_by_name(texts: Mapping[Path, str], names: Sequence[str]) -> dict[str, str]:
    """Key the templates in `texts` by file stem. Raise `InputError` for a stem that is not in `names`."""
    prompts = {}
    for file, text in texts.items():
        if (name := file.stem.lower()) not in names:
            raise InputError(f"{file}: no prompt has this name. {suggest_name(name, names)}")
        prompts[name] = text
    return prompts


def is_rule_or_prompt(file: Path) -> bool:
    return file.suffix.lower() == ".md" and file.stem.lower() != "readme" and not file.name.startswith(".")


def _list_markdown_files(directory: Path) -> list[Path]:
    files = list(filter(is_rule_or_prompt, sorted(directory.iterdir())))
    if not files and not (directory / "loop").is_dir():
        raise InputError(f"{directory}: the directory contains no .md file. Check the path.")
    return files


def _read_markdown(file: Path) -> str:
    """Read `file`. The bundled files are UTF-8, so loading them does not import the encoding detector."""
    return file.read_text("utf-8") if any(map(file.is_relative_to, _BUNDLED_DIRECTORIES)) else read_text(file)
