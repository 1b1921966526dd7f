"""Running a loop from its arguments, with a report hook that is called on every exit path."""

from collections.abc import Callable
from contextlib import AsyncExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from anvil.engine.errors import AnvilError, InputError
from anvil.engine.masking import mask_secrets
from anvil.engine.run import Run
from anvil.engine.specs import CHECKS
from anvil.filesystem import PathLike
from anvil.fix_loop.arguments import get_report_path, parse_arguments
from anvil.fix_loop.checkout import lock_checkout, set_start_revision
from anvil.fix_loop.driver import LoopDriver
from anvil.fix_loop.fixer import Fixer
from anvil.fix_loop.initialization import (
    compute_resume_key,
    configure_reviewers,
    configure_target,
    find_resumable_loop,
    force_read_only,
    load_stored_loops,
    open_target,
)
from anvil.fix_loop.model_calls import get_role_models, read_templates
from anvil.fix_loop.outcome import LoopOutcome
from anvil.fix_loop.parameters import Parameters
from anvil.fix_loop.progress import format_round_summary
from anvil.fix_loop.records import Loop, PullRequestContext
from anvil.fix_loop.state_machine import abort_loop, get_next_step
from anvil.fix_loop.verification import detect_test_command
from anvil.fix_loop.worktree import Worktree
from anvil.models.session import ModelSession
from anvil.pipeline.executor import validate_models
from anvil.pipeline.setup import open_session, open_store, open_user_settings
from anvil.sources.git import Repository
from anvil.sources.review_input import ReviewInput
from anvil.sources.snapshot import GitTree
from anvil.store.store import Store
from anvil.store.transcripts import register_store

INTERRUPTED_MESSAGE = "The loop was interrupted before it finished. Run it again to resume."
UNTESTED_WARNING = "no test command was detected, so fixes are not tested — set verify_cmd"
NO_TEST_COMMAND_WARNING = (
    "no test command was detected, so nothing is committed — forcing commit_mode=none. "
    "Set verify_cmd, or `verify_cmd: none` to commit untested fixes"
)


class LoopHooks:
    """A caller's hooks, which supply the pull request's context and write the report."""

    async def load_context(self, loop: Loop, review_input: ReviewInput, repo: Path) -> PullRequestContext:
        """Return the context. It is called once, before any model call. An `AnvilError` fails the loop."""
        return PullRequestContext()

    async def write_report(self, outcome: LoopOutcome, session: ModelSession | None) -> None:
        """Write the report. It is called on every exit path, with a `session` only after a normal end.

        It is also called before each step, as if interrupted, so that SIGKILL leaves an accurate report.
        """


async def run_loop(
    args: str = "",
    *,
    hooks: LoopHooks,
    preset: str | None = None,
    repo: PathLike | None = None,
    input: Any = None,
    resume: bool = True,
    on_progress: Callable[[str], object] = lambda message: None,
    **options: Any,
) -> LoopOutcome:
    """Review in rounds and, with `commit_mode="per_fix"`, fix, test and commit.

    `args` is free text such as `"2 rounds, focus: races"`, and `options` are parameters and settings. An
    unfinished loop with the same parameters is resumed. A failure is returned with the status `failed`.
    """
    keywords = {name: options.pop(name) for name in Parameters.model_fields if name in options}
    parameters = Parameters(report_path=get_report_path(args, keywords))
    if parameters.report_path and Path(parameters.report_path).is_dir():
        raise InputError(f"report_path: {parameters.report_path} is a directory. Name a file.")
    execution = _LoopExecution(Loop.create_empty("the target", parameters), hooks, on_progress)
    async with AsyncExitStack() as stack:
        try:
            driver = await execution.create_driver(
                stack, args, preset, keywords, Path(repo) if repo else None, input, options, resume
            )
            await driver.run_steps(execution.write_interim_report)
        except BaseException as error:
            # Only a failure is final. After bad input or an interrupt the checkpoint remains resumable.
            is_terminal_failure = isinstance(error, AnvilError) and not isinstance(error, InputError)
            if not isinstance(error, Exception):
                outcome = execution.build_outcome(
                    abort_loop(execution.loop, "interrupted", INTERRUPTED_MESSAGE)
                )
            else:
                stage = (
                    f"in round {len(execution.loop.rounds)}"
                    if execution.loop.rounds
                    else "before its first round"
                )
                outcome = execution.build_outcome(
                    abort_loop(execution.loop, "failed", mask_secrets(f"The loop failed {stage}: {error}"))
                )
            if is_terminal_failure and execution.driver:
                execution.driver.loop = outcome.loop
                execution.driver.save_checkpoint()
            await execution.write_final_report(outcome, None, suppress_errors=not is_terminal_failure)
            if not is_terminal_failure:
                raise
        else:
            outcome = execution.build_outcome(execution.loop)
            with driver.create_call_scope("done").activate():
                await execution.write_final_report(
                    outcome, None if outcome.loop.status == "failed" else driver.session
                )
    return outcome


def load_loop_outcome(id: str = "latest", *, repo: PathLike | None = None, **settings: Any) -> LoopOutcome:
    """Load the stored loop whose id starts with `id`, with the review of its last round."""
    with open_store(repo, open_user_settings(repo, **settings)) as store:
        loop = _find_loops(store, id)[-1]
        register_store(loop.id, store)
        return LoopOutcome(loop, store.load_run(loop.rounds[-1].run) if loop.rounds else None)


def load_loops(id: str = "all", *, repo: PathLike | None = None) -> list[Loop]:
    """Load loop records, oldest first. `id` is `all`, `latest` or a prefix of one loop's id."""
    with open_store(repo, open_user_settings(repo)) as store:
        return _find_loops(store, id)


def _find_loops(store: Store, id: str) -> list[Loop]:
    loops = load_stored_loops(store)
    if not loops:
        raise InputError(f"The store in {store.directory} has no loop. Run one with `anvil loop`.")
    matches = {"all": loops, "latest": loops[-1:]}.get(id) or [
        loop for loop in loops if loop.id.startswith(id)
    ]
    if len(matches) != 1 and id != "all":
        recent = ", ".join(loop.id[:12] for loop in loops[-5:])
        raise InputError(f"id: {len(matches) or 'no'} stored loops match {id!r}. The latest are {recent}.")
    return [
        loop if get_next_step(loop) == "done" else abort_loop(loop, "interrupted", INTERRUPTED_MESSAGE)
        for loop in matches
    ]


@dataclass
class _LoopExecution:
    """The current state of a loop, from which a report can be written after any error."""

    initial_loop: Loop
    hooks: LoopHooks
    on_progress: Callable[[str], object]
    driver: LoopDriver | None = None

    @property
    def loop(self) -> Loop:
        return self.driver.loop if self.driver else self.initial_loop

    async def create_driver(
        self,
        stack: AsyncExitStack,
        args: str,
        preset: str | None,
        keywords: dict[str, Any],
        repo: Path | None,
        input: Any,
        options: dict[str, Any],
        resume: bool,
    ) -> LoopDriver:
        """Validate everything that needs no model call, and build the driver for a new or resumed loop."""
        arguments, directory = parse_arguments(args, preset, keywords), repo or Path()
        repository = Repository.find_containing(directory)
        self.initial_loop = self.initial_loop.with_changes(
            preset=arguments.preset, parameters=Parameters(report_path=arguments.parameters.report_path)
        )
        pack, review_input, settings, settings_notes = open_target(arguments.parameters, repo, input, options)
        self.initial_loop, settings = configure_reviewers(self.initial_loop, arguments, settings, directory)
        templates = read_templates(settings)
        self.initial_loop, plan = configure_target(
            self.initial_loop, arguments, pack, review_input, settings, directory, input
        )
        warnings = (*self.initial_loop.warnings, *settings_notes)
        loop, command = self.initial_loop.with_changes(warnings=warnings), arguments.parameters.verify_cmd
        if loop.parameters.applies_fixes and repository:
            stack.enter_context(lock_checkout(repository))
            target = set_start_revision(repository, plan.review_input, loop.place)
            command = command or detect_test_command(repository.root, GitTree(repository, target.start))
            if command is None and target.delivery == "commits":
                loop = force_read_only(loop, arguments).with_changes(
                    warnings=(*loop.warnings, NO_TEST_COMMAND_WARNING)
                )
            else:
                loop = loop.with_changes(
                    place=target, warnings=(*loop.warnings, *([] if command else [UNTESTED_WARNING]))
                )
            command = None if (command or "").lower() == "none" else command
            loop = loop.with_changes(verify_cmd=mask_secrets(command))
        session = await stack.enter_async_context(open_session(repo, settings))
        models = [model for model in settings.models if model != CHECKS]
        roles = [settings.verifier_spec, *get_role_models(loop, settings).values()]
        validate_models(
            plan, session, plan.build_provenance(settings.models, settings.verifier_spec), [*models, *roles]
        )
        context = await self.hooks.load_context(loop, plan.review_input, directory)
        context = PullRequestContext.model_validate(mask_secrets(context.model_dump()))
        if (context.run_ordinal or 0) < 1:
            context = context.with_changes(run_ordinal=None)
        key = compute_resume_key(loop.parameters, settings, context, templates)
        stored = load_stored_loops(session.store)
        loop = loop.with_changes(context=context, key=key)
        loop = self.initial_loop = (resume and find_resumable_loop(loop, stored)) or loop
        register_store(loop.id, session.store)
        for warning in loop.warnings:
            self.on_progress(f"warning: {warning}")
        if loop.rounds:
            self.on_progress(f"Resuming loop {loop.id[:12]} in round {len(loop.rounds)}.")
        loop_directory = (session.store.directory or directory).resolve() / "loops" / loop.id[:12]
        fixer = None
        if loop.parameters.applies_fixes and repository:
            variables = (loop.parameters.verify_env or "").replace(",", " ").split()
            worktree = stack.enter_context(
                Worktree.create_temporary(repository, loop.place, command or "", variables)
            )
            fixer = Fixer(worktree, command, loop_directory)
        previous_loops = [other for other in stored if other.ending and other.place.name == loop.place.name]
        deferred = [item for other in previous_loops[-1:] for item in other.items if item.state == "deferred"]
        root = repository.root if repository else None
        self.driver = LoopDriver(
            loop, plan, session, templates, loop_directory, root, fixer, deferred, self.on_progress
        )
        return self.driver

    def build_outcome(self, loop: Loop) -> LoopOutcome:
        last_run: Run | None = (
            self.driver.session.store.load_run(loop.rounds[-1].run) if self.driver and loop.rounds else None
        )
        return LoopOutcome(loop, last_run)

    async def write_interim_report(self) -> None:
        if self.loop.parameters.report_path:
            await self.hooks.write_report(
                self.build_outcome(abort_loop(self.loop, "interrupted", INTERRUPTED_MESSAGE)), None
            )

    async def write_final_report(
        self, outcome: LoopOutcome, session: ModelSession | None, *, suppress_errors: bool = False
    ) -> None:
        """Emit the last round's summary and write the report.

        `suppress_errors` keeps an earlier error visible.
        """
        for round in outcome.loop.rounds[-1:]:
            self.on_progress(format_round_summary(outcome.loop, round))
        try:
            await self.hooks.write_report(outcome, session)
        except InputError:
            if not suppress_errors:
                raise
