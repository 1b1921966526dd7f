"""Importing other tools' findings from SARIF, JSON, JSON Lines or a table."""

from collections.abc import Container, Iterator, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

from anvil.datasets.cases import Case, CaseResult, Comment
from anvil.datasets.formats import Rows, read_rows
from anvil.engine.errors import InputError, suggest_name, validate_input
from anvil.engine.masking import mask_secrets
from anvil.engine.records import Anchor, Claim
from anvil.engine.text import format_count
from anvil.packs.context import Subject
from anvil.packs.loader import load_pack
from anvil.pipeline.anchoring import anchor_claim
from anvil.pipeline.setup import open_settings
from anvil.sources.files import read_json

_FIELD_ALIASES = {
    "case": ["case id"],
    "path": ["file", "filename", "file path", "location.path"],
    "start": ["start line", "start.line", "anchor.start", "location.row", "location.range.start.line"],
    "end": ["end line", "end.line", "anchor.end", "end_location.row", "location.range.end.line"],
    "line": ["line number", "location.lines.begin", "location.positions.begin.line"],
    "side": ["anchor.side"],
    "severity": ["level", "issue severity", "extra.severity"],
    "message": ["comment", "description", "body", "issue text", "extra.message"],
    "quote": ["snippet"],
    "rule": ["rule id", "check id", "check name", "test id", "symbol", "code.value", "code"],
    "confidence": [],
    "disposition": [],
}
"""Each field's names in anvil, GitHub, GitLab, reviewdog and common linters."""
_FINDING_LIST_KEYS = ("findings", "results", "diagnostics", "comments")
"""The keys under which a JSON object may list its findings."""
_VALUE_ALIASES = {
    "severity": {
        **dict.fromkeys(("blocker", "fatal"), "critical"),
        **dict.fromkeys(("error", "major"), "high"),
        "warning": "medium",
        **dict.fromkeys(("note", "info", "minor"), "low"),
        **dict.fromkeys(("none", "style"), "nit"),
    },
    "side": {"left": "old", "right": "new"},
}


def import_findings(tool: str, source: Any, cases: Sequence[Case]) -> list[CaseResult]:
    """Return one result per case.

    A finding's case is its `case` field, else its file's name, else the only case that has its path.
    """
    settings = open_settings()
    with_input = [case for case in cases if case.input is not None]
    packs = {domain: load_pack(domain, settings.packs) for domain in {case.domain for case in with_input}}
    plans = {case.id: case.create_plan(packs[case.domain], settings) for case in with_input}
    contexts = {case_id: plan.subject for case_id, plan in plans.items()}
    comments: dict[str, list[Comment]] = {case.id: [] for case in cases}
    cases_by_path: dict[str, list[str]] = {}
    for case in cases:
        paths = contexts[case.id].documents if case.id in contexts else {d.path for d in case.defects}
        for path in filter(None, paths):
            cases_by_path.setdefault(path, []).append(case.id)
    for stem, source_name, row in _iter_finding_rows(source):
        if not isinstance(row, dict):
            raise InputError(f"{source_name}: expected an object with a message, got {type(row).__name__}.")
        # An anvil run also lists deferred and dropped findings.
        if row.get("disposition", "kept") != "kept":
            continue
        values = _normalize_finding(row, cases_by_path)
        if "case" not in values:
            matching_cases = [stem] if stem in comments else cases_by_path.get(values.get("path", ""), [])
            if len(matching_cases := list(comments) if len(comments) == 1 else matching_cases) != 1:
                raise InputError(
                    f"{source_name}: {format_count(len(matching_cases), 'case has', 'cases have')} its "
                    "path, so which case is it about? Add `case`, or name the file after the case."
                )
            values["case"] = matching_cases[0]
        if row.get("quote") and (plan := plans.get(str(values["case"]))):
            # Mask the quote with the secrets of the case's input, so that it matches the masked text.
            values["quote"] = mask_secrets(row["quote"], set(plan.secrets))
        comment = validate_input(Comment, values, source_name)
        if comment.case not in comments:
            raise InputError(
                f"{source_name}: there is no case {comment.case!r}. {suggest_name(comment.case, comments)}"
            )
        if comment.case in contexts and comment.path:
            comment = comment.model_copy(update={"anchor": _anchor_comment(comment, contexts[comment.case])})
        comments[comment.case].append(comment)
    return [CaseResult(tool, case, comments=values) for case, values in comments.items()]


def _normalize_finding(row: dict[str, Any], paths: Container[str]) -> dict[str, Any]:
    values: dict[str, Any] = mask_secrets(
        {name: row[name] for name in _FIELD_ALIASES if row.get(name) is not None}
    )
    # Together with a start line, as on GitHub, `line` is the end line.
    if line := values.get("line"):
        values.setdefault("end" if "start" in values else "start", line)
    for name in values.keys() & _VALUE_ALIASES:
        values[name] = _VALUE_ALIASES[name].get(str(values[name]).lower(), values[name])
    if "path" in values:
        values["path"] = _strip_root_directory(str(values["path"]), paths)
    return values


def _iter_finding_rows(source: Any) -> Iterator[tuple[str | None, str, Any]]:
    if not isinstance(source, str | Path):
        yield from ((None, *row) for row in read_rows(source, _FIELD_ALIASES, ["message"]))
        return
    source = Path(source).expanduser()
    for file in sorted(source.glob("[!.]*")) if source.is_dir() else [source]:
        yield from ((file.stem.removesuffix(".sarif"), *row) for row in _read_finding_file(file))


def _read_finding_file(file: Path) -> Rows:
    if file.suffix.lower() not in (".sarif", ".json"):
        return read_rows(file, _FIELD_ALIASES, ["message"])
    if isinstance(data := read_json(file), dict):
        if "runs" in data:
            return _iter_sarif_findings(data, file)
        data = next((data[key] for key in _FINDING_LIST_KEYS if key in data), None)
    if not isinstance(data, list):
        raise InputError(f"{file}: it is neither SARIF nor a list of findings. Export one of those.")
    return ((f"{file}: {source_name}", row) for source_name, row in read_rows(data, _FIELD_ALIASES, []))


def _strip_root_directory(path: str, valid_paths: Container[str]) -> str:
    """Strip a tool's root directory from `path`: return the longest suffix that is in `valid_paths`."""
    parts = path.replace("\\", "/").split("/")
    has_root = parts[0] in ("", ".") or parts[0].endswith(":")
    suffixes = ("/".join(parts[start:]) for start in range(len(parts) if has_root else 1))
    return next((suffix for suffix in suffixes if suffix in valid_paths), path)


def _anchor_comment(comment: Comment, context: Subject) -> Anchor:
    """Anchor a comment by its quote, or else by its line numbers if the input contains those lines."""
    claim = Claim(path=comment.path or "", quote=comment.quote, line=comment.start, side=comment.side)
    if claim.quote:
        return anchor_claim(claim, context)
    if (document := context.documents.get(claim.path)) is None:
        return Anchor.refused("no-match", f"the input has no {claim.path}")
    side, start, end = claim.side or "new", comment.start, comment.end or comment.start
    if start is None or end is None:
        return Anchor(status="anchored", tier="declared-document", path=claim.path, locator={"fact": "path"})
    if not document.get_excerpt(side, start, end, 0):
        return Anchor.refused("no-match", f"the input does not show line {start} of {claim.path}")
    return Anchor(
        status="anchored", tier="declared-locator", path=claim.path, side=side, start=start, end=end
    )


def _iter_sarif_findings(log: Any, file: Path) -> Rows:
    """Yield the SARIF results that report a problem and are not suppressed."""
    source_name = str(file)
    try:
        for number, run in enumerate(log["runs"]):
            rules = {rule["id"]: rule for rule in run.get("tool", {}).get("driver", {}).get("rules") or ()}
            for index, result in enumerate(run.get("results") or ()):
                source_name = f"{file}: runs[{number}].results[{index}]"
                is_suppressed = any(
                    s.get("status", "accepted") == "accepted" for s in result.get("suppressions") or ()
                )
                is_absent = result.get("baselineState") == "absent"
                if result.get("kind", "fail") in ("fail", "review", "open") and not (
                    is_suppressed or is_absent
                ):
                    yield source_name, _sarif_result_to_row(result, run, rules)
    except (KeyError, IndexError, TypeError, AttributeError, ValueError) as error:
        raise InputError(f"{source_name}: not SARIF 2.1 ({type(error).__name__}: {error}).") from None


def _sarif_result_to_row(result: Any, run: Any, rules: dict[str, Any]) -> dict[str, Any]:
    name = result.get("ruleId") or result.get("rule", {}).get("id")
    rule, message = rules.get(name, {}), result["message"]
    text = message.get("text") or message.get("markdown") or rule["messageStrings"][message["id"]]["text"]
    for position, argument in enumerate(message.get("arguments", ())):
        text = text.replace(f"{{{position}}}", argument)
    location = (result.get("locations") or [{}])[0].get("physicalLocation", {})
    artifact, region = location.get("artifactLocation", {}), location.get("region", {})
    if "uri" not in artifact and "index" in artifact:
        artifact = run["artifacts"][artifact["index"]]["location"]
    uri, case = artifact.get("uri", ""), result.get("properties", {}).get("case")
    return {
        "path": unquote(urlsplit(uri).path if uri.startswith("file:") else uri) or None,
        "start": region.get("startLine"),
        "end": region.get("endLine"),
        "message": text,
        "rule": name,
        "severity": result.get("level") or rule.get("defaultConfiguration", {}).get("level", "warning"),
    } | ({"case": case} if case else {})
