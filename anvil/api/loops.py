"""The Python equivalent of `anvil loop`."""

from collections.abc import Callable, Collection
from typing import Literal, Unpack

from anvil.engine.model_config import ModelLike, normalize_models
from anvil.engine.records import Severity
from anvil.filesystem import PathLike
from anvil.fix_loop import api as loop_engine
from anvil.fix_loop.parameters import MODEL_ROLES, AdversarialMode
from anvil.fix_loop.records import Loop
from anvil.pipeline.options import InputSource, ReviewOptions
from anvil.pipeline.sync import run_blocking
from anvil.reporting.progress import select_progress_writer
from anvil.reporting.result import Review
lazy from anvil.publish.loop_publisher import PublishOptions, run_and_publish_loop


class LoopOptions(ReviewOptions, total=False):
    """The parameters of a loop and the settings of its reviews, as keyword arguments.

    A keyword overrides the same parameter in `args`, and None leaves it unset.
    """

    target: PathLike | None
    rounds: int | None
    max_rounds: int | None
    agents: int | str | None
    focus: str | None
    protocol: Literal["findings", "verdict"] | None
    request: PathLike | None
    commit_mode: Literal["per_fix", "none"] | None
    min_fix_severity: Severity | None
    allow_new_deps: bool | None
    verify_cmd: str | None
    verify_timeout: float | str | None
    verify_env: str | None
    reproduction: Literal["auto", "on", "off"] | None
    proof_runner: PathLike | None
    adversarial: Literal["auto", AdversarialMode] | None
    adversarial_rounds: int | None
    disagreement_policy: Literal["defer", "comment"] | None
    approve: Literal["allowed", "never"] | None
    reviewer_timeout: float | str | None
    report_path: PathLike | None
    fixer: ModelLike | None
    reproducer: ModelLike | None
    adversary: ModelLike | None
    advisor: ModelLike | None


def loop(
    args: str = "",
    *,
    preset: str | None = None,
    repo: PathLike | None = None,
    input: InputSource | None = None,
    resume: bool = True,
    progress: bool | Callable[[str], object] | None = None,
    post: bool = False,
    push: bool = False,
    clarity: bool | None = None,
    history: bool = True,
    suppress: Collection[str] = (),
    **options: Unpack[LoopOptions],
) -> Review[Loop]:
    """Review in rounds and, with `commit_mode="per_fix"`, fix, test and commit.

    Args:
        args: Parameters as free text, such as `"2 rounds, focus: races"`.
        preset: `engine`, `readonly`, `pr` or `improve-pr`. Without one, the loop is read-only by default.
        repo: The repository. By default, the current directory.
        input: A diff or a document to review in place of a target.
        resume: Whether to resume an unfinished loop that has the same parameters.
        progress: Whether to print progress messages, or a function that receives each. By default they
            are printed in a terminal or a notebook.
        post: Whether to post the report on the pull request.
        push: Whether the `improve-pr` preset pushes its fixes.
        clarity: Whether a model rewrites the findings for the report. By default it does if the report is
            written or posted.
        history: Whether to read the feedback that the pull request already has.
        suppress: The ids of previously reported findings to omit.
        **options: The loop's parameters, such as `rounds` and `agents`, and any setting.

    Returns:
        The result, with the loop's record as `loop`. A loop that fails is returned with the status `failed`.

    Raises:
        InputError: An argument, a setting or the target is invalid.
        AnvilError: Pushing or posting failed.

    Example:
        >>> import anvil
        >>> from anvil.lab.loops import example_project
        >>> _ = example_project("lending")
        >>> result = anvil.loop(repo="lending", model="checks", rounds=1, progress=False)
        >>> result.status, len(result.loop.rounds)
        ('complete', 1)
    """
    return run_blocking(
        aloop(
            args,
            preset=preset,
            repo=repo,
            input=input,
            resume=resume,
            progress=progress,
            post=post,
            push=push,
            clarity=clarity,
            history=history,
            suppress=suppress,
            **options,
        )
    )


async def aloop(
    args: str = "",
    *,
    preset: str | None = None,
    repo: PathLike | None = None,
    input: InputSource | None = None,
    resume: bool = True,
    progress: bool | Callable[[str], object] | None = None,
    post: bool = False,
    push: bool = False,
    clarity: bool | None = None,
    history: bool = True,
    suppress: Collection[str] = (),
    **options: Unpack[LoopOptions],
) -> Review[Loop]:
    """Run a loop in the current event loop. This is the asynchronous form of `anvil.loop`.

    Args:
        args: Parameters as free text, such as `"2 rounds, focus: races"`.
        preset: `engine`, `readonly`, `pr` or `improve-pr`.
        repo: The repository.
        input: A diff or a document to review in place of a target.
        resume: Whether to resume an unfinished loop.
        progress: Whether to print progress messages, or a function that receives each.
        post: Whether to post the report on the pull request.
        push: Whether the `improve-pr` preset pushes its fixes.
        clarity: Whether a model rewrites the findings for the report.
        history: Whether to read the feedback that the pull request already has.
        suppress: The ids of previously reported findings to omit.
        **options: The loop's parameters and any setting.

    Returns:
        The same result as `anvil.loop`.

    Raises:
        InputError: An argument, a setting or the target is invalid.
        AnvilError: Pushing or posting failed.

    Example:
        >>> import anvil, asyncio
        >>> from anvil.lab.loops import example_project
        >>> _ = example_project("lending")
        >>> asyncio.run(anvil.aloop(repo="lending", model="checks", progress=False)).status
        'complete'
    """
    suppressed_ids = [suppress] if isinstance(suppress, str) else suppress
    return await run_and_publish_loop(
        args,
        preset,
        repo,
        PublishOptions(
            post=post, push=push, rewrite=clarity, read_history=history, suppressed_ids=suppressed_ids
        ),
        {"input": input, "resume": resume, **normalize_models(options, MODEL_ROLES)},
        select_progress_writer(progress),
    )


def load_loop(
    id: str = "latest", *, repo: PathLike | None = None, **settings: Unpack[ReviewOptions]
) -> Review[Loop]:
    """Load a stored loop.

    Args:
        id: A prefix of the loop's id, or `latest`.
        repo: The repository whose store to read. By default, the current directory.
        **settings: The settings that locate the store: `store` and `config`.

    Returns:
        The result, without what was rewritten, pushed or posted. An unfinished loop is `interrupted`.

    Raises:
        InputError: The store has no loop, or `id` does not match exactly one.

    Example:
        >>> import anvil
        >>> from anvil.lab.loops import example_project
        >>> _ = example_project("lending")
        >>> result = anvil.loop(repo="lending", model="checks", progress=False)
        >>> anvil.load_loop(repo="lending").id == result.id
        True
    """
    return Review.from_loop(loop_engine.load_loop_outcome(id, repo=repo, **settings))
