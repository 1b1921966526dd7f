"""Parsing of presets and of ARGS, such as `5 rounds, 2 codex + 1 claude, focus: async correctness`."""

import os
import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from anvil.engine.errors import InputError, suggest_name, validate_input
from anvil.fix_loop.focus_text import is_noun_phrase_list, prohibits_writes
from anvil.fix_loop.parameters import MAX_AGENTS, Parameters
from anvil.sources.github import is_pull_request


class Preset(NamedTuple):
    pins: dict[str, str | None]
    """The parameters that ARGS may not set. The caller supplies those whose value is None."""
    defaults: dict[str, str]


PRESETS = frozendict(
    {
        "engine": Preset({}, {}),
        "readonly": Preset({"commit_mode": "none"}, {}),
        "pr": Preset({"commit_mode": "none", "target": None, "report_path": None}, {"adversarial": "auto"}),
        "improve-pr": Preset(
            {"commit_mode": "per_fix", "target": None, "report_path": None}, {"target": "branch"}
        ),
    }
)

_NUMBER_WORDS = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten")
_COUNT = rf"(\d{{1,9}}|an?|{'|'.join(_NUMBER_WORDS)})"
_ROUNDS = rf"{_COUNT} (?:rounds?|pass(?:es)?|times|iterations?|loops?)"
_AGENT = r"(?:(\d{1,9}) ?x? ?)?(codex|claude)(?:-exec)?"
_SEVERITY = "(critical|high|medium|low|nit)s?"
_AS_NEEDED = r"(?:and )?(?:continue|keep going) (?:if|as|when) (?:needed|necessary)"
_LAST_COMMITS = rf"(?:the )?last (?:{_COUNT} )?commits?"
_AGENT_MIX = rf"{_AGENT}(?: ?(?:\+|and) ?{_AGENT})*"
_CONFIG_MIX_TERM = r"(?:(\d{1,9})(?: ?x)? +)?([^\W\d][\w. -]*?)"
_READ_ONLY = (
    r"(?:review|read)[- ]?only|(?:only|just) review|dry[- ]?run"
    r"|(?:don['’]?t|do not|no|never|without) (?:commit|fix|edit)(?:e?s|t?ing)?"
)
# A second clause in a free-text value, such as `focus on races; report only`.
_READ_ONLY_CLAUSE = re.compile(
    r"(?i)(?:[;.(\n—–]|\s-|\b(?:and|but|then))\s*(?:please |just )?"
    rf"(?:{_READ_ONLY}|\w+[- ]only|(?:make )?no changes|(?:don['’]?t|do not|never) (?:change|modify|write))\b"
)
_DURATION = r"(\d+(?:\.\d+)?) ?(s|secs?|seconds?|m|mins?|minutes?|h|hours?)?"

# Each natural-language pattern and the parameters that it sets. `+N` means `rounds` plus N.
_PHRASE_PARAMETERS: frozendict[str, dict[str, str]] = frozendict(
    {
        rf"(?:do |run )?(?:exactly|only|just) {_ROUNDS}": {"rounds": r"\1", "max_rounds": "+0"},
        rf"{_ROUNDS} (?:only|exactly)": {"rounds": r"\1", "max_rounds": "+0"},
        rf"{_ROUNDS} {_AS_NEEDED}": {"rounds": r"\1", "as_needed": "yes"},
        rf"(?:do |run )?{_ROUNDS}": {"rounds": r"\1"},
        rf"(?:max(?:imum)?(?: of)?|at most|up to|no more than) {_ROUNDS}": {"max_rounds": r"\1"},
        rf"(?:allow )?{_COUNT} (?:extra|more|additional) rounds?": {"max_rounds": r"+\1"},
        r"(?:no|don['’]?t add|do not add) (?:extra |more |additional )?rounds": {"max_rounds": "+0"},
        _AS_NEEDED: {"as_needed": "yes"},
        rf"(?:use |with )?{_COUNT} (?:agents?|reviewers?)": {"agents": r"\1"},
        rf"(?:use |with )?({_AGENT_MIX})(?: agents?| reviewers?)?": {"agents": r"\1"},
        r"focus(?:ing)? on (.+)": {"focus": r"\1"},
        r"only ?: ?(.+)": {"focus": r"only: \1"},
        r"allow new (?:deps|dependencies)": {"allow_new_deps": "true"},
        rf"(?:only )?(?:auto-?)?fix (?:only )?{_SEVERITY}(?:\+| and (?:above|up|higher))?"
        r"(?: issues| findings)?(?: only)?": {"min_fix_severity": r"\1"},
        _READ_ONLY: {"commit_mode": "none"},
        r"(?:never|don['’]?t|do not) approve": {"approve": "never"},
        r"comments?[- ]only": {"approve": "never", "commit_mode": "none"},
        r"(?:skip|no) (?:the )?reproduction": {"reproduction": "off"},
        r"verify (?:with|using) (.+)": {"verify_cmd": r"\1"},
        rf"time ?out(?: of| after|:)? ({_DURATION})": {"reviewer_timeout": r"\1"},
        rf"({_DURATION}) time ?out": {"reviewer_timeout": r"\1"},
        r"(?:an? |be )?(careful|skeptical|high[- ]confidence|low[- ]noise|thorough|quick|rough|fast)"
        r"(?: review| pass| check)?": {"care": r"\1"},
        rf"(?:this |the )?branch|(?:uncommitted|staged)(?: changes)?|{_LAST_COMMITS}"
        r"|HEAD\S*|[0-9a-f]{7,40}|[^\s:]*[./][^\s:]*": {"target": r"\g<0>"},
    }
)
_QUOTED = r"""(?<![^\s:=,(])(?:"[^"]*"|'[^']*'|`[^`]*`)"""
_SEGMENT = re.compile(rf"(?:{_QUOTED}|\([^()]*\)|\[[^\[\]]*\]|\{{[^{{}}]*\}}|[^,])+")


class ParsedArguments(NamedTuple):
    """The result of parsing a preset, keywords and ARGS."""

    preset: str
    parameters: Parameters
    agent_mix: tuple[str, ...]
    """The agent or config names that were specified, one for each reviewer."""
    explicit_names: frozenset[str]
    """The names of the parameters that were set explicitly."""
    pinned: tuple[str, ...]
    warnings: tuple[str, ...]


def split_segments(args: str) -> list[str]:
    """Split `args` at the commas that are outside quotes and brackets."""
    return [part for match in _SEGMENT.finditer(args) if (part := match[0].strip())]


def split_locator(args: str) -> tuple[str | None, str]:
    """Return the pull request locator that is a segment of `args`, if any, and the other segments."""
    parts = split_segments(args)
    locator = next(filter(is_pull_request, parts), None)
    return locator, ", ".join(part for part in parts if part != locator)


def get_report_path(args: str, keywords: Mapping[str, Any]) -> str | None:
    """Return the requested report path, even if the other arguments are invalid."""
    paths = (
        value
        for part in split_segments(args)
        for name, value in _parse_segment(part)
        if name == "report_path"
    )
    path = keywords.get("report_path") or next(paths, None)
    return os.path.expanduser(path) if path else None


def resolve_preset_name(preset: str | None) -> str:
    """Return the key of `preset` in `PRESETS`. The long form, such as `review-anvil-pr`, is accepted."""
    name = (preset or "engine").removeprefix("review-anvil").strip("-") or "engine"
    if name not in PRESETS:
        raise InputError(f"preset: there is none called {preset!r}. {suggest_name(name, PRESETS)}")
    return name


def parse_arguments(
    args: str, preset: str | None = None, keywords: Mapping[str, Any] | None = None
) -> ParsedArguments:
    """Parse the arguments. The order of precedence is pins, `keywords`, `args`, then defaults.

    If `preset` is None, the loop is read-only by default.
    """
    name = resolve_preset_name(preset)
    pins, defaults = PRESETS[name]
    pairs = [(key, value) for key, value in (keywords or {}).items() if value is not None]
    overridden = [key for key, value in pairs if pins.get(key) not in (None, value)]
    for key in (
        *overridden,
        *(
            _parse_parameter_name(part)
            for part in split_segments(args)
            if _parse_parameter_name(part) in pins
        ),
    ):
        raise InputError(f"{key} is pinned by review-anvil-{name} and cannot be overridden in args")
    warnings, unsafe_errors = [], []  # An entry of `unsafe_errors` is raised if the loop would write.
    for part in split_segments(args):
        pairs += (segment_pairs := list(_parse_segment(part)))
        if not segment_pairs and re.search(
            rf"(?i)\b(?:{_READ_ONLY})\b", part
        ):  # Ignoring it would allow commits.
            pairs.append(("commit_mode", "none"))
            warnings.append(f"{part!r} was taken as 'review only', and the rest of it is ignored.")
        elif not segment_pairs:
            hint = suggest_name(_parse_parameter_name(part), Parameters.model_fields) if ":" in part else ""
            warnings.append(f"{part!r} was not understood, and is ignored. {hint}".strip())
            unsafe_errors.append(f"{part!r} was not understood. {hint}".strip())
        elif segment_pairs[0][0] in ("focus", "verify_cmd") and _READ_ONLY_CLAUSE.search(
            re.sub(_QUOTED, "", part)
        ):
            unsafe_errors.append(
                f"{part!r} is ambiguous. Separate its parts with commas, or quote the value."
            )
    values: dict[str, Any] = {key: value for key, value in pins.items() if value}
    for key, value in pairs:
        is_pinned = key in pins and key not in (keywords or {}) and not is_pull_request(str(value))
        if key not in values and not is_pinned:
            values[key] = value
        elif key in Parameters.model_fields:
            warnings.append(f"user-supplied {key}={value} ignored — earlier value wins")
            if key in ("commit_mode", "target") and value != values.get(key):
                unsafe_errors.append(f"{key}={value} conflicts with an earlier value or the preset.")
    explicit_names = frozenset(values)
    values = {"commit_mode": "per_fix" if preset else "none", **defaults, **values}
    agent_mix = _convert_values(values)
    warnings += _resolve_dependent_values(values, explicit_names)
    parameters = validate_input(Parameters, values, "loop")
    if (focus := parameters.focus) and not is_noun_phrase_list(focus):
        if prohibits_writes(focus):
            unsafe_errors.append(f"focus {focus!r} conflicts with commit_mode=per_fix.")
        elif ("commit_mode", "per_fix") not in pairs:
            unsafe_errors.append(
                f"focus {focus!r} may be an instruction. Shorten it to a topic, "
                "or confirm with `--commit-mode per_fix`."
            )
    if parameters.applies_fixes and unsafe_errors:
        raise InputError(
            f"ARGS: {unsafe_errors[0]} Nothing was run. For a read-only loop, use 'review only'."
        )
    if not parameters.applies_fixes and (parameters.max_rounds or 0) > parameters.rounds:
        if "max_rounds" in explicit_names:
            warnings.append("a read-only loop has no adaptive rounds — max_rounds is set to rounds")
        parameters = parameters.model_copy(update={"max_rounds": parameters.rounds})
    return ParsedArguments(name, parameters, agent_mix, explicit_names, tuple(pins), tuple(warnings))


def _parse_parameter_name(segment: str) -> str:
    key, colon, _ = segment.partition(":")
    return re.sub(r"[-\s]+", "_", key.strip().lower()) if colon else ""


def _strip_quotes(text: str) -> str:
    text = text.strip()
    return text[1:-1] if re.fullmatch(_QUOTED, text) else text


def _parse_segment(segment: str) -> Iterator[tuple[str, str]]:
    if _parse_parameter_name(segment) in Parameters.model_fields:
        yield _parse_parameter_name(segment), _strip_quotes(segment.partition(":")[2])
    elif is_pull_request(segment):
        yield "target", segment
    else:
        for pattern, pairs in _PHRASE_PARAMETERS.items():
            if match := re.match(rf"(?i)(?:{pattern})(?=[.!]?\Z)", segment):
                yield from ((key, _strip_quotes(match.expand(value))) for key, value in pairs.items())
                return


def _parse_number(value: Any) -> Any:
    word = str(value).lower()
    if word in _NUMBER_WORDS:
        return _NUMBER_WORDS.index(word)
    return 1 if word in ("a", "an") else int(word) if re.fullmatch(r"\d{1,9}", word) else value


def _parse_config_mix(text: str) -> list[str]:
    """Return one name per reviewer for a mix such as `2 fast + 1 deep`, or [] if `text` is not a mix."""
    names: list[str] = []
    for term in text.split("+"):
        match = re.fullmatch(_CONFIG_MIX_TERM, term.strip())
        if not match or isinstance(_parse_number(text), int):
            return []
        names += [match[2]] * min(int(match[1] or 1), MAX_AGENTS + 1)
    return names


def _convert_values(values: dict[str, Any]) -> tuple[str, ...]:
    """Convert the text in `values` to typed values, in place, and return the agent mix if there is one."""
    agent_mix: list[str] = []
    for key, value in values.items():
        text = str(value).strip()
        if key == "agents" and re.fullmatch(_AGENT_MIX, text.lower()):
            for count, agent in re.findall(_AGENT, text.lower()):
                agent_mix += [agent] * min(int(count or 1), MAX_AGENTS + 1)
            values[key] = len(agent_mix)
        elif key == "agents" and (config_mix := _parse_config_mix(text)):
            agent_mix += config_mix
            values[key] = len(agent_mix)
        elif key in ("rounds", "max_rounds", "agents", "adversarial_rounds"):
            values[key] = _parse_number(value)
        elif key.endswith("_timeout") and (duration := re.fullmatch(_DURATION, text.lower())):
            values[key] = float(duration[1]) * {"m": 60, "h": 3600}.get((duration[2] or "s")[0], 1)
        elif key == "target" and (last := re.fullmatch(_LAST_COMMITS, text.lower())):
            values[key] = f"HEAD~{_parse_number(last[1])}..HEAD" if last[1] else "HEAD"
        elif key == "target":
            word = re.fullmatch(r"(?:this |the )?(branch|uncommitted|staged)(?: changes)?", text.lower())
            values[key] = word[1] if word else text
        elif key in ("report_path", "proof_runner"):  # Inside ARGS, no shell has expanded a tilde.
            values[key] = os.path.expanduser(text)
        elif key == "advisor" and text.lower() == "none":
            values[key] = "none"
        elif key == "request" and isinstance(value, os.PathLike):
            values[key] = text
    return tuple(agent_mix)


def _resolve_dependent_values(values: dict[str, Any], explicit_names: frozenset[str]) -> Iterator[str]:
    """Resolve the parameters that depend on others, in place, and yield a warning for each override."""
    if is_pull_request(values.get("target", "")) and str(values["commit_mode"]).lower() == "per_fix":
        values["commit_mode"] = "none"
        if "commit_mode" in explicit_names:
            yield (
                "PR locators are read-only — forcing commit_mode=none "
                "(use 'target: branch' to fix-and-commit on your checked-out PR branch)."
            )
    applies_fixes = str(values["commit_mode"]).lower() != "none"
    rounds = values.setdefault("rounds", 3 if applies_fixes else 1)
    as_needed, max_rounds = values.pop("as_needed", None), str(values.get("max_rounds", ""))
    if isinstance(rounds, int):
        if max_rounds.startswith("+") and isinstance(extra := _parse_number(max_rounds[1:]), int):
            values["max_rounds"] = rounds + extra
        elif as_needed and not max_rounds:
            values["max_rounds"] = max(6, rounds)
    if values.pop("care", "quick").lower() not in ("quick", "rough", "fast") and not applies_fixes:
        values.setdefault("adversarial", "auto")
    uses_votes = str(values.get("protocol")).lower() == "verdict"
    if str(values.get("adversarial", "off")).lower() != "off" and (applies_fixes or uses_votes):
        validate_input(Parameters, {"adversarial": values.pop("adversarial")}, "loop")
        if "adversarial" in explicit_names:
            conflict = "commit_mode=per_fix" if applies_fixes else "protocol=verdict"
            yield f"adversarial is ignored with {conflict}"
