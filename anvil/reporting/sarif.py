"""The report as SARIF 2.1.0."""

import gzip
import json
import re
from collections import Counter
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any
from urllib.parse import quote

from anvil.engine.records import SEVERITIES, hash_json
from anvil.engine.text import escape_control_characters, format_count
from anvil.reporting.escaping import unescape_markdown
from anvil.reporting.markdown import format_report_summary, format_row_caveat
from anvil.reporting.report import Report, Row
from anvil.reporting.summary import CHECKS_ONLY

_SCHEMA = "https://docs.oasis-open.org/sarif/sarif/v2.1.0/errata01/os/schemas/sarif-schema-2.1.0.json"
_LEVELS = frozendict(
    {"critical": "error", "high": "error", "medium": "warning", "low": "note", "nit": "note"}
)
_PROJECT_ROOT_LOCATION = {"artifactLocation": {"uri": "."}}
"""The project root. GitHub rejects a log in which any result has no physical location."""
MAX_RESULTS = 25_000
MAX_GZIP_BYTES = 10_000_000
"""GitHub rejects a log that exceeds either limit."""


def build_sarif_log(report: Report) -> dict[str, Any]:
    """Build the log, omitting the least severe results if it would exceed GitHub's limits."""
    has_uncommitted_fixes = any(
        commit is None for commit, _ in report.changes
    )  # The files still have those defects.
    rows = [row for row in report.rows if row.state != "fixed" or has_uncommitted_fixes]
    ranked = sorted(rows, key=lambda row: (not _is_failure(row), SEVERITIES.index(row.finding.severity)))
    row_count = min(len(rows), MAX_RESULTS)
    while True:
        log = _build_log(report, ranked[:row_count], omitted_count=len(rows) - row_count)
        data = json.dumps(log).encode()
        if not row_count or len(data) <= MAX_GZIP_BYTES or len(gzip.compress(data, 6)) <= MAX_GZIP_BYTES:
            return log
        row_count = row_count * 3 // 4


def _build_log(report: Report, rows: Sequence[Row], omitted_count: int) -> dict[str, Any]:
    rules = {
        name: index for index, name in enumerate(dict.fromkeys(_get_rule_id(report, row) for row in rows))
    }
    warnings = [CHECKS_ONLY] * report.is_checks_only + report.format_unread()
    if omitted_count:
        omitted = format_count(omitted_count, "result")
        warnings.append(f"GitHub's limits leave no room for {omitted}. `--format json` has them all.")
    notices = [("error", text) for text in (*filter(None, [report.failure]), *report.gaps)]
    notices += [("warning", text) for text in warnings]
    notices += [("note", text) for text in report.notes]
    results = [
        {
            **_build_result(report, row),
            "ruleIndex": rules[_get_rule_id(report, row)],
            "partialFingerprints": {"primaryLocationLineHash": line_hash, "anvilFinding/v1": row.finding.id},
        }
        for row, line_hash in zip(rows, _compute_line_hashes(report, rows), strict=True)
    ]
    run = {
        "tool": {
            "driver": {
                "name": "anvil",
                "semanticVersion": version("anvil-review"),
                "rules": [_describe_rule(name) for name in rules],
            }
        },
        "invocations": [
            {
                "executionSuccessful": report.status == "complete",
                "toolExecutionNotifications": [
                    {"level": lv, "message": _build_message(t)} for lv, t in notices
                ],
            }
        ],
        "results": results,
        "properties": {
            "headline": unescape_markdown(format_report_summary(report).replace("**", "")),
            "status": report.status,
            "commit": report.commit,
            "unread": [file.model_dump() for file in report.unread],
            **dict(report.context),
        },
    }
    if report.status == "failed" and not rows:
        del run["results"]  # In SARIF an empty list means that the analysis ran and found nothing.
    return {"$schema": _SCHEMA, "version": "2.1.0", "runs": [run]}


def _get_rule_id(report: Report, row: Row) -> str:
    """Return the rule id. A reviewer may cite any text, so anything but a valid rule name is `general`."""
    name = row.finding.rule or ""
    return f"{report.domain}/{name if re.fullmatch('[a-z0-9-]{1,80}', name) else 'general'}"


def _describe_rule(rule_id: str) -> dict[str, Any]:
    """GitHub requires both descriptions and the help text. It shows the short one as the alert's title."""
    domain, _, name = rule_id.rpartition("/")
    is_general = name == "general"
    title = f"{domain} finding" if is_general else name
    source = "that cite no rule" if is_general else f"under the rule {name}"
    return {
        "id": rule_id,
        "shortDescription": {"text": title.replace("-", " ").capitalize()},
        "fullDescription": {"text": f"Findings of anvil's {domain} review {source}."},
        "help": {"text": "The alert's message describes the defect and any suggested change."},
    }


def _compute_line_hashes(report: Report, rows: Sequence[Row]) -> list[str]:
    """The fingerprints by which GitHub tracks alerts: `HASH:OCCURRENCE` for each of `rows`.

    The hash covers the quoted code, so it survives a reworded message and a shift of line numbers.
    """
    occurrences: Counter[str] = Counter()
    hashes = [""] * len(rows)
    for index, row in sorted(enumerate(rows), key=lambda pair: (pair[1].lines or (0, 0), pair[1].finding.id)):
        finding = row.finding
        code = "".join("".join(line.text.split()) for line in finding.excerpt if line.quoted)
        content_hash = hash_json(
            _get_rule_id(report, row), finding.anchor.path, code or finding.anchor.fact or finding.id
        )
        occurrences[content_hash] += 1
        hashes[index] = f"{content_hash}:{occurrences[content_hash]}"
    return hashes


def _is_failure(row: Row) -> bool:
    return row.state in ("active", "fixed") or row.unfixed


def _build_message(text: str) -> dict[str, str]:
    """Build a plain-text message, escaping `[a](b)` and `{0}`, which are links and placeholders in SARIF."""
    text = re.sub(r"\{\d+\}", r"{\g<0>}", escape_control_characters(text))
    return {"text": re.sub(r"[\\\[\]]", r"\\\g<0>", text) if "](" in text else text}


def _build_result(report: Report, row: Row) -> dict[str, Any]:
    finding, is_failure = row.finding, _is_failure(row)
    reason = row.reason.rstrip(".")
    state_notes = {"active": format_row_caveat(row), "fixed": f"It is {reason}."}
    parts = [row.issue, state_notes.get(row.state, f"Set aside because {reason}.")]
    if finding.anchor.side == "old" and row.lines:
        parts.append(f"It concerns deleted lines: {row.location}.")
    if finding.fix:
        parts.append(f"Suggested change: {finding.fix}")
    return {
        "ruleId": _get_rule_id(report, row),
        "kind": "fail" if is_failure else "review",
        "level": _LEVELS[finding.severity] if is_failure else "none",
        "message": _build_message("\n".join(filter(None, parts))),
        "locations": [_build_location(report, row)],
        "properties": {
            "id": row.id,
            "state": row.state,
            **finding.model_dump(mode="json", include={"severity", "verdict", "veto", "reviewers"}),
            "anchor": finding.anchor.model_dump(mode="json", include={"status", "tier", "side", "locator"}),
        },
    }


def _build_location(report: Report, row: Row) -> dict[str, Any]:
    """Return a file region if there is one, and otherwise the record's path within the input."""
    anchor = row.finding.anchor
    if anchor.path is None:
        return {
            "physicalLocation": _PROJECT_ROOT_LOCATION,
            "message": {"text": "Unanchored: it has no known location."},
        }
    if not row.in_file:
        is_file = report.diff is None and Path(report.target).suffix
        return {
            "physicalLocation": {"artifactLocation": {"uri": _path_to_uri(report.target)}}
            if is_file
            else _PROJECT_ROOT_LOCATION,
            "logicalLocations": [{"fullyQualifiedName": anchor.path}],
        }
    physical: dict[str, Any] = {"artifactLocation": {"uri": _path_to_uri(anchor.path)}}
    if row.lines and anchor.side != "old":  # A deleted line's number would point at other code.
        physical["region"] = dict(zip(("startLine", "endLine"), row.lines, strict=True))
    return {"physicalLocation": physical}


def _path_to_uri(path: str) -> str:
    file = Path(path)
    return file.as_uri() if file.is_absolute() else quote(file.as_posix(), errors="replace")
