"""Terminal output for runs and plans."""

import textwrap
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from rich.console import Console
from rich.text import Text

from anvil.engine.records import Finding
from anvil.engine.run import Run
from anvil.engine.text import escape_control_characters, format_count, join_first_names
from anvil.reporting import summary
from anvil.reporting.highlighting import get_token_class, tokenize_lines, truncate_excerpt
from anvil.reporting.plan_summary import PlanSummary

_MAX_DETAILED_ITEMS = 40
_MAX_BRIEF_ITEMS = 100
_SEVERITY_STYLES = frozendict(
    {
        "critical": "bold reverse red",
        "high": "bold red",
        "medium": "bold yellow",
        "low": "bold blue",
    }
)
_TOKEN_STYLES = frozendict(
    {"comment": "dim italic", "keyword": "magenta", "string": "green", "number": "green", "": ""}
)
_DIFF_MARK_STYLES = frozendict({"+": "green", "-": "red", " ": "dim"})


class _TerminalPage:
    """A buffer of lines for standard output. They are coloured and wrapped only on a terminal."""

    def __init__(self) -> None:
        self.console = Console(force_jupyter=False)
        self.lines: list[Text] = []

    def add_line(self, *segments: tuple[str, str]) -> None:
        """Append one line that consists of (text, style) pairs."""
        self.lines.append(
            Text.assemble(
                *((escape_control_characters(t).replace("\n", "\\n"), style) for t, style in segments)
            )
        )

    def add_paragraph(self, text: str, style: str = "", indent: int = 2) -> None:
        """Append a paragraph. Every line is indented, so that a model's text cannot imitate a heading."""
        width = max(min(self.console.width, 110) - indent, 20)
        for paragraph in text.split("\n"):
            wrapped = [paragraph]
            if self.console.is_terminal:
                wrapped = textwrap.wrap(paragraph, width, break_long_words=False, break_on_hyphens=False)
            for line in wrapped:
                self.add_line((" " * indent + line, style))

    def add_heading(self, text: str, style: str = "bold") -> None:
        self.add_line()
        self.add_line((text, style))

    def add_omitted_count(self, total: int, displayed_count: int) -> None:
        if total > displayed_count:
            self.add_paragraph(f"and {total - displayed_count:,} more; --format json has them all.", "dim")

    def print_lines(self) -> None:
        # Use `print`, because rich turns a closed pipe into exit status 1.
        with self.console.capture() as captured:
            self.console.print(Text("\n").join(self.lines), soft_wrap=True)
        print(captured.get(), end="")


def print_run(run: Run) -> None:
    """Print the kept findings with their code, the other findings, the unreviewed paths and the cost."""
    page, kept = _TerminalPage(), run.kept
    setup = (
        f"  {run.domain}, {run.policy.orientation}, reviewed by {summary.format_model_names(*run.reviewers)}"
    )
    page.add_line((run.target, "bold"), (setup, "dim"))
    for finding in kept[:_MAX_DETAILED_ITEMS]:
        _add_finding_details(page, finding, show_reviewers=len(run.reviewers) > 1)
    _add_finding_list(page, "Also kept", kept[_MAX_DETAILED_ITEMS:])
    _add_finding_list(
        page, "Deferred", [finding for finding in run.findings if finding.disposition == "deferred"]
    )
    if dropped := Counter(finding.reason for finding in run.findings if finding.disposition == "dropped"):
        page.add_heading(f"Dropped ({dropped.total():,})")
        page.add_paragraph("; ".join(f"{count:,} {reason}" for reason, count in dropped.items()))
    if errors := summary.format_problems(run):
        page.add_heading("Problems", "bold red")
        for error in errors[:_MAX_DETAILED_ITEMS]:
            page.add_paragraph(error)
        page.add_omitted_count(len(errors), _MAX_DETAILED_ITEMS)
    _add_unreviewed_paths(page, run.candidates)
    if unread_lines := summary.format_unread_details(run):
        page.add_heading("Unread files", "bold red")
    for line in unread_lines:
        page.add_paragraph(line)
    _add_notes(page, run.notes)
    if run.is_checks_only and any(c.outcome == "reviewed" for c in run.candidates):
        page.add_paragraph("For a model's review, add --model, as in --model anthropic:claude-sonnet-5-5.")
    page.add_heading(
        summary.format_headline(run), "bold" if run.status == "complete" and not unread_lines else "bold red"
    )
    page.add_line((f"Cost: {summary.format_run_cost(run)}. Run {run.id}.", "dim"))
    page.print_lines()


def print_plan(plan_summary: PlanSummary, *, prompts: bool = False) -> None:
    """Print the bundles, their rules, the exclusions and the estimate, and with `prompts` the prompts."""
    page = _TerminalPage()
    page.add_line(
        (plan_summary.target, "bold"), (f"  {plan_summary.domain}, {plan_summary.orientation}", "dim")
    )
    for number, bundle in enumerate(plan_summary.bundles[:_MAX_DETAILED_ITEMS], 1):
        size = (
            f"{format_count(len(bundle.candidates), 'candidate')}, "
            f"{format_count(bundle.characters, 'character')}"
        )
        page.add_heading(f"Bundle {number}: {size}")
        page.add_paragraph(f"Paths: {join_first_names(bundle.paths, 20)}")
        page.add_paragraph(f"Rules: {', '.join(bundle.rules) or 'none'}", "dim")
    page.add_omitted_count(len(plan_summary.bundles), _MAX_DETAILED_ITEMS)
    if plan_summary.paths_without_rule:
        page.add_heading("Paths that no rule matches")
        page.add_paragraph(join_first_names(plan_summary.paths_without_rule, 20))
    _add_unreviewed_paths(page, plan_summary.candidates)
    _add_notes(page, plan_summary.notes)
    if prompts:
        texts = [(f"Prompt {n}", f"{p.system}\n\n{p.user}") for n, p in enumerate(plan_summary.prompts, 1)]
        for title, text in [*texts, ("The verifier's instructions", plan_summary.verifier_prompt)]:
            page.add_heading(title)
            page.lines.append(Text(textwrap.indent(escape_control_characters(text), "  ")))
    page.add_heading(plan_summary.headline)
    page.add_line((plan_summary.estimate_text, "dim"))
    if plan_summary.prompts and not prompts:
        page.add_line(("To read the prompts, add --show-prompts.", "dim"))
    page.print_lines()


def _add_finding_details(page: _TerminalPage, finding: Finding, *, show_reviewers: bool) -> None:
    page.add_line()
    rule = f"  {finding.rule}" if finding.rule else ""
    page.add_line(_format_severity_label(finding), (f" {finding.anchor.location}", "bold"), (rule, "cyan"))
    page.add_paragraph(finding.message)
    _add_excerpt(page, finding)
    if finding.anchor.fact and finding.anchor.fact not in finding.message:
        page.add_paragraph(f"Recomputed: {finding.anchor.fact}")
    if finding.fix:
        page.add_paragraph(f"Fix: {finding.fix}", "green")
    verdict = finding.verdict.replace("-", " ")
    is_verdict_in_reason = finding.reason.startswith(f"{verdict},") and not finding.verdict_reason
    sentences = [
        "" if is_verdict_in_reason else f"{verdict.capitalize()}. {finding.verdict_reason}".strip(),
        "" if finding.reason == "confirmed" else f"Kept{' as a veto' * finding.veto}: {finding.reason}.",
        f"Raised by {summary.format_model_names(*finding.reviewers)}." if show_reviewers else "",
    ]
    page.add_paragraph(" ".join(filter(None, sentences)), "dim")


def _add_excerpt(page: _TerminalPage, finding: Finding) -> None:
    lines, omitted_count = truncate_excerpt(
        [replace(line, text=line.text.expandtabs(4)) for line in finding.excerpt]
    )
    width = max((len(str(line.number)) for line in lines), default=0)
    coloured = tokenize_lines(lines, finding.path) if page.console.is_terminal else [None] * len(lines)
    for line, segments in zip(lines, coloured, strict=True):
        code = [(text, _TOKEN_STYLES.get(get_token_class(kind), "blue")) for kind, text in segments or ()]
        page.add_line(
            ("  > " if line.quoted else "    ", "bold yellow"),
            (f"{line.number:>{width}} {line.mark}| ", _DIFF_MARK_STYLES[line.mark]),
            *((text, f"{style} bold" if line.quoted else style) for text, style in code or [(line.text, "")]),
        )
    if omitted_count:
        page.add_paragraph(f"and {format_count(omitted_count, 'more line')}", "dim", indent=4)


def _add_finding_list(page: _TerminalPage, title: str, findings: Sequence[Finding]) -> None:
    if findings:
        page.add_heading(f"{title} ({len(findings):,})")
    for finding in findings[:_MAX_BRIEF_ITEMS]:
        page.add_line(
            ("  ", ""),
            _format_severity_label(finding),
            (f" {finding.location}", ""),
            (f"  {finding.reason}", "dim"),
        )
        page.add_paragraph(" ".join(finding.message.split()), indent=4)
        if not finding.anchor.anchored:
            page.add_paragraph(summary.format_unanchored_reason(finding.anchor), "dim", indent=4)
        elif finding.verdict == "unclear" and finding.verdict_reason:
            page.add_paragraph(f"Unclear. {finding.verdict_reason}", "dim", indent=4)
    page.add_omitted_count(len(findings), _MAX_BRIEF_ITEMS)


def _format_severity_label(finding: Finding) -> tuple[str, str]:
    return f"[{finding.severity}]", _SEVERITY_STYLES.get(finding.severity, "bold")


def _add_unreviewed_paths(page: _TerminalPage, candidates: Iterable[Any]) -> None:
    groups = summary.group_unreviewed_paths(candidates)
    for outcome in dict.fromkeys(outcome for outcome, _ in groups):
        excluded = outcome == "excluded"
        page.add_heading(outcome.capitalize(), "bold" if excluded else "bold red")
        reasons = [reason for kind, reason in groups if kind == outcome]
        for reason in reasons[:_MAX_DETAILED_ITEMS]:
            if excluded:
                page.add_paragraph(f"{reason}: {join_first_names(groups[outcome, reason], 10)}")
            else:
                page.add_paragraph(join_first_names(groups[outcome, reason], 200))
                page.add_paragraph(reason, "dim", indent=4)
        page.add_omitted_count(len(reasons), _MAX_DETAILED_ITEMS)


def _add_notes(page: _TerminalPage, notes: Sequence[str]) -> None:
    if notes:
        page.add_heading("Notes")
    for note in notes[:_MAX_DETAILED_ITEMS]:
        page.add_paragraph(note)
    page.add_omitted_count(len(notes), _MAX_DETAILED_ITEMS)
