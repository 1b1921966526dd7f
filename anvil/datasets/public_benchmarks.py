"""Two public data sets: Martian's code review benchmark, and Alibaba's AACR-Bench."""

import re
from contextlib import suppress
from pathlib import Path
from typing import Annotated

import polars as pl
from pydantic import BaseModel, Field

from anvil.datasets.cases import Case, CaseResult, Comment, Defect
from anvil.datasets.downloads import PinnedRepository
from anvil.engine.errors import InputError, suggest_name
from anvil.engine.records import CaseInsensitive, Severity
from anvil.engine.text import format_count
from anvil.filesystem import translate_file_errors
from anvil.sources.git import GitError, Repository, run_git

GITHUB = "https://github.com"
MARTIAN_JUDGES = {
    "opus": "anthropic_claude-opus-4-5-20251101",
    "sonnet": "anthropic_claude-sonnet-4-5-20250929",
    "gpt": "openai_gpt-5.2",
}
_PULL_REQUEST_PATTERN = r"^https://github\.com/(\w[\w.-]*/\w[\w.-]*)/pull/(\d+)/?$"
_Commit = Annotated[str, Field(pattern="^[0-9a-f]{40}$")]


def _url_to_case_id(url: str) -> str:
    return re.sub(_PULL_REQUEST_PATTERN, r"\1#\2", url)


class _GoldenComment(BaseModel):
    comment: str
    severity: Annotated[Severity, CaseInsensitive]


class _GoldenPullRequest(BaseModel):
    url: str
    comments: list[_GoldenComment]


class _TruePositive(BaseModel):
    golden_comment: str
    matched_candidate: str


class _FalsePositive(BaseModel):
    candidate: str


class _Evaluation(BaseModel):
    true_positives: list[_TruePositive]
    false_positives: list[_FalsePositive]


class _Candidate(BaseModel):
    text: str


def load_martian(
    data_dir: Path | None, judge: str
) -> tuple[list[Case], list[CaseResult], pl.DataFrame, list[str]]:
    """Load Martian's cases, the tools' comments as `judge` matched them, all judges' decisions, and notes."""
    judge_name = next(
        (
            short_name
            for short_name, full_name in MARTIAN_JUDGES.items()
            if judge.lower() in (short_name, full_name)
        ),
        None,
    )
    if judge_name is None:
        raise InputError(f"judge: Martian has no judge {judge!r}. {suggest_name(judge, MARTIAN_JUDGES)}")
    files = PinnedRepository.from_pin_file("martian", data_dir)
    cases = {
        pull_request.url: Case(
            id=_url_to_case_id(pull_request.url),
            defects=tuple(Defect(description=c.comment, severity=c.severity) for c in pull_request.comments),
        )
        for path in files.checksums
        if "golden_comments" in path
        for pull_request in files.read_validated_json(path, list[_GoldenPullRequest])
    }
    evaluations_by_judge = {
        short_name: files.read_validated_json(
            f"offline/results/{full_name}/evaluations.json", dict[str, dict[str, _Evaluation]]
        )
        for short_name, full_name in MARTIAN_JUDGES.items()
    }
    candidates = files.read_validated_json(
        f"offline/results/{MARTIAN_JUDGES[judge_name]}/candidates.json",
        dict[str, dict[str, list[_Candidate]]],
    )
    case_results = [
        CaseResult(
            tool,
            case.id,
            comments=_build_martian_comments(case, evaluation, candidates.get(url, {}).get(tool, [])),
        )
        for url, case in cases.items()
        for tool, evaluation in evaluations_by_judge[judge_name].get(url, {}).items()
    ]
    decisions = [
        (
            short_name,
            tool,
            case.id,
            0,
            index,
            any(
                true_positive.golden_comment == defect.description
                for true_positive in tool_evaluation.true_positives
            ),
        )
        for short_name, evaluations in evaluations_by_judge.items()
        for url, case in cases.items()
        for tool, tool_evaluation in evaluations.get(url, {}).items()
        for index, defect in enumerate(case.defects)
    ]
    credit = f"Martian's defects were curated by people, and matched to comments by its {judge_name} judge."
    frame = pl.DataFrame(decisions, ["judge", "reviewer", "case", "repeat", "defect", "found"], orient="row")
    return list(cases.values()), case_results, frame, [credit, *files.notes]


def _build_martian_comments(
    case: Case, evaluation: _Evaluation, candidates: list[_Candidate]
) -> list[Comment]:
    """As published, a comment may match several defects, and a displaced one is not counted."""
    defects_by_text: dict[str, list[int]] = {}
    for index, defect in enumerate(case.defects):
        for true_positive in evaluation.true_positives:
            if true_positive.golden_comment == defect.description:
                defects_by_text.setdefault(true_positive.matched_candidate, []).append(index)
    wrong = [false_positive.candidate for false_positive in evaluation.false_positives]
    displaced = {candidate.text for candidate in candidates} - {*defects_by_text, *wrong}
    # Sort by text, because the collection order would leak the labels.
    return [
        Comment(
            case=case.id,
            message=text,
            defects=tuple(defects_by_text.get(text, ())),
            counted=text not in displaced,
        )
        for text in sorted([*defects_by_text, *wrong, *displaced])
    ]


class _AacrComment(BaseModel):
    note: str
    path: str
    side: str
    source_model: str
    from_line: int
    to_line: int
    category: str


class _AacrSample(BaseModel):
    url: str = Field(alias="githubPrUrl", pattern=_PULL_REQUEST_PATTERN)
    source_commit: _Commit
    target_commit: _Commit
    comments: list[_AacrComment]


def load_aacr(
    data_dir: Path | None, clones: Path | None, fetch: bool
) -> tuple[list[Case], list[CaseResult], list[str]]:
    """Load AACR's cases (accepted comments are the defects), each source's comments, and notes."""
    if fetch and clones is None:
        raise InputError("fetch=True requires `clones`, a directory for the repositories.")
    files = PinnedRepository.from_pin_file("aacr", data_dir)
    pull_requests: dict[str, _AacrSample] = {}
    labelled_comments: dict[str, list[tuple[_AacrComment, bool]]] = {}
    for kind in ("positive", "negative"):
        for sample in files.read_validated_json(f"dataset/{kind}_samples.json", list[_AacrSample]):
            pull_requests[id := _url_to_case_id(sample.url)] = sample
            labelled_comments.setdefault(id, []).extend(
                (note, kind == "positive") for note in sample.comments
            )
    sources = sorted({note.source_model for items in labelled_comments.values() for note, _ in items})
    cases, case_results = [], []
    for id, sample in pull_requests.items():
        diff = None if clones is None else _get_pull_request_diff(clones, id.partition("#")[0], sample, fetch)
        if clones is not None and diff is None:
            continue
        defects: list[Defect] = []
        comments: dict[str, list[Comment]] = {source: [] for source in sources}
        # Sort and strip the text, because both the order and a trailing newline leak the label.
        for note, accepted in sorted(labelled_comments[id], key=lambda pair: pair[0].note.strip()):
            start, end = sorted(max(line, 1) for line in (note.from_line, note.to_line))
            location = {
                "path": note.path,
                "start": start,
                "end": end,
                "side": "old" if note.side == "left" else "new",
            }
            comment_fields = {"case": id, "message": note.note.strip(), "rule": note.category}
            defect_indices = [len(defects)] if accepted else []
            comments[note.source_model].append(
                Comment.model_validate({**location, **comment_fields, "defects": defect_indices})
            )
            if accepted:
                defects.append(Defect.model_validate({**location, "description": comment_fields["message"]}))
        cases.append(Case(id=id, input=None if diff is None else {"diff": diff}, defects=tuple(defects)))
        case_results += [
            CaseResult(source or "people", id, comments=items) for source, items in comments.items()
        ]
    if not cases:
        raise InputError(
            f"clones: no repository in {clones} has AACR's commits. Pass fetch=True to get them."
        )
    notes = [
        "AACR's comments were labelled by more than 80 engineers. Precision is the acceptance rate. Each "
        "accepted comment is credited to one source, so recall and F1 mostly measure how much a source said."
    ]
    if missing := len(pull_requests) - len(cases):
        notes.append(f"{format_count(missing, 'pull request')} left out, as no clone has their commits.")
    return cases, case_results, [*notes, *files.notes]


def _get_pull_request_diff(clones: Path, name: str, sample: _AacrSample, fetch: bool) -> str | None:
    """Return the diff from the merge base to the head. `source_commit` is the target branch's head."""
    commits = (sample.source_commit, sample.target_commit)
    clone_paths = (clones / name, clones / name.partition("/")[2])
    repositories = (
        r
        for clone_path in clone_paths
        if (r := Repository.find_containing(clone_path)) and r.root == clone_path.resolve()
    )
    clone = next(repositories, None)
    if fetch and not (clone and all(map(clone.resolve_commit, commits))):
        clone = _fetch_commits(clone, clone_paths[0], f"{GITHUB}/{name}", commits)
    if clone is None or not all(map(clone.resolve_commit, commits)):
        return None
    base = clone.read_output("merge-base", *commits, exit_codes=(0, 1))
    return clone.read_diff(base, sample.target_commit) if base else None


def _fetch_commits(
    clone: Repository | None, clone_path: Path, url: str, commits: tuple[str, str]
) -> Repository:
    if clone is None:
        with translate_file_errors(f"clones: {clone_path}", "Choose another directory."):
            clone_path.mkdir(parents=True, exist_ok=True)
        (clone := Repository(clone_path.resolve())).run_command("init", "--bare", "--quiet")
    # If GitHub no longer has a commit, its pull request is skipped and counted in the notes.
    refs = [f"{commit}:refs/aacr/{commit}" for commit in commits]
    with suppress(GitError):
        run_git(clone.root, "fetch", "--quiet", "--no-tags", url, *refs, config={})
    return clone
