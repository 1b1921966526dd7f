"""Plain-text summaries of a finished loop and its next steps. Nothing is escaped."""

import shlex
from collections import Counter

from anvil.fix_loop.progress import (
    format_round_summary,
)
from anvil.fix_loop.records import Loop

_SECTIONS = frozendict(
    {
        "fixed": "Fixed",
        "open": "Open",
        "deferred": "Set aside",
        "overruled": "Overruled",
        "suggested": "Suggestions",
    }
)


def format_tuning_advice(loop: Loop) -> str | None:
    """Return what to change for the next run, if the loop ended with significant findings."""
    if loop.ending not in ("capped", "exhausted"):
        return None
    last, requested_rounds, cap = loop.rounds[-1], loop.parameters.rounds, loop.max_rounds
    if last.verification in ("skipped", "none detected"):
        return "Set a verify_cmd that you trust before you add rounds: unverified fixes earn none."
    if cap == requested_rounds:
        first = "Resolve what was set aside first. " * any(item.state == "deferred" for item in loop.items)
        return f"{first}To go on, allow max_rounds: {cap + 1}, or set rounds: {cap + 1}."
    if loop.ending == "exhausted" or last.verification != "passed":
        return "Resolve what was set aside, or the gaps in verification, before you add rounds."
    rerun_hint = f"re-run with max_rounds: {cap + 1} to continue"
    if loop.parameters.max_rounds is None:
        size = ("small", "medium", "large")[cap - requested_rounds - 1]
        return f"{size}-diff adaptive cap (rounds+{cap - requested_rounds}={cap}) reached; {rerun_hint}"
    return f"The last round still made verified fixes; {rerun_hint}."


def format_outcome(loop: Loop) -> str:
    """Describe how the loop ended, with its numbers of rounds and findings."""
    round_count, requested_rounds = len(loop.rounds), loop.parameters.rounds
    states = ", ".join(f"{n} {state}" for state, n in Counter(item.state for item in loop.items).items())
    progress_verb = "begun" if loop.ending in ("failed", "interrupted") else "completed"
    vote = loop.verdict
    verdict_qualifier = ", on nothing that may still block" * (vote == "FAIL" and loop.ending == "converged")
    verdict, separator = (
        f" Verdict: {vote}{verdict_qualifier}." if vote else "",
        "\n" if "\n" in loop.reason else " ",
    )
    return (
        f"{loop.reason}{verdict}{separator}Rounds: {round_count} {progress_verb} "
        f"({min(round_count, requested_rounds)} requested + "
        f"{max(round_count - requested_rounds, 0)} adaptive, max {loop.max_rounds}). "
        f"Findings: {states or 'none'}."
    ).strip()


def format_next_steps(loop: Loop) -> list[str]:
    """List what the user can do next: apply the patch, or run again with other parameters."""
    patch = loop.place.patch and shlex.quote(loop.place.patch)
    apply_hint = patch and f"Your files are untouched. To take the fixes, run at the top: git apply {patch}"
    return list(filter(None, [apply_hint, format_tuning_advice(loop)]))


def format_final_summary(loop: Loop) -> str:
    """Format the final summary, which follows the summaries of the rounds."""
    applied_fixes = [
        f"{plan.commit[:10] if plan.commit else plan.id} {plan.subject}" for plan in loop.applied
    ]
    sections: dict[str, list[str]] = {"Changes made": applied_fixes} | {
        title: [] for title in _SECTIONS.values()
    }
    for item in loop.items:
        if title := _SECTIONS.get(item.state):
            was_deferred_before = item.deferred_before and item.state == "deferred"
            reason = f"We set this aside because {item.reason}" if item.state == "deferred" else item.reason
            finding = item.finding
            sections.setdefault(
                "Deferred from previous runs (still present)" if was_deferred_before else title, []
            ).append(f"{item.id} {finding.severity} {finding.location}: {finding.message} ({reason})")
    sections["Suggestions"].extend(
        s for r in loop.rounds[-1:] for reviewer in r.seats for s in reviewer.suggestions
    )
    sections["Out-of-scope follow-ups"] = [
        f"{follow_up.finding.anchor.location}: {follow_up.finding.message} ({follow_up.triage})"
        for follow_up in loop.follow_ups
        if follow_up.triage != "omitted"
    ]
    sections["Unstructured findings"] = [
        f"{p.reviewer}: {p.raw[:2000]}"
        for round in loop.rounds
        for p in round.problems
        if p.raw and p.stage != "verify"
    ]
    sections["Problems"] = list(loop.problems)
    blocks = [
        "\n".join([f"## {title}", *(f"- {' '.join(line.split())}" for line in lines)])
        for title, lines in sections.items()
        if lines
    ]
    title = "Failure" if loop.ending in ("failed", "interrupted") else "Result"
    return "\n\n".join([*blocks, "\n".join([f"## {title}", format_outcome(loop), *format_next_steps(loop)])])


def format_transcript(loop: Loop) -> str:
    warnings = [f"warning: {warning}" for warning in loop.warnings]
    return "\n\n".join(
        [*warnings, *(format_round_summary(loop, round) for round in loop.rounds), format_final_summary(loop)]
    )
