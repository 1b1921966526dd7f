"""Collecting the inputs of a probe from the fixtures, a data set or the user's arguments."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from anvil.engine.errors import InputError, suggest_name
from anvil.engine.settings import Settings
from anvil.filesystem import PathLike
from anvil.packs.contract import Pack
from anvil.packs.loader import PackError, find_packs
from anvil.pipeline.planning import Plan, make_plan
from anvil.pipeline.setup import open_settings, read_target_or_input
from anvil.probing.claim_generation import PER_KIND, derive_claims
from anvil.probing.claims import LabelledClaim
from anvil.probing.fixtures import read_fixtures
from anvil.sources.review_input import ReviewInput

_GATE_SETTINGS = ("include", "exclude", "extensions", "max_bytes", "max_candidates")


def select_gate_settings(settings: Mapping[str, Any]) -> Settings:
    """Keep only the gate settings. The others do not affect anchoring, and may name missing files."""
    return Settings(**{name: value for name, value in settings.items() if name in _GATE_SETTINGS})


@dataclass(frozen=True)
class ProbeInput:
    """One input to probe, with its pack and claims."""

    pack: Pack[Any]
    review_input: ReviewInput
    settings: Settings
    fixture_claims: Sequence[LabelledClaim] = ()
    per_kind: int = 0
    """How many claims of each kind to generate, in addition to the fixture's claims."""
    seed: int = 0

    @cached_property
    def plan(self) -> Plan:
        return make_plan(self.pack, self.review_input, self.settings)

    @cached_property
    def claims(self) -> list[LabelledClaim]:
        fixture_ids = {labelled.id for labelled in self.fixture_claims}
        derived = derive_claims(self.plan, self.per_kind, self.seed) if self.per_kind else ()
        return [*self.fixture_claims, *(labelled for labelled in derived if labelled.id not in fixture_ids)]


@dataclass
class InputCollection:
    domains: list[str]
    pack_directories: tuple[Path, ...]
    """The user's pack directories."""
    probe_inputs: list[ProbeInput] = field(default_factory=list)
    errors: dict[str, str] = field(default_factory=dict)
    """The error message for each domain that could not be loaded."""


def collect_inputs(
    target: str | None = None,
    *,
    repo: PathLike | None = None,
    input: Any = None,
    load_cases: Callable[[], Sequence[tuple[str, ReviewInput]]] | None = None,
    domain: str | Iterable[str] | None = None,
    derive: bool = False,
    per_kind: int = PER_KIND,
    seed: int = 0,
    **options: Any,
) -> InputCollection:
    """Collect the user's input, or the inputs that `load_cases` returns, or else the fixtures.

    `load_cases` returns the domain and the input of each case. `anvil.probe` documents the other arguments.
    """
    has_user_input = any(argument is not None for argument in (target, repo, input))
    requested_domains = split_names(domain)
    if not isinstance(per_kind, int) or per_kind < 1:
        raise InputError(f"per_kind: expected an integer of at least 1, got {per_kind!r}.")
    if has_user_input and (load_cases or len(requested_domains) > 1):
        raise InputError("With `target`, `repo` or `input`, give at most one domain and no `dataset`.")
    settings = open_settings(repo, **options)
    loaders = find_packs(settings.packs)
    cases = load_cases() if load_cases else []
    default_domains = (
        [settings.domain] if has_user_input else sorted({case_domain for case_domain, _ in cases} or loaders)
    )
    collection = InputCollection(requested_domains or default_domains, settings.packs)
    for name in collection.domains:
        if name not in loaders:
            raise InputError(f"There is no domain {name!r}. {suggest_name(name, loaders)}")
        try:
            pack = loaders[name]()
        except PackError as error:
            collection.errors[name] = str(error)
            continue
        if not has_user_input and not cases:
            collection.probe_inputs += _iter_fixture_inputs(pack, per_kind * derive, seed)
            continue
        review_inputs = [case_input for case_domain, case_input in cases if case_domain == name]
        review_inputs += [read_target_or_input(pack, target, repo, input, settings)] if has_user_input else []
        collection.probe_inputs += [
            ProbeInput(pack, review_input, settings, (), per_kind, seed) for review_input in review_inputs
        ]
    return collection


def split_names(names: str | Iterable[str] | None) -> list[str]:
    """Return the unique names in a comma-separated string, or in a list of such strings."""
    texts = [names or ""] if isinstance(names, str | None) else names
    parts = (part.strip() for text in texts for part in text.split(","))
    return list(dict.fromkeys(filter(None, parts)))


def _iter_fixture_inputs(pack: Pack[Any], per_kind: int, seed: int) -> Iterator[ProbeInput]:
    """Yield the pack's fixtures with the default settings, under which their claims were labelled."""
    for fixture in read_fixtures(pack):
        if fixture.expect.throws is None:
            review_input = ReviewInput(
                f"{pack.id}/{fixture.name}", fixture.input.get("payload", fixture.input)
            )
            yield ProbeInput(pack, review_input, Settings(), fixture.claims, per_kind, seed)
