"""A loop's progress messages and round summaries, as plain text. Nothing is escaped."""

from collections import Counter
from collections.abc import Sequence

from anvil.engine.records import SEVERITIES
from anvil.engine.specs import normalize_spec
from anvil.engine.text import format_count
from anvil.fix_loop.records import FixPlan, Loop, Round


def format_reviewer_mix(loop: Loop) -> str:
    return " + ".join(
        f"{count} {normalize_spec(model)}"
        for model, count in Counter(reviewer.model for reviewer in loop.seats).items()
    )


def format_round_start(loop: Loop) -> str:
    """Return the progress message for the start of the next round."""
    number, requested_rounds = len(loop.rounds) + 1, loop.parameters.rounds
    round_label = (
        f"{number}/{requested_rounds}"
        if number <= requested_rounds
        else f"{number} (adaptive; requested {requested_rounds}, max {loop.max_rounds})"
    )
    return f"Round {round_label}: dispatching {format_reviewer_mix(loop)} on {loop.place.name} …"


def format_fix_result(plan: FixPlan) -> str:
    """Return the progress message for an attempted fix plan."""
    if plan.state == "applied":
        return f"{plan.id}: {plan.subject}"
    return f"{plan.id} is set aside: {plan.reason}"


def format_reproduction_summary(loop: Loop, rounds: Sequence[Round] | None = None) -> str:
    if loop.parameters.reproduction == "off":
        return "off"
    rounds = loop.rounds if rounds is None else rounds
    checks = sum((Counter(round.checks) for round in rounds), Counter[str]())
    seconds = sum(round.check_seconds for round in rounds)
    if not checks:
        return "not completed" if seconds else "skipped (no findings needed checking)"
    return (
        f"{format_count(checks.total(), 'concern')} checked, "
        f"{checks['confirmed'] + checks['narrowed']} confirmed, {checks['refuted']} ruled out, "
        f"{checks['unclear']} set aside, {checks['downgraded']} lowered in priority; {seconds:.0f} s"
    )


def format_adversary_summary(loop: Loop) -> str:
    challenge = loop.challenge
    if challenge is None or challenge.mode == "off":
        return "off"
    if not challenge.passes:
        return f"{challenge.mode}, with nothing to challenge"
    items = {item.id for item in loop.items}
    verdict_counts = Counter(verdict for target, verdict in challenge.rulings.items() if target in items)
    return (
        f"{challenge.mode}, {format_count(len(challenge.roles), 'reviewer')}, "
        f"{verdict_counts['uphold']} kept, "
        f"{verdict_counts['modify']} clarified, {verdict_counts['defer']} set aside, "
        f"{verdict_counts['drop']} removed"
    ) + (f"; failed: {', '.join(challenge.failures)}" if challenge.failures else "")


def format_round_summary(loop: Loop, round: Round) -> str:
    parameters = loop.parameters
    displayed = {"rounds": parameters.rounds, "max_rounds": loop.max_rounds, "target": loop.place.name}
    displayed |= {"commit_mode": parameters.commit_mode, "focus": parameters.focus or "4-pillar"}
    item_states = [(item, item.get_state_after(round.number)) for item in loop.get_round_items(round)]
    states = Counter(state for _, state in item_states)
    causes = dict.fromkeys(item.cause for item, state in item_states if state == "deferred" and item.cause)
    fixes = [plan for plan in loop.applied if plan.round == round.number]
    commits = [plan.commit[:10] for plan in fixes if plan.commit]
    lines = {
        "Parameters": ", ".join(
            f"{key}={value}{' [pin]' * (key in loop.pinned)}" for key, value in displayed.items()
        ),
        "Reviewers": "; ".join(_format_reviewer_result(round, n) for n in range(len(round.seats))),
        "Verdict": round.verdict,
        "Earlier review comments": _format_feedback_counts(loop),
        "What I noticed": ", ".join(
            f"{round.noticed.get(severity, 0)} {severity}" for severity in SEVERITIES
        ),
        "Disagreement": "; ".join(round.disagreements),
        "Fixes applied": (
            f"{format_count(len(commits), 'commit')} ({', '.join(commits)})"
            if commits
            else (
                f"{len(fixes)}{' (in the patch)' * bool(fixes)}"
                f"{' (review-only)' * (not parameters.applies_fixes)}"
            )
        ),
        "Verification": round.verification and f"{loop.verify_cmd or 'no command'} — {round.verification}",
        "Checks": format_reproduction_summary(loop, [round]),
        "Things to try": None if parameters.applies_fixes else format_count(states["open"], "item"),
        "Second check": format_adversary_summary(loop) if round is loop.rounds[-1] else None,
        "Advisor": round.ruling and f"{round.ruling.decision} — {' '.join(round.ruling.direction.split())}",
        "Other notes": format_count(states["suggested"], "item"),
        "Set aside": format_count(states["deferred"], "item")
        + (f" ({' / '.join(causes)})" if causes else ""),
        "More rounds": "off"
        if loop.max_rounds == parameters.rounds
        else round.continuation and f"{round.continuation}; cap={loop.max_rounds}",
    }
    body = (f"- {label}: {text}" for label, text in lines.items() if text)
    return "\n".join([f"### Round {round.number} — {round.flag or 'not completed'}", *body])


def _format_reviewer_result(round: Round, index: int) -> str:
    reviewer = round.seats[index]
    if reviewer.outcome == "reviewed":
        details = ", ".join(filter(None, [*reviewer.lenses, reviewer.vote])) or "no model"
        return f"{normalize_spec(reviewer.name)} ({details})"
    has_raw_output = any(problem.raw for problem in round.problems if problem.reviewer == reviewer.name)
    return (
        f"{normalize_spec(reviewer.name)}: {reviewer.outcome} ({reviewer.reason})"
        + ", with unstructured findings (parse failed)" * has_raw_output
    )


def _format_feedback_counts(loop: Loop) -> str:
    prior = loop.context.prior
    counts: list[Counter[str]] = [
        Counter(entry.status for entry in prior),
        Counter(entry.standing for entry in prior),
    ]
    before, after = (", ".join(f"{number} {word}" for word, number in count.items()) for count in counts)
    return f"{before}; after checking, {after}" if prior else "none"
