"""The Python equivalents of `anvil review`, `plan`, `anchor` and `submit`."""

from pathlib import Path
from typing import Unpack

from anvil.api.preview import PlanPreview
from anvil.engine.errors import InputError
from anvil.engine.records import Anchor
from anvil.engine.specs import CHECKS
from anvil.filesystem import PathLike
from anvil.models.messages import Prompt
from anvil.models.replay import write_recordings
from anvil.pipeline.executor import add_write_failure, execute_plan
from anvil.pipeline.external_findings import (
    SUBMITTED_REVIEWER,
    anchor_findings,
    build_external_verifier_prompt,
    build_submitted_pass,
    submit_findings,
)
from anvil.pipeline.options import FindingsSource, InputSource, ReviewOptions, VerdictsSource
from anvil.pipeline.setup import open_plan, open_session, open_store, open_user_settings
from anvil.pipeline.sync import run_blocking
from anvil.reporting.frames import get_column_types
from anvil.reporting.progress import show_progress_bar
from anvil.reporting.result import RecordList, Review


def review(
    target: PathLike | None = None,
    *,
    repo: PathLike | None = None,
    input: InputSource | None = None,
    repeat: int = 0,
    record: PathLike | None = None,
    progress: bool | None = None,
    **settings: Unpack[ReviewOptions],
) -> Review:
    """Review a target in a git repository, or an input, and store the run.

    The call blocks, and also works inside Jupyter's event loop. `areview` is the coroutine.

    Args:
        target: A commit, a range, a path, a pull request, `branch`, `staged` or `uncommitted`. The default
            is the checked-out pull request, or else the local change.
        repo: The git repository. The default is the working directory.
        input: What to review in place of `target`: a path, `-` for standard input, the text of a diff,
            a pack's payload or a frame, or a list of these.
        repeat: The sample number. Each number is requested and cached separately.
        record: A file to write the replies to, for the model `replay:FILE`.
        progress: Whether to display a progress bar. None decides automatically.
        **settings: Any setting. `model` is one spec or a list; its default, `checks`, needs no API key.

    Returns:
        The run. A failed model request is recorded in its `status` and `problems`, not raised.

    Raises:
        InputError: The target, the input, `record` or a setting is invalid.
        AnvilError: Git or GitHub failed while the target was read.

    Example:
        >>> import anvil
        >>> diff = "--- /dev/null\\n+++ b/a.py\\n@@ -0,0 +1 @@\\n+<<<<<<< HEAD\\n"
        >>> [finding.rule for finding in anvil.review(input=diff).kept]
        ['conflict-markers']
    """
    return run_blocking(
        areview(target, repo=repo, input=input, repeat=repeat, record=record, progress=progress, **settings)
    )


async def areview(
    target: PathLike | None = None,
    *,
    repo: PathLike | None = None,
    input: InputSource | None = None,
    repeat: int = 0,
    record: PathLike | None = None,
    progress: bool | None = None,
    **settings: Unpack[ReviewOptions],
) -> Review:
    """Run `review` as a coroutine.

    Args:
        target: A commit, range, path or pull request, as for `review`.
        repo: The git repository. The default is the working directory.
        input: A diff or document in place of `target`, as for `review`.
        repeat: The sample number. Each number is requested and cached separately.
        record: A file to write the replies to, for the model `replay:FILE`.
        progress: Whether to display a progress bar. None decides automatically.
        **settings: Any setting, such as `model` or `budget`.

    Returns:
        The run. A failed model request is recorded in its `status` and `problems`, not raised.

    Raises:
        InputError: The target, the input, `record` or a setting is invalid.
        AnvilError: Git or GitHub failed while the target was read.

    Example:
        >>> import asyncio, anvil
        >>> diff = "--- /dev/null\\n+++ b/a.py\\n@@ -0,0 +1 @@\\n+<<<<<<< HEAD\\n"
        >>> asyncio.run(anvil.areview(input=diff)).status
        'complete'
    """
    if record is not None and (Path(record).is_dir() or not Path(record).parent.is_dir()):
        raise InputError(f"record: {record} cannot be written. Name a file in a directory that exists.")
    review_plan = open_plan(target, repo, input, **settings)
    step_count = len(review_plan.bundles) * sum(model != CHECKS for model in review_plan.settings.models)
    async with open_session(repo, review_plan.settings) as session:
        session.recordings = None if record is None else []
        with show_progress_bar(step_count, "Reviewing", "bundle", progress) as advance:
            run = await execute_plan(review_plan, session, sample=str(repeat or ""), on_progress=advance)
        if record is not None:
            try:
                write_recordings(Path(record), session.recordings or ())
            except InputError as error:
                run = add_write_failure(run, f"The recording was not written. {error}")
    return Review.from_run(run)


def submit(
    target: PathLike | None = None,
    *,
    findings: FindingsSource,
    verdicts: VerdictsSource | None = None,
    repo: PathLike | None = None,
    input: InputSource | None = None,
    reviewer: str = SUBMITTED_REVIEWER,
    **settings: Unpack[ReviewOptions],
) -> Review:
    """Anchor, verify, decide and store the findings of an external reviewer.

    The call blocks, and also works inside Jupyter's event loop. `asubmit` is the coroutine.

    Args:
        target: A commit, range, path or pull request, as for `review`.
        findings: A reviewer's reply, its list of findings, a frame of findings, or a JSON file.
        verdicts: An external verifier's reply to `verifier_prompt`, or a JSON file. With neither
            `verdicts` nor a verifier model, no finding is verified.
        repo: The git repository. The default is the working directory.
        input: A diff or document in place of `target`, as for `review`.
        reviewer: The reviewer's name in the stored run.
        **settings: Any setting, such as `verifier` or `orientation`.

    Returns:
        The run. A malformed finding is recorded in its `problems`, and the others are processed.

    Raises:
        InputError: The target, the input, `findings` or a setting is invalid, or `verdicts` answers
            a different prompt.
        AnvilError: Git or GitHub failed while the target was read.

    Example:
        >>> import anvil
        >>> diff = "--- /dev/null\\n+++ b/a.py\\n@@ -0,0 +1 @@\\n+mean = total / n\\n"
        >>> finding = {"path": "a.py", "quote": "total / n", "severity": "high", "message": "n can be 0."}
        >>> len(anvil.submit(input=diff, findings=[finding], orientation="recall-first").kept)
        1
    """
    return run_blocking(
        asubmit(
            target,
            findings=findings,
            verdicts=verdicts,
            repo=repo,
            input=input,
            reviewer=reviewer,
            **settings,
        )
    )


async def asubmit(
    target: PathLike | None = None,
    *,
    findings: FindingsSource,
    verdicts: VerdictsSource | None = None,
    repo: PathLike | None = None,
    input: InputSource | None = None,
    reviewer: str = SUBMITTED_REVIEWER,
    **settings: Unpack[ReviewOptions],
) -> Review:
    """Run `submit` as a coroutine.

    Args:
        target: A commit, range, path or pull request, as for `review`.
        findings: A reviewer's reply, its list of findings, a frame of findings, or a JSON file.
        verdicts: An external verifier's reply to `verifier_prompt`, or a JSON file.
        repo: The git repository. The default is the working directory.
        input: A diff or document in place of `target`, as for `review`.
        reviewer: The reviewer's name in the stored run.
        **settings: Any setting, such as `verifier` or `orientation`.

    Returns:
        The run. A malformed finding is recorded in its `problems`, and the others are processed.

    Raises:
        InputError: The target, the input, `findings`, `verdicts` or a setting is invalid.
        AnvilError: Git or GitHub failed while the target was read.

    Example:
        >>> import asyncio, anvil
        >>> diff = "--- /dev/null\\n+++ b/a.py\\n@@ -0,0 +1 @@\\n+mean = total / n\\n"
        >>> finding = {"path": "a.py", "quote": "total / n", "severity": "high", "message": "n can be 0."}
        >>> asyncio.run(anvil.asubmit(input=diff, findings=[finding])).findings[0].verdict
        'not-verified'
    """
    review_plan = open_plan(target, repo, input, **settings)
    async with open_session(repo, review_plan.settings) as session:
        return Review.from_run(await submit_findings(review_plan, session, findings, reviewer, verdicts))


def plan(
    target: PathLike | None = None,
    *,
    repo: PathLike | None = None,
    input: InputSource | None = None,
    **settings: Unpack[ReviewOptions],
) -> PlanPreview:
    """Plan a review without calling a model or storing anything.

    Args:
        target: A commit, range, path or pull request, as for `review`.
        repo: The git repository. The default is the working directory.
        input: A diff or document in place of `target`, as for `review`.
        **settings: Any setting. `model` and `verifier` determine the estimated cost.

    Returns:
        The candidates, bundles, rules, prompts and estimated cost.

    Raises:
        InputError: The target, the input or a setting is invalid.
        AnvilError: Git or GitHub failed while the target was read.

    Example:
        >>> import anvil
        >>> diff = "--- /dev/null\\n+++ b/a.py\\n@@ -0,0 +1 @@\\n+mean = total / n\\n"
        >>> anvil.plan(input=diff).frame("candidates").select("path", "outcome").rows()
        [('a.py', 'admitted')]
    """
    return PlanPreview.from_plan(open_plan(target, repo, input, **settings))


def anchor(
    target: PathLike | None = None,
    *,
    findings: FindingsSource,
    repo: PathLike | None = None,
    input: InputSource | None = None,
    **settings: Unpack[ReviewOptions],
) -> RecordList[Anchor]:
    """Recompute the location of each finding without calling a model or storing anything.

    Args:
        target: A commit, range, path or pull request, as for `review`.
        findings: A reviewer's reply, its list of findings, a frame of findings, or a JSON file.
        repo: The git repository. The default is the working directory.
        input: A diff or document in place of `target`, as for `review`.
        **settings: Any setting, such as `domain` or `exclude`.

    Returns:
        One anchor per finding, in order. A malformed finding has an unanchored one.

    Raises:
        InputError: The target, the input, `findings` or a setting is invalid.
        AnvilError: Git or GitHub failed while the target was read.

    Example:
        >>> import anvil
        >>> diff = "--- /dev/null\\n+++ b/a.py\\n@@ -0,0 +1 @@\\n+mean = total / n\\n"
        >>> (anchor,) = anvil.anchor(input=diff, findings=[{"path": "a.py", "quote": "total / n"}])
        >>> anchor.status, anchor.start
        ('anchored', 1)
    """
    return RecordList(
        anchor_findings(open_plan(target, repo, input, **settings), findings), get_column_types(Anchor)
    )


def verifier_prompt(
    target: PathLike | None = None,
    *,
    findings: FindingsSource,
    repo: PathLike | None = None,
    input: InputSource | None = None,
    **settings: Unpack[ReviewOptions],
) -> Prompt | None:
    """Build the prompt for an external verifier, whose reply `submit` accepts as `verdicts`.

    Args:
        target: A commit, range, path or pull request, as for `review`.
        findings: A reviewer's reply, its list of findings, a frame of findings, or a JSON file.
        repo: The git repository. The default is the working directory.
        input: A diff or document in place of `target`, as for `review`.
        **settings: Any setting, such as `domain` or `exclude`.

    Returns:
        The prompt, or None if no finding is anchored.

    Raises:
        InputError: The target, the input, `findings` or a setting is invalid.
        AnvilError: Git or GitHub failed while the target was read.

    Example:
        >>> import anvil
        >>> diff = "--- /dev/null\\n+++ b/a.py\\n@@ -0,0 +1 @@\\n+mean = total / n\\n"
        >>> finding = {"path": "a.py", "quote": "total / n", "severity": "high", "message": "n can be 0."}
        >>> "n can be 0." in anvil.verifier_prompt(input=diff, findings=[finding]).user
        True
    """
    review_plan = open_plan(target, repo, input, **settings)
    return build_external_verifier_prompt(review_plan, build_submitted_pass(review_plan, findings))


def load_run(
    id: str = "latest", *, repo: PathLike | None = None, **settings: Unpack[ReviewOptions]
) -> Review:
    """Load a stored run.

    Args:
        id: The run's id, a prefix of it, or `latest`.
        repo: The repository whose store is read. The default is the working directory.
        **settings: `store` or `config`, to select another store.

    Returns:
        The run as it was stored.

    Raises:
        InputError: No run has this `id`, or a setting is invalid.

    Example:
        >>> import anvil
        >>> run = anvil.review(input={"diff": ""})
        >>> anvil.load_run().id == run.id
        True
    """
    with open_store(repo, open_user_settings(repo, **settings)) as store:
        return Review.from_run(store.load_run(id))
