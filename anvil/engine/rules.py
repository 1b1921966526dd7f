"""P3: rules, and the selection of the rules that apply to a bundle."""

from collections.abc import Iterable, Sequence
from functools import cached_property, lru_cache
from typing import Annotated, Any

import re2
from pydantic import ConfigDict, Field, field_validator

from anvil.engine.gate import Globs
from anvil.engine.records import CaseInsensitive, Protected, Record, Severity, hash_json


@lru_cache(maxsize=1024)
def compile_linear_regex(pattern: str) -> Any:
    """Compile `pattern` with RE2. It matches in linear time, so a user's pattern cannot hang a run."""
    options = re2.Options()
    options.log_errors = False
    try:
        return re2.compile(pattern, options)
    except re2.error as error:
        cause = error.args[0].decode(errors="replace")
        raise ValueError(
            f"not an RE2 pattern, which has no look-around or back-references ({cause})"
        ) from None


class Rule(Record):
    """An instruction to the reviewer, for the paths that its globs match.

    Attributes:
        name: The name that findings cite: lower-case letters and digits, separated by hyphens. A user's rule
            replaces the pack's rule of the same name.
        match: One or more globs, with .gitignore semantics.
        text: The instruction, of at least 10 characters.
        needs_expert_review: Whether a domain expert has yet to approve the rule.
        subject: A protected subject, such as `security`. Every anchored finding that cites the rule is kept.
        severity: The severity of the findings that the `checks` reviewer reports for the rule.
        pattern: An RE2 pattern. With `checks`, each added line that matches is a confirmed finding.
        message: The message of a finding from `pattern`. The default is `text`.
    """

    model_config = ConfigDict(populate_by_name=True)

    name: str = Field(pattern=r"^[a-z0-9]+(-[a-z0-9]+)*$")
    match: tuple[str, ...] = Field(min_length=1)
    text: str = Field(min_length=10)
    needs_expert_review: bool = Field(default=True, alias="needs-expert-review")
    subject: Annotated[Protected | None, CaseInsensitive] = None
    severity: Annotated[Severity, CaseInsensitive] = "medium"
    pattern: str | None = None
    message: str | None = None

    @field_validator("match", mode="before")
    @classmethod
    def _wrap_single_glob(cls, value: Any) -> Any:
        return [value] if isinstance(value, str) else value

    @field_validator("pattern")
    @classmethod
    def _validate_pattern(cls, pattern: str | None) -> str | None:
        if pattern is not None:
            compile_linear_regex(pattern)
        return pattern

    @cached_property
    def hash(self) -> str:
        """A stable hash of all fields, which a run's provenance records."""
        return hash_json(self.model_dump())

    def applies_to(self, path: str) -> bool:
        """Match a path against the rule's globs.

        Args:
            path: A path relative to the root of the input.

        Returns:
            Whether the rule applies to `path`.
        """
        return Globs.compile_cached(self.match).matches_path(path)


def select_rules(rules: Sequence[Rule], paths: Iterable[str]) -> tuple[list[Rule], list[str]]:
    """Return the rules that match any of `paths`, in declared order, and the paths that no rule matches."""
    distinct = list(dict.fromkeys(paths))
    selected = [rule for rule in rules if any(map(rule.applies_to, distinct))]
    return selected, [path for path in distinct if not any(rule.applies_to(path) for rule in selected)]


def override_rules(
    rules: Iterable[Rule], overrides: Iterable[Rule], without: Iterable[str] = ()
) -> list[Rule]:
    """Replace `rules` by name with `overrides`, append new ones, and remove those named in `without`."""
    removed = set(without)
    return [rule for name, rule in {r.name: r for r in (*rules, *overrides)}.items() if name not in removed]
