"""The Markdown report: a short summary, collapsed tables and hidden markers. No model writes it."""

from bisect import bisect_left
from collections.abc import Collection, Iterable, Sequence
from urllib.parse import quote

from anvil.engine.records import SEVERITIES
from anvil.engine.text import format_count, truncate_text
from anvil.engine.unread import format_unread_count
from anvil.reporting.escaping import escape_inline, format_inline_code
from anvil.reporting.markers import MarkerKind, format_marker
from anvil.reporting.report import Feedback, Report, Row
from anvil.reporting.summary import CHECKS_ONLY

BODY_LIMIT = 65_536
"""GitHub's maximum length of a review or a comment, in characters."""
FOOTER = "_Reviewed with anvil._"

_MAX_SHORT_CELL_LENGTH = 400
_MAX_SHORT_LIST_ITEMS = 10
_UNADDRESSED_STATUSES = ("still-open", "resolved-but-still-present")
_WARNINGS = frozendict(
    {
        "failed": "**The review failed, and says nothing about what it did not reach.**",
        "partial": "**This review is incomplete.**",
    }
)


def render_markdown_report(report: Report) -> str:
    """Render the whole report."""
    return _MarkdownPage(report, report.rows, report.prior_feedback).render_text()


def render_truncated_markdown(report: Report, inline_ids: Collection[str], limit: int = BODY_LIMIT) -> str:
    """Render at most `limit` characters.

    Long cells are cut first, then `inline_ids` rows, then the least severe.
    """
    if len(full_text := render_markdown_report(report)) <= limit:
        return full_text
    rows = sorted(
        report.rows, key=lambda row: (row.id in inline_ids, row.state != "active", _get_severity_rank(row))
    )

    def render_first_rows(row_count: int) -> str:
        prior_feedback = report.prior_feedback[: max(row_count - len(rows), 0)]
        return _MarkdownPage(report, rows[:row_count], prior_feedback, inline_ids, short=True).render_text()

    sizes = range(len(rows) + len(report.prior_feedback) + 1)
    return render_first_rows(
        max(bisect_left(sizes, True, key=lambda row_count: len(render_first_rows(row_count)) > limit) - 1, 0)
    )


def format_row_marker(kind: MarkerKind, row: Row) -> str:
    start, end = row.lines or (None, None)
    return format_marker(
        kind,
        id=row.id,
        finding=row.finding.id if row.finding.id != row.id else None,
        was=row.previous_name if row.previous_name != row.id else None,
        severity=row.finding.severity,
        area=row.finding.rule and truncate_text(row.finding.rule, 80),
        path=row.finding.anchor.path or "-",
        start=start,
        end=end,
        disposition=row.state,
        prior_feedback="reintroduced" if row.reintroduced else None,
    )


def format_row_caveat(row: Row) -> str:
    """Return the warnings for an active finding that is reintroduced or not confirmed."""
    finding = row.finding
    parts = ["This was closed earlier, and is back."] if row.reintroduced else []
    if finding.verdict != "confirmed":
        verdict_label = {"refuted": "The verifier disagreed", "unclear": "Not confirmed"}.get(finding.verdict)
        reason = f"; shown because it concerns {finding.protected}" if finding.veto else ""
        parts.append(f"{verdict_label or 'Not verified'}{reason}.")
    return " ".join(parts)


def format_report_summary(report: Report) -> str:
    """Summarise the findings in one or two sentences, with no advice on merging."""
    active = report.get_rows("active")
    issues = [row for row in active if row.is_significant]
    repeated = {row.previous_name for row in report.rows if row.previous_name}
    unaddressed_count = sum(
        item.status in _UNADDRESSED_STATUSES and item.name not in repeated for item in report.prior_feedback
    )
    optional, fixed = len(active) - len(issues), len(report.get_rows("fixed"))
    unfixed = sum(row.unfixed for row in report.rows)
    deferred_count = len(report.get_rows("set-aside")) - unfixed
    kind = "new " * bool(unaddressed_count) + "material " * bool(optional)
    if issues:
        paths = list(dict.fromkeys(row.finding.path for row in issues))
        names = " and ".join(format_inline_code(truncate_text(path, 200)) for path in paths[:2])
        locations = names if len(paths) <= 2 else format_count(len(paths), "place")
        main_sentence = f"{format_count(len(issues), 'issue')} showed up in {locations}."
    elif report.status == "failed" or unfixed:
        main_sentence = ""
    elif not report.reviewed_count:
        main_sentence = "Nothing was reviewed."
    elif report.status == "partial" or deferred_count:
        main_sentence = f"No {'other ' * bool(fixed)}{kind}issue was confirmed."
    elif report.is_checks_only:
        main_sentence = f"The checks {'leave' if fixed else 'raised'} no {kind}finding."
    elif report.unread or report.allowed_unread:
        main_sentence = f"The files that were read have no {kind}findings{' left' * bool(fixed)}."
    else:
        input_kind = "input" if report.diff is None else "change"
        main_sentence = (
            f"No {kind}issues {'are left' if fixed else 'were found'} in the reviewed {input_kind}."
        )
    counts = [
        (fixed, "issue", "fixed"),
        (unfixed, "confirmed issue", "left unfixed"),
        (unaddressed_count, "earlier comment", "still unaddressed"),
        (optional, "optional suggestion", "listed"),
        (deferred_count, "concern", "set aside"),
        (len(report.get_rows("outside")), "older defect", "noted"),
    ]
    counts_sentence = "; ".join(
        f"{format_count(n, noun)} {'is' if n == 1 else 'are'} {outcome}" for n, noun, outcome in counts if n
    )
    caveats = [
        _WARNINGS.get(report.status),
        f"**{CHECKS_ONLY}**" if report.is_checks_only else None,
        f"**{format_unread_count(report.unread)}.**" if report.unread else None,
    ]
    return " ".join(filter(None, [*caveats, main_sentence, counts_sentence and f"{counts_sentence}."]))


def _get_severity_rank(row: Row) -> int:
    return SEVERITIES.index(row.finding.severity)


def _format_details_block(title: str, lines: Sequence[str]) -> str:
    body = "\n".join(lines)
    return f"<details>\n<summary>{title}</summary>\n\n{body}\n\n</details>" if lines else ""


class _MarkdownPage:
    """Renders the report with a subset of its rows. With `short`, long cells and lists are truncated."""

    def __init__(
        self,
        report: Report,
        rows: Sequence[Row],
        prior_feedback: Sequence[Feedback],
        inline_ids: Collection[str] = (),
        *,
        short: bool = False,
    ) -> None:
        self.report, self.prior_feedback = report, prior_feedback
        self.inline_ids, self.short = inline_ids, short
        self.rows = sorted(rows, key=_get_severity_rank)

    def render_text(self) -> str:
        report = self.report
        active = [row for row in self.rows if row.state == "active"]
        context = [("Decision reason", report.decision), *report.context]
        changes = [f"`{sha[:12]}` — {subject}" if sha else subject for sha, subject in report.changes]
        blocks = [
            format_report_summary(report),
            "\n".join([*self._format_bullets(report.gaps), *self._format_bullets(report.format_unread())]),
            "\n>\n".join(self._format_bullets(report.notes, ">")),
            self._format_truncation_notice(),
            *self._iter_failure_blocks(),
            _format_details_block(
                "Issues and fixes",
                self._format_findings_table("Issue", [r for r in active if r.is_significant]),
            ),
            _format_details_block(
                "Optional suggestions",
                self._format_findings_table("Suggestion", [r for r in active if not r.is_significant]),
            ),
            _format_details_block(
                "Earlier feedback", [self._format_feedback_item(item) for item in self.prior_feedback]
            ),
            _format_details_block("Changes made", self._format_bullets(changes)),
            _format_details_block(
                "Set aside", [self._format_deferred_row(row) for row in self.rows if row.state == "set-aside"]
            ),
            _format_details_block(
                "Outside this change",
                [self._format_deferred_row(row) for row in self.rows if row.state == "outside"],
            ),
            _format_details_block(
                "Review context", [f"- {name}: {self._format_cell(value)}" for name, value in context]
            ),
            format_marker("review-anvil-run", key=report.key, commit=report.commit, ordinal=report.ordinal),
            FOOTER,
        ]
        return "\n\n".join(filter(None, blocks)) + "\n"

    def _format_cell(self, text: str) -> str:
        return escape_inline(truncate_text(text, _MAX_SHORT_CELL_LENGTH) if self.short else text)

    def _format_bullets(self, texts: Sequence[str], mark: str = "-") -> list[str]:
        if self.short and len(texts) > _MAX_SHORT_LIST_ITEMS:
            texts = [*texts[:_MAX_SHORT_LIST_ITEMS], f"And {len(texts) - _MAX_SHORT_LIST_ITEMS:,} more."]
        return [f"{mark} {self._format_cell(text)}" for text in texts]

    def _format_truncation_notice(self) -> str:
        displayed = {row.id for row in self.rows}
        missing = [row for row in self.report.rows if row.id not in displayed and row.state != "fixed"]
        inline = sum(row.id in self.inline_ids for row in missing)
        parts = [
            (inline, "finding", "in inline comments alone"),
            (len(missing) - inline, "finding", "left out"),
            (len(self.report.prior_feedback) - len(self.prior_feedback), "earlier comment", "left out"),
        ]
        counts_text = "".join(
            f"; {format_count(number, noun)} {outcome}" for number, noun, outcome in parts if number
        )
        hint = "`--format markdown` prints all of it."
        return f"**Shortened to fit GitHub's limit{counts_text}.** {hint}" if self.short else ""

    def _iter_failure_blocks(self) -> Iterable[str]:
        if self.report.failure is not None:
            yield from ("## Failure", self._format_cell(self.report.failure))
            for title, *lines in (text.split("\n") for text in self.report.rounds if not self.short):
                bullets = self._format_bullets([line.removeprefix("- ") for line in lines])
                yield "\n".join([f"### {escape_inline(title.lstrip('# '))}", "", *bullets])

    def _format_findings_table(self, column: str, rows: Sequence[Row]) -> list[str]:
        lines = [f"| Severity | Location | {column} | Suggested change |", "|---|---|---|---|"]
        for row in rows:
            issue = self._format_cell(row.issue) + (
                f"<br>_{warning}_" if (warning := format_row_caveat(row)) else ""
            )
            location = format_inline_code(row.location or "-")
            fix = self._format_cell(row.finding.fix or "") or "-"
            marker = format_row_marker("review-anvil-report", row)
            lines.append(f"| {row.finding.severity.title()} | {location} | {issue} | {fix} {marker} |")
        return lines if rows else []

    def _format_deferred_row(self, row: Row) -> str:
        location = f", {format_inline_code(row.location)}" if row.location else ""
        reason = self._format_cell(f"I set this aside because {row.reason.rstrip('.')}.")
        heading = f"- **{row.finding.severity.title()}**{location} — {self._format_cell(row.issue)}"
        return f"{heading}<br>{reason} {format_row_marker('review-anvil-report', row)}"

    def _format_feedback_item(self, item: Feedback) -> str:
        link = f" [link]({quote(item.url, safe=':/#?=')})" if item.url else ""
        id_suffix = f" ({format_inline_code(item.id)})" if item.id else ""
        hidden_marker = (
            f" {format_marker('review-anvil-earlier', id=item.id, status=item.status)}" if item.id else ""
        )
        text = escape_inline(truncate_text(item.text, _MAX_SHORT_CELL_LENGTH))
        return f"- **{item.status}** — {text}{link}{id_suffix}{hidden_marker}"
