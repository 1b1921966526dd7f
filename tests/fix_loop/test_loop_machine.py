"""The state machine alone, with no model, file or clock."""

from datetime import UTC, datetime

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from anvil.engine.records import SEVERITIES, Anchor, Finding, SourceLine
from anvil.fix_loop import state_machine as machine
from anvil.fix_loop.adversaries import select_adversarial_mode
from anvil.fix_loop.ids import is_valid_id
from anvil.fix_loop.parameters import Parameters
from anvil.fix_loop.records import (
    AdvisorDecision,
    Loop,
    LoopTarget,
    PriorFeedback,
    PullRequestContext,
    ReviewerSlot,
    Round,
)
from anvil.fix_loop.state_machine import AcceptedFix, RejectedFix, ReproductionReply
from anvil.reporting.loop_summary import format_transcript, format_tuning_advice

MESSAGES = [
    "Overflow on large input.",
    "Handle leaks when parsing throws.",
    "This helper is unused.",
    "Race between writers.",
]


def create_loop(context=None, name="branch", **parameters):
    target = LoopTarget(name=name, delivery="commits", added=10)
    fields = {
        "parameters": Parameters(**parameters),
        "place": target,
        "context": context or PullRequestContext(),
    }
    return Loop(id="x", created=datetime(2020, 1, 1, tzinfo=UTC), recalled="", **fields)


def make_finding(n=0, severity="high", reviewers=2, path="a.py", changed=True, **changes):
    anchor = Anchor(
        status="anchored",
        tier="recomputed-unique",
        path=path,
        start=50 * n + 1,
        end=50 * n + 1,
        changed=changed,
    )
    fields = {
        "message": MESSAGES[n],
        "verdict": "confirmed",
        "disposition": "kept",
        "reason": "confirmed",
        "anchor": anchor,
    }
    return Finding(
        id=f"{path}{n}",
        path=path,
        quote=f"line {n}",
        severity=severity,
        reviewers=tuple("xy"[:reviewers]),
        **fields | changes,
    )


def add_review_round(loop, *findings, status="complete"):
    slots = (ReviewerSlot(name="x", model="x", outcome="reviewed" if status == "complete" else "failed"),)
    return machine.apply_review_round(loop, Round(number=0, run="", status=status, seats=slots), findings)


def accept_all_fixes(loop: Loop, verification="passed"):
    while machine.get_next_step(loop) == "fix":
        plan = next(plan for plan in loop.plans if plan.state == "proposed")
        path = next(item.finding.path for item in loop.items if item.id in plan.items)
        loop = machine.apply_fix_delivery(
            machine.apply_fix_result(loop, plan.id, AcceptedFix("fix: it", plan.id, (path,), verification))
        )
    return loop.with_changes(recalled=loop.place.tip)


def apply_verdict_to_pending(loop, verdict, **more):
    pending = [item.id for item in loop.items if item.state == "pending"]
    return machine.apply_reproduction(
        loop, dict.fromkeys(pending, ReproductionReply(finding=1, verdict=verdict, **more))
    )


FINDING_OVERRIDES = [
    {},
    {"changed": False},
    {"verdict": "unclear", "disposition": "deferred"},
    {"verdict": "refuted", "disposition": "dropped", "reason": "refuted"},
    {"verdict": "refuted", "veto": True},
    {"anchor": Anchor.refused("no-match", "absent"), "disposition": "deferred"},
]
FINDINGS = st.lists(
    st.builds(
        lambda n, severity, reviewers, path, overrides: make_finding(
            n, severity, reviewers, path, **overrides
        ),
        *map(
            st.sampled_from,
            (range(4), SEVERITIES[:4], (1, 2), ("a.py", "b.py"), [{}] * 5 + FINDING_OVERRIDES),
        ),
    ),
    max_size=5,
    unique_by=lambda finding: finding.id,
)
PARAMETERS = st.fixed_dictionaries(
    {
        "rounds": st.integers(1, 4),
        "commit_mode": st.sampled_from(["per_fix", "per_fix", "none"]),
        "reproduction": st.sampled_from(["auto", "auto", "off"]),
        "min_fix_severity": st.sampled_from(["medium", "low", "high"]),
    }
)


@settings(max_examples=200)
@given(PARAMETERS, st.data())
def test_loop_ends_within_max_rounds_with_unique_ids_and_every_finding(parameters, data):
    def draw_option(*options):
        return data.draw(st.sampled_from(options))

    loop, finding_ids, steps = create_loop(**parameters), {}, 0
    while (step := machine.get_next_step(loop)) != "done":
        assert (steps := steps + 1) <= loop.max_rounds * 11
        previous = loop
        if draw_option(*[False] * 40, True):
            loop = machine.abort_loop(loop, "failed", "A hook rejected the commit.")
        elif step == "review":
            findings = data.draw(FINDINGS)
            loop = add_review_round(
                loop, *findings, status=draw_option(*["complete"] * 8, "partial", "failed")
            )
            tracked = [item.finding for item in loop.items if item.id in loop.rounds[-1].raised]
            assert len(tracked) == len(loop.rounds[-1].raised)
            assert {f.id for f in findings} <= {
                f.id for f in (*tracked, *(follow_up.finding for follow_up in loop.follow_ups))
            }
        elif step == "reproduce":
            verdicts = {
                i.id: draw_option("confirmed", "refuted", "unclear", "narrowed", "downgraded", None)
                for i in loop.items
            }
            loop = machine.apply_reproduction(
                loop, {id: ReproductionReply(finding=1, verdict=v) for id, v in verdicts.items() if v}
            )
        elif step == "advise":
            fields = {
                "verification": "v",
                "root_cause": "r",
                "direction": "d",
                "excluded": loop.rounds[-1].raised[:1],
            }
            loop = machine.apply_advisor_decision(
                loop,
                draw_option(
                    None, *(AdvisorDecision(decision=d, **fields) for d in ("continue", "narrow", "stop"))
                ),
            )
        elif step == "fix":
            plan = next(plan for plan in loop.plans if plan.state == "proposed")
            covered = [item for item in loop.items if item.id in plan.items]
            assert parameters["commit_mode"] == "per_fix" and all(
                item.finding.verdict == "confirmed" for item in covered
            )
            fixed = AcceptedFix("fix: it", plan.id, (covered[0].finding.path,), "passed")
            loop = machine.apply_fix_result(
                loop, plan.id, draw_option(fixed, fixed, RejectedFix("failed verification", "broke"))
            )
        else:
            loop = machine.apply_fix_delivery(loop)
        assert [item.id for item in loop.items[: len(previous.items)]] == [item.id for item in previous.items]
        assert all(finding_ids.setdefault(item.id, item.finding.id) == item.finding.id for item in loop.items)
    assert len(loop.rounds) <= loop.max_rounds and loop.ending and loop.reason in format_transcript(loop)
    assert all(item.state != "pending" and item.reason for item in loop.items)
    for kind in (loop.items, loop.plans):
        assert [int(entry.id[-3:]) for entry in kind] == list(range(1, len(kind) + 1))
        assert all(is_valid_id(entry.id) for entry in kind)
    assert Loop.model_validate_json(loop.model_dump_json()) == loop


@pytest.mark.parametrize("run", [3, None])
def test_ids_across_rounds_and_runs(run):
    prior = (
        (PriorFeedback(id="RAV-RUN1-R2-F007", text=MESSAGES[3], path="c.py", status="open"),) if run else ()
    )
    loop = create_loop(PullRequestContext(run_ordinal=run, prior=prior), commit_mode="none", rounds=2)
    repeated = [make_finding(3, "low", path="c.py")] if run else []
    loop = add_review_round(loop, make_finding(0, reviewers=1), *repeated)
    loop = add_review_round(apply_verdict_to_pending(loop, "unclear"), make_finding(1), make_finding(0))
    id_prefix = "RAV-RUN3" if run else "RAV"
    assert [item.id for item in loop.items] == [
        f"{id_prefix}-R1-F001",
        *(p.id for p in prior),
        f"{id_prefix}-R2-F002",
    ]
    assert [(plan.id, plan.items) for plan in loop.plans] == [
        (f"{id_prefix}-R2-P001", (f"{id_prefix}-R1-F001", f"{id_prefix}-R2-F002"))
    ]


@pytest.mark.parametrize(
    ("reported", "state"),
    [
        (make_finding(0, "medium", reviewers=1), "pending"),
        (make_finding(0, "medium"), "open"),
        (make_finding(2, "medium"), "pending"),
        (make_finding(0, "critical", verdict="not-verified", disposition="deferred"), "pending"),
        (make_finding(2, "low", reviewers=1), "suggested"),
    ],
)
def test_uncertain_findings_need_reproduction(reported, state):
    assert add_review_round(create_loop(), reported).items[0].state == state
    unchecked = add_review_round(create_loop(reproduction="off"), reported).items[0]
    assert (unchecked.reason == "the needed check was not run") == (state == "pending")


@pytest.mark.parametrize(
    ("verdict", "more", "state", "severity", "message"),
    [
        ("confirmed", {"message": "Other."}, "open", "high", MESSAGES[0]),
        ("narrowed", {"message": "Only on 32 bits."}, "open", "high", "Only on 32 bits."),
        ("downgraded", {"severity": "low"}, "suggested", "low", MESSAGES[0]),
        ("downgraded", {"severity": "critical"}, "open", "medium", MESSAGES[0]),
        ("refuted", {}, "refuted", "high", MESSAGES[0]),
        ("unclear", {}, "deferred", "high", MESSAGES[0]),
    ],
)
def test_each_reproduction_verdict_updates_the_finding(verdict, more, state, severity, message):
    [item] = apply_verdict_to_pending(
        add_review_round(create_loop(), make_finding(reviewers=1)), verdict, **more
    ).items
    assert (item.state, item.finding.severity, item.finding.message) == (state, severity, message)


def test_a_failed_reproduction_keeps_the_consensus_and_promotes_nothing():
    loop = machine.apply_reproduction(
        add_review_round(create_loop(), make_finding(0), make_finding(1, reviewers=1)), {}
    )
    assert [item.state for item in loop.items] == ["open", "deferred"]
    assert loop.items[1].reason == "the verification check could not be completed"


NEAR = (SourceLine(number=2, mark="-", text="guard()", quoted=False),)


@pytest.mark.parametrize(
    ("reported", "triage"),
    [
        (make_finding(changed=False), "auto_approved"),
        (make_finding(severity="medium", changed=False), "needs_triage"),
        (make_finding(severity="low", changed=False), "omitted"),
        (make_finding(changed=False, message="Exposed: the new caller passes None."), None),
        (make_finding(changed=False, excerpt=NEAR), None),
        (make_finding(changed=False, excerpt=NEAR, message="Pre-existing: it overflows."), "auto_approved"),
        (make_finding(path="CHANGELOG.md"), "omitted"),
        (make_finding(path="README.md"), None),
    ],
)
def test_out_of_scope_findings_become_follow_ups(reported, triage):
    loop = add_review_round(create_loop(), reported)
    assert [follow_up.triage for follow_up in loop.follow_ups] == [triage] * bool(triage) and len(
        loop.items
    ) == (not triage)


@pytest.mark.parametrize(
    ("status", "prefix", "is_tracked"),
    [
        ("author-resolved", "", False),
        ("author-resolved", "Reintroduced: ", True),
        ("author-explanation-accepted", "", False),
        ("author-explanation-accepted", "Reintroduced: ", True),
        ("suppressed", "Reintroduced: ", False),
    ],
)
def test_closed_feedback_is_reported_only_when_reintroduced(status, prefix, is_tracked):
    prior = PriorFeedback(legacy="F-001", text=MESSAGES[0], path="a.py", line=1, status=status)
    loop = add_review_round(
        create_loop(PullRequestContext(prior=(prior,))), make_finding(message=prefix + MESSAGES[0])
    )
    assert [(item.id, item.reintroduced) for item in loop.items] == [("RAV-R1-F001", True)] * is_tracked


def test_after_the_audit_only_high_findings_and_regressions_block():
    loop = accept_all_fixes(add_review_round(create_loop(advisor="none"), make_finding(0)))
    loop = add_review_round(
        loop, make_finding(1, "medium"), make_finding(1, "medium", path="b.py"), make_finding(3, path="b.py")
    )
    assert [item.state for item in loop.items] == ["fixed", "open", "open", "suggested"]
    incomplete = accept_all_fixes(
        add_review_round(create_loop(advisor="none"), make_finding(0), status="partial")
    )
    assert add_review_round(incomplete, make_finding(1, "medium", path="b.py")).items[1].state == "open"


def test_an_unfixed_finding_prevents_convergence():
    loop = add_review_round(create_loop(), make_finding())
    loop = add_review_round(
        machine.apply_fix_result(loop, loop.plans[0].id, RejectedFix("size cap", "too big"))
    )
    assert loop.ending == "stalled"


def test_a_round_of_nits_ends_a_fixing_loop_and_not_a_read_only_one():
    assert add_review_round(create_loop(), make_finding(severity="nit")).ending == "converged"
    assert machine.get_next_step(add_review_round(create_loop(commit_mode="none", rounds=2))) == "review"


@pytest.mark.parametrize(
    ("parameters", "status", "verification", "advice"),
    [
        ({}, "complete", "passed", None),
        ({}, "partial", "passed", "Resolve what was set aside"),
        ({}, "complete", "pre-existing failures", "gaps in verification"),
        ({}, "complete", "none detected", "Set a verify_cmd"),
        ({}, "complete", "skipped", "Set a verify_cmd"),
        ({"max_rounds": 1}, "complete", "passed", "max_rounds: 2"),
    ],
)
def test_adaptive_continuation_and_the_tuning_advice(parameters, status, verification, advice):
    loop = accept_all_fixes(
        add_review_round(create_loop(rounds=1, **parameters), make_finding(), status=status), verification
    )
    assert machine.get_next_step(loop) == ("done" if advice else "review")
    assert advice in format_tuning_advice(loop) if advice else format_tuning_advice(loop) is None


@pytest.mark.parametrize(
    ("reported", "sizes", "options", "mode"),
    [
        ([make_finding(severity="low")], {"a.py": 10}, {}, "off"),
        ([], {"a.py": 10}, {"name": "a/b#1"}, "challenge"),
        ([make_finding(severity="medium")], {"a.py": 10}, {"approve": "never"}, "challenge"),
        ([make_finding(severity="medium")], {"a.py": 10}, {}, "targeted"),
        ([make_finding(3, "medium")], {"a.py": 10}, {"approve": "never"}, "targeted"),
        ([make_finding()], {"a.py": 10}, {"approve": "never"}, "targeted"),
        ([], {"a.py": 1001}, {}, "targeted"),
        ([], {f"{n}.py": 1 for n in range(21)}, {}, "targeted"),
        ([], {"a.py": 5001}, {}, "full"),
        ([], {f"{n}.py": 1 for n in range(51)}, {}, "full"),
    ],
)
def test_auto_selects_the_adversarial_mode(reported, sizes, options, mode):
    loop = add_review_round(
        create_loop(commit_mode="none", rounds=1, adversarial="auto", **options), *reported
    )
    assert select_adversarial_mode(loop, sizes) == mode
