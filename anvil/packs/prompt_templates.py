"""Renders a pack's system prompts from Markdown templates."""

from collections.abc import Mapping, Sequence
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

from jinja2 import StrictUndefined, Template, TemplateError
from jinja2.sandbox import SandboxedEnvironment

from anvil.engine.errors import InputError
from anvil.engine.records import hash_json
from anvil.engine.rules import Rule
from anvil.packs.contract import Pack
from anvil.packs.rule_loader import read_prompts

_ENVIRONMENT = SandboxedEnvironment(undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True)


@lru_cache(maxsize=256)
def _compile_template(text: str) -> Template:
    return _ENVIRONMENT.from_string(text)


@lru_cache(maxsize=1)
def _load_contract_templates() -> dict[str, str]:
    return read_prompts(Path(__file__).with_name("prompts"))


def render_template(name: str, template: str, context: Mapping[str, Any]) -> str:
    try:
        text = _compile_template(template).render(context).strip()
    except TemplateError as error:
        raise InputError(f"The prompt {name}.md: {error}. It may use: {', '.join(context)}.") from None
    if not text:
        raise InputError(f"The prompt {name}.md renders as nothing. Write the instructions in it.")
    return text


class Prompts:
    """The system prompts of one pack, in which `overrides` replace templates by name.

    Each prompt is the pack's instructions followed by the reply contract. The verifier has a separate
    template context, so that it cannot see the rules or the reviewer's context.
    """

    def __init__(self, pack: Pack[Any], overrides: Mapping[str, str], *, numbered: bool) -> None:
        self.templates = {**_load_contract_templates(), **pack.prompts, **overrides}
        self._verify_context = {"domain": pack.id, "title": pack.title, "orientation": pack.orientation}
        facts = [locator_type.describe() for locator_type in pack.locators]
        self._review_context = {**self._verify_context, "facts": facts, "numbered": numbered}
        self._check_independence()

    @cached_property
    def hash(self) -> str:
        return hash_json(self.templates)

    @cached_property
    def verifier_prompt(self) -> str:
        return "\n\n".join(
            self._render_template(name, self._verify_context) for name in ("verify", "verify-contract")
        )

    @cached_property
    def _review_prefix(self) -> str:
        return "\n\n".join(
            self._render_template(name, self._review_context) for name in ("review", "review-contract")
        )

    def render_reviewer_prompt(self, rules: Sequence[Rule]) -> str:
        """Return the reviewer's system prompt.

        The rules come last, so that a provider can cache the prefix.
        """
        rule_list = "".join(f"\n- {rule.name}: {' '.join(rule.text.split())}" for rule in rules)
        return self._review_prefix + (f"\n\nRules:{rule_list}" if rules else "")

    def _render_template(self, name: str, context: Mapping[str, Any]) -> str:
        return render_template(name, self.templates[name], context)

    def _check_independence(self) -> None:
        """Raise `InputError` if the reviewer and verifier share a template or rendered instructions."""
        if self.templates["review"].strip() == self.templates["verify"].strip():
            problem = "are the same template"
        elif self._render_template("review", self._review_context) in self._render_template(
            "verify", self._verify_context
        ):
            problem = "render the same instructions"
        else:
            return
        raise InputError(
            f"review.md and verify.md {problem}, so the verifier is not independent. Rewrite one."
        )
