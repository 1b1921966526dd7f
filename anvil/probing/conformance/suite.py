"""The conformance suite, which runs a pack's fixtures through stages P0 to P7 with the public API."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import starmap
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from anvil.engine.errors import InputError
from anvil.engine.records import Record
from anvil.engine.text import escape_control_characters, format_count
from anvil.filesystem import PathLike
from anvil.packs.contract import Pack
from anvil.packs.evidence import MAX_BYTES, MAX_CALLS, MAX_ITEMS
from anvil.packs.loader import MIN_RULES, format_pack_exception, load_pack_directory
from anvil.probing.conformance.stages import FixtureRunner
from anvil.probing.fixtures import Fixture, get_fixture_directory, read_fixtures

REQUIRED_FIXTURES = ("empty", "all-gated-out", "happy-path")
MIN_CLAIMS = {"true": 5, "false": 5, "ambiguous": 1}
_MAX_DISPLAYED_VIOLATIONS = 8


class Check(Record):
    """One requirement, with a message in `faults` for each violation."""

    name: str
    fixture: str | None = None
    faults: tuple[str, ...] = ()


class Conformance(Record):
    """The result of `check_pack`. It is true if every check passed."""

    domain: str
    checks: tuple[Check, ...]

    @property
    def failures(self) -> list[Check]:
        return [check for check in self.checks if check.faults]

    @property
    def passed(self) -> bool:
        return not self.failures

    def __bool__(self) -> bool:
        return self.passed

    def __repr__(self) -> str:
        lines = []
        for check in self.failures:
            lines.append(f"FAIL {check.name}" + (f" ({check.fixture})" if check.fixture else ""))
            lines += [f"  {violation}" for violation in check.faults[:_MAX_DISPLAYED_VIOLATIONS]]
            if len(check.faults) > _MAX_DISPLAYED_VIOLATIONS:
                lines.append(f"  and {len(check.faults) - _MAX_DISPLAYED_VIOLATIONS} more")
        passed = len(self.checks) - len(self.failures)
        lines.append(f"{self.domain}: {passed} of {format_count(len(self.checks), 'check')} passed.")
        return escape_control_characters("\n".join(lines))

    __str__ = __repr__


def check_pack(directory: PathLike) -> Conformance:
    """Run the conformance suite on a pack. No model is called, and the user's store is not modified.

    Args:
        directory: The pack's directory.

    Returns:
        Every check with its violations. The result is true if all checks passed. A pack that fails to
        load is reported as a failed check.

    Raises:
        InputError: `directory` is not a directory.

    Example:
        >>> import anvil
        >>> result = anvil.check_pack(anvil.new_pack("checklist"))
        >>> [check.name for check in result.failures]
        ['rules']
    """
    root = Path(directory).resolve()
    if not root.is_dir():
        raise InputError(
            f"{directory}: no such directory. Give a pack's directory; `anvil new-pack` writes one."
        )
    try:
        pack = load_pack_directory(root)
        fixtures = read_fixtures(pack)
    except InputError as error:
        return Conformance(domain=root.name, checks=(Check(name="loads", faults=(str(error),)),))
    checks = [
        Check(name="loads"),
        Check(name="rules", faults=tuple(_check_rules(pack))),
        Check(name="tool limits", faults=tuple(_check_tool_limits(pack))),
        Check(name="fixtures", faults=tuple(_check_fixtures(pack, fixtures))),
    ]
    for fixture in fixtures:
        with TemporaryDirectory() as temp_directory:
            checks += _run_fixture_checks(FixtureRunner(root, fixture, Path(temp_directory)))
    return Conformance(domain=pack.id, checks=tuple(checks))


def _run_fixture_checks(runner: FixtureRunner) -> list[Check]:
    def run_check(name: str, iter_violations: Callable[[], Iterable[str]]) -> Check:
        try:
            violations = tuple(dict.fromkeys(iter_violations()))
        except Exception as error:  # A pack is third-party code, and can raise any exception.
            violations = (f"it raised {format_pack_exception(error, runner.pack_directory)}",)
        return Check(name=name, fixture=runner.fixture.name, faults=violations)

    planning = run_check("P0 input", runner.check_input)
    if planning.faults or runner.fixture.expect.throws is not None:
        return [planning]
    return [planning, *starmap(run_check, runner.stages.items())]


def _check_rules(pack: Pack[Any]) -> Iterator[str]:
    if len(pack.rules) < MIN_RULES:
        yield f"it has {format_count(len(pack.rules), 'rule')}; a finished pack has at least {MIN_RULES}"
    rule_by_text: dict[str, str] = {}
    for rule in pack.rules:
        if not (rule.needs_expert_review and "needs_expert_review" in rule.model_fields_set):
            yield f"{rule.name}: add `needs-expert-review: true`"
        if (other := rule_by_text.setdefault(" ".join(rule.text.lower().split()), rule.name)) != rule.name:
            yield f"{rule.name}: its text duplicates {other}"


def _check_tool_limits(pack: Pack[Any]) -> Iterator[str]:
    for tool in pack.tools:
        for limit, maximum in {
            "max_items": MAX_ITEMS,
            "max_bytes": MAX_BYTES,
            "max_calls": MAX_CALLS,
        }.items():
            if getattr(tool, limit) > maximum:
                yield f"{tool.name}: {limit} is above the engine's limit of {maximum:,}"


def _check_fixtures(pack: Pack[Any], fixtures: Sequence[Fixture]) -> Iterator[str]:
    fixtures_by_name = {fixture.name: fixture for fixture in fixtures}
    for name in REQUIRED_FIXTURES:
        if name not in fixtures_by_name:
            yield f"add {get_fixture_directory(pack) / name}.json"
    for fixture in fixtures:
        if (fixture.domain, fixture.format) != (pack.id, pack.format):
            yield f"{fixture.name}: domain and format must be {pack.id} and {pack.format}"
    if "empty" in fixtures_by_name and fixtures_by_name["empty"].expect.candidates != 0:
        yield "empty: it must expect 0 candidates"
    if (gated := fixtures_by_name.get("all-gated-out")) and (
        gated.expect.admitted != 0 or not gated.expect.candidates
    ):
        yield "all-gated-out: it must expect some candidates, and 0 admitted"
    if "happy-path" in fixtures_by_name:
        counts = Counter[str](labelled.truth for labelled in fixtures_by_name["happy-path"].claims)
        for truth, minimum in MIN_CLAIMS.items():
            if counts[truth] < minimum:
                actual = format_count(counts[truth], f"{truth} claim")
                yield f"happy-path: it has {actual}; give at least {minimum}"
