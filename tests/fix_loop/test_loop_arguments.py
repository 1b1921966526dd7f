"""ARGS, presets, reviewer assignment, ids and the defaults that depend on size."""

import pytest

from anvil import InputError
from anvil.fix_loop.arguments import ParsedArguments, parse_arguments, split_locator
from anvil.fix_loop.ids import LEGACY_ID_PATTERN, is_valid_id, make_id
from anvil.fix_loop.reviewer_assignment import (
    LENSES,
    assign_lenses,
    assign_reviewer_slots,
    get_default_agent_mix,
)


def parse_with_preset(args, preset="engine", **keywords) -> ParsedArguments:
    return parse_arguments(args, preset, keywords)


@pytest.mark.parametrize(
    ("args", "expected"),
    [
        ("", {}),
        ("5 rounds", {"rounds": 5}),
        ("three rounds", {}),
        ("do 4 passes", {"rounds": 4}),
        ("Rounds: two", {"rounds": 2}),
        ("max 4 rounds", {"max_rounds": 4}),
        ("up to 4 rounds", {"max_rounds": 4}),
        ("3 rounds, max_rounds: 4", {"max_rounds": 4}),
        ("allow one extra round, 2 rounds", {"rounds": 2, "max_rounds": 3}),
        ("3 rounds, continue if needed", {"max_rounds": 6}),
        ("keep going if needed, max-rounds: 4", {"max_rounds": 4}),
        ("exactly 3 rounds", {"max_rounds": 3}),
        ("only 3 rounds", {"max_rounds": 3}),
        ("3 rounds only", {"max_rounds": 3}),
        ("no extra rounds", {"max_rounds": 3}),
        ("2 reviewers", {"agents": 2}),
        ("agents: 3 codex-exec + 2 claude-exec", {"agents": 5}),
        ("focus on async correctness", {"focus": "async correctness"}),
        ('focus: "races, locks", 8 agents', {"focus": "races, locks", "agents": 8}),
        (
            "1 round, only: security, target: src/auth/",
            {"rounds": 1, "focus": "only: security", "target": "src/auth/"},
        ),
        ("branch", {"target": "branch"}),
        ("uncommitted changes", {"target": "uncommitted"}),
        ("src/auth/", {"target": "src/auth/"}),
        ("last 3 commits", {"target": "HEAD~3..HEAD"}),
        ("target: main...HEAD", {"target": "main...HEAD"}),
        ("allow new deps", {"allow_new_deps": True}),
        ("auto-fix high and above", {"min_fix_severity": "high"}),
        ("fix only critical", {"min_fix_severity": "critical"}),
        ("only fix critical issues", {"min_fix_severity": "critical"}),
        ("review only", {"commit_mode": "none", "rounds": 1}),
        ("don't commit, 2 rounds", {"commit_mode": "none", "rounds": 2}),
        ("dry run", {"commit_mode": "none", "rounds": 1}),
        ("no fixes", {"commit_mode": "none", "rounds": 1}),
        *(
            (words, {"commit_mode": "none", "rounds": 1})
            for words in ("readonly", "Review only.", "read-only.", "don’t commit", "no edits", "just review")
        ),
        ("verify with go test ./...", {"verify_cmd": "go test ./..."}),
        ("2 rounds.", {"rounds": 2}),
        ("..", {"target": ".."}),
        ("do 4 loops", {"rounds": 4}),
        ("2 claude reviewers", {"agents": 2}),
        ("timeout: 2 minutes", {"reviewer_timeout": 120}),
        ("10 minute timeout", {"reviewer_timeout": 600}),
        ("advisor: None", {"advisor": "none"}),
        ("focus: the read-only flag", {"focus": "the read-only flag"}),
        ("never approve", {"approve": "never"}),
        ("comment only", {"approve": "never", "commit_mode": "none", "rounds": 1}),
        ("skip reproduction", {"reproduction": "off"}),
        ("verify with npm test", {"verify_cmd": "npm test"}),
        ("verify_cmd: none", {"verify_cmd": "none"}),
        ("verify_cmd: pytest -k 'a, b'", {"verify_cmd": "pytest -k 'a, b'"}),
        ("timeout 10 minutes", {"reviewer_timeout": 600}),
        ("reviewer_timeout: 45", {"reviewer_timeout": 45}),
        (
            "5 rounds, 2 codex + 1 claude, focus: async correctness, target: PR #42",
            {"rounds": 5, "focus": "async correctness", "target": "PR #42", "commit_mode": "none"},
        ),
        (
            "target: PR #42, adversarial: auto",
            {"target": "PR #42", "adversarial": "auto", "commit_mode": "none", "rounds": 1},
        ),
        ("read-only, thorough", {"commit_mode": "none", "rounds": 1, "adversarial": "auto"}),
        ("read-only, quick pass, careful", {"commit_mode": "none", "rounds": 1}),
    ],
)
def test_each_phrase_sets_its_parameters(args, expected):
    assert parse_with_preset(args).parameters.model_dump(exclude_defaults=True) == expected


@pytest.mark.parametrize(
    ("args", "field", "value", "warning"),
    [
        ("2 rounds, rounds: 5", "rounds", 2, "user-supplied rounds=5 ignored — earlier value wins"),
        ("make it nice, dry run", "rounds", 1, "'make it nice' was not understood"),
        ("2 rounds; review only", "commit_mode", "none", "was taken as 'review only'"),
        ("please do not commit anything", "commit_mode", "none", "was taken as 'review only'"),
        ("careful, thorough, dry run, runds: 5", "rounds", 1, "runds"),
        ("dry run, runds: 5", "rounds", 1, "Did you mean 'rounds'?"),
        ("acme/widgets#42, commit_mode: per_fix", "commit_mode", "none", "PR locators are read-only"),
        ("https://example.invalid/a/b/pull/7, commit_mode: per_fix", "commit_mode", "none", "forcing"),
        ("review only, 2 rounds, max_rounds: 5", "max_rounds", 2, "no adaptive rounds"),
        ("adversarial: full", "adversarial", "off", "ignored with commit_mode=per_fix"),
    ],
)
def test_overridden_values_produce_a_warning(args, field, value, warning):
    arguments = parse_with_preset(args)
    assert getattr(arguments.parameters, field) == value and warning in arguments.warnings[0]


@pytest.mark.parametrize(
    ("args", "parameter"),
    [
        ("0 rounds", "rounds"),
        ("rounds: -1", "rounds"),
        ("rounds: many", "rounds"),
        ("9 agents", "agents"),
        ("5 codex + 4 claude", "agents"),
        ("4 rounds, max_rounds: 3", "max_rounds"),
        ("review only, 4 rounds, max_rounds: 3", "max_rounds"),
        ("adversarial_rounds: 3", "adversarial_rounds"),
        ("adversarial: fierce", "adversarial"),
        ("protocol: verdict", "request"),
        ("protocol: verdict, request: ' '", "request"),
    ],
)
def test_invalid_arguments_name_the_parameter(args, parameter):
    with pytest.raises(InputError, match=parameter):
        parse_with_preset(args)


@pytest.mark.parametrize(
    ("preset", "args"),
    [("readonly", "Commit_Mode: per_fix"), ("pr", "target: branch"), ("improve-pr", "report_path: x.md")],
)
def test_a_pin_cannot_be_overridden(preset, args):
    with pytest.raises(
        InputError, match=f"is pinned by review-anvil-{preset} and cannot be overridden in args"
    ):
        parse_with_preset(args, preset)


def test_pins_match_keys_and_override_phrases_and_keywords():
    assert parse_with_preset('focus: "target: PR safety"', "pr").parameters.focus == "target: PR safety"
    parameters = parse_with_preset("", "review-anvil-improve-pr").parameters
    assert (parameters.commit_mode, parameters.target) == ("per_fix", "branch")
    for args in ("review only", "src/"):
        with pytest.raises(InputError, match="conflicts with"):
            parse_with_preset(args, "review-anvil-improve-pr")
    with pytest.raises(InputError, match="pinned"):
        parse_with_preset("", "readonly", commit_mode="per_fix")


def test_arguments_override_preset_defaults():
    pr = parse_with_preset("PR #42", "pr").parameters
    assert (pr.target, pr.adversarial, pr.rounds, pr.applies_fixes) == ("PR #42", "auto", 1, False)
    assert parse_with_preset("adversarial: off", "pr").parameters.adversarial == "off"
    assert [parse_with_preset(args, "readonly").parameters.rounds for args in ("", "2 rounds")] == [1, 2]
    assert [
        parse_with_preset(args, None).parameters.applies_fixes for args in ("", "commit_mode: per_fix")
    ] == [
        False,
        True,
    ]
    assert parse_with_preset("2 rounds", rounds=4).parameters.rounds == 4
    assert split_locator("2 rounds, a/b#3") == ("a/b#3", "2 rounds")


@pytest.mark.parametrize(
    ("args", "lines", "cap"),
    [
        ("", 199, 4),
        ("", 200, 5),
        ("", 1000, 5),
        ("", 1001, 6),
        ("5 rounds", 5000, 6),
        ("7 rounds", 5000, 7),
        ("review only", 5000, 1),
    ],
)
def test_max_rounds_scales_with_the_diff(args, lines, cap):
    assert parse_with_preset(args).parameters.get_max_rounds(lines) == cap


def test_timeouts_scale_unless_set_explicitly():
    cases = [(499, False), (499, True), (500, False), (5001, False), (5001, True)]
    for args, expected in (("", [420, 600, 600, 1200, 1200]), ("timeout 90s", [90] * 5)):
        assert [
            parse_with_preset(args).parameters.get_reply_timeout(lines, adaptive=is_adaptive)
            for lines, is_adaptive in cases
        ] == expected


def test_a_path_in_args_may_begin_with_a_tilde(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    assert parse_with_preset("report_path: ~/r.md").parameters.report_path == str(tmp_path / "r.md")


def test_default_and_explicit_agent_mix():
    assert [get_default_agent_mix(n).count("codex") for n in range(1, 9)] == [1, 1, 2, 2, 3, 4, 4, 5]
    assert [slot.name for slot in assign_reviewer_slots(parse_with_preset(""), ())] == [
        "codex",
        "codex#2",
        "claude",
    ]
    assert [slot.model for slot in assign_reviewer_slots(parse_with_preset("2 claude + codex"), ())] == [
        "claude",
        "claude",
        "codex",
    ]


@pytest.mark.parametrize(
    ("args", "models", "expected"),
    [
        ("", "a", "a a a"),
        ("", "a b", "a b"),
        ("3 agents", "a b", "a b a"),
        ("", "checks", "checks"),
        ("1 agent", "checks a", "a checks"),
    ],
)
def test_configured_models_are_assigned_to_reviewers(args, models, expected):
    assert [
        slot.model for slot in assign_reviewer_slots(parse_with_preset(args), models.split())
    ] == expected.split()


@pytest.mark.parametrize("reviewers", range(1, 9))
def test_every_lens_is_assigned(reviewers):
    lens_groups = assign_lenses(reviewers, None)
    assert {lens for group in lens_groups for lens in group} == set(LENSES) and len(set(lens_groups)) == min(
        reviewers, 4
    )
    assert all(group[-1] == "races" for group in assign_lenses(reviewers, "races"))
    assert set(assign_lenses(reviewers, "only: security")) == {("security",)}


def test_id_format():
    valid = "RAV-RUN12-R10-F010 RAV-R12-P1000 RAV-RUN3-R2-F001 RAV-RUN3-R2-P001 RAV-R2-F001 RAV-R2-P001"
    invalid = "RAV-RUN03-R2-F001 RAV-RUN3-R02-F001 RAV-RUN3-R2-F0001 RAV-RUN0-R2-F001"
    invalid += " RAV-RUN3-R0-F001 RAV-RUN3-R2-F000"
    assert all(map(is_valid_id, valid.split())) and not any(map(is_valid_id, invalid.split()))
    assert [make_id(None, 1, "F", n)[8:] for n in (1, 10, 100, 1000)] == ["001", "010", "100", "1000"]
    assert all(
        LEGACY_ID_PATTERN.fullmatch(old) and not is_valid_id(old)
        for old in ("RAVF001", "RAVW001", "F-001", "W-001")
    )
