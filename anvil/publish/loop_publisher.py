"""Running a loop on a pull request: reading its history first, then rewriting, pushing and posting."""

import asyncio
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from anvil.engine.errors import AnvilError, InputError, suggest_name
from anvil.engine.masking import mask_secrets
from anvil.engine.specs import CHECKS
from anvil.engine.text import truncate_text
from anvil.filesystem import PathLike
from anvil.fix_loop.api import LoopHooks, run_loop
from anvil.fix_loop.arguments import get_report_path, resolve_preset_name, split_locator
from anvil.fix_loop.outcome import LoopOutcome
from anvil.fix_loop.parameters import Parameters
from anvil.fix_loop.records import Loop, PullRequestContext
from anvil.fix_loop.state_machine import abort_loop
from anvil.models.session import ModelSession
from anvil.publish.history import build_feedback_history, compute_next_run_ordinal
from anvil.publish.pull_request_checkout import PullRequestCheckout
from anvil.publish.rewrite import rewrite_findings
from anvil.reporting.loop_report import build_original_rows, get_anvil_id, write_loop_report
from anvil.reporting.publication import RewriteResult
from anvil.reporting.result import Review
from anvil.sources.git import Repository
from anvil.sources.github_pull_requests import PullRequest, PullRequestInput, create_client
from anvil.sources.github_threads import read_conversation
from anvil.sources.review_input import ReviewInput
from anvil.store.store import Store, resolve_store_directory
lazy from anvil.publish.github_review import check_login, post_to_pull_request

_REPORT_FILE_NAME = "report.md"
_MAX_SCOPE_LENGTH = 4_000


@dataclass(frozen=True)
class PublishOptions:
    """What a loop reads from GitHub and sends to it."""

    post: bool
    push: bool
    rewrite: bool | None
    """Whether to run the clarity pass. If None, it runs when the report is written or posted."""
    read_history: bool
    suppressed_ids: Collection[str]


@dataclass
class _PublishingHooks(LoopHooks):
    repo: Path
    checkout: PullRequestCheckout | None
    options: PublishOptions
    rewrite_result: RewriteResult = field(default_factory=RewriteResult)

    async def load_context(self, loop: Loop, review_input: ReviewInput, repo: Path) -> PullRequestContext:
        pull_request = (
            review_input.pull_request
            if isinstance(review_input, PullRequestInput)
            else self.checkout and self.checkout.pull_request
        )
        if not pull_request:
            if self.options.post or self.options.suppressed_ids or loop.preset == "pr":
                raise InputError("No pull request was found at this commit. Name one: its URL, or 'PR #42'.")
            return PullRequestContext()
        if self.options.post:
            check_login(pull_request.url, repo)
        scope = truncate_text(
            mask_secrets(f"{pull_request.title}\n\n{pull_request.body}".strip()), _MAX_SCOPE_LENGTH
        )
        context = (
            await asyncio.to_thread(self._fetch_history, pull_request)
            if self.options.read_history
            else PullRequestContext()
        )
        return context.with_changes(scope=scope)

    def _fetch_history(self, pull_request: PullRequest) -> PullRequestContext:
        conversation = read_conversation(
            create_client(pull_request.locator.project, Repository.find_containing(self.repo)),
            pull_request.locator,
        )
        priors, suppressed_ids = (
            build_feedback_history(conversation, pull_request.author),
            self.options.suppressed_ids,
        )
        names = {name for prior in priors if (name := get_anvil_id(prior))}
        for name in set(suppressed_ids) - names:
            raise InputError(
                f"suppress: {pull_request.url} has no finding {name!r}. {suggest_name(name, names)}"
            )
        priors = tuple(
            p.with_changes(status="suppressed") if get_anvil_id(p) in suppressed_ids else p for p in priors
        )
        return PullRequestContext(run_ordinal=compute_next_run_ordinal(conversation), prior=priors)

    async def write_report(self, outcome: LoopOutcome, session: ModelSession | None) -> None:
        run, loop, path = outcome.to_run(), outcome.loop, outcome.loop.parameters.report_path
        models = list(dict.fromkeys(reviewer.model for reviewer in loop.seats if reviewer.model != CHECKS))
        should_rewrite = self.options.rewrite
        if should_rewrite is None:
            should_rewrite = bool(path or self.options.post)
        if session and models and should_rewrite:
            rows = [row for row in build_original_rows(run, loop) if row.state in ("active", "set-aside")]
            timeout = loop.parameters.get_reply_timeout(loop.place.changed_lines)
            self.rewrite_result = await rewrite_findings(rows, session, models, timeout)
        if path:
            write_loop_report(Path(path), run, loop, self.rewrite_result)

    def push_and_post(self, result: Review[Loop]) -> Review[Loop]:
        """Push, then post. A failed loop pushes nothing, and a loop with no round posts nothing."""
        checkout = self.checkout
        if self.options.push and checkout and result.status != "failed":
            head_commit = result.report.commit
            if head_commit and head_commit != checkout.pull_request.head:
                checkout.push_commit(head_commit)
                result = result.model_copy(update={"pushed": head_commit})
        if self.options.post and result.loop.rounds:
            posted = post_to_pull_request(
                result.report, checkout.pull_request.url if checkout else None, self.repo
            )
            result = result.model_copy(update={"posted": posted})
        return result


async def run_and_publish_loop(
    args: str,
    preset: str | None,
    repo: PathLike | None,
    publish_options: PublishOptions,
    loop_options: dict[str, Any],
    on_progress: Callable[[str], object],
) -> Review[Loop]:
    """Run a loop with `loop_options`, write its report, then push and post as `publish_options` request."""
    directory, name, checkout = Path(repo or "."), resolve_preset_name(preset), None
    if name in ("pr", "improve-pr") and not loop_options.get("report_path"):
        store = resolve_store_directory(directory, loop_options.get("store") and Path(loop_options["store"]))
        Store(store).close()  # Creating the store makes git ignore its directory, even if the loop fails.
        loop_options["report_path"] = str(store / _REPORT_FILE_NAME)
    try:
        if name == "improve-pr":
            if not publish_options.read_history:
                raise InputError(
                    "history: improve-pr needs the history, or it could undo the author's decisions. "
                    "Remove history=False or --no-history."
                )
            locator, args = split_locator(args)
            target = loop_options.get("target") or locator
            checkout = PullRequestCheckout.from_repository(
                Repository.require_containing(directory), target, require_remote=publish_options.push
            )
            loop_options["target"] = f"{checkout.base}...HEAD"
        elif publish_options.push:
            raise InputError("Only the improve-pr preset pushes. Use that preset, or remove `push`.")
    except AnvilError as error:
        if path := get_report_path(args, loop_options):
            _write_failure_report(path, error)
        raise
    publisher = _PublishingHooks(directory, checkout, publish_options)
    outcome = await run_loop(
        args, hooks=publisher, preset=preset, repo=repo, on_progress=on_progress, **loop_options
    )
    result = Review.from_loop(outcome)
    update = {"clarity": publisher.rewrite_result, "usage": result.usage + publisher.rewrite_result.usage}
    return await asyncio.to_thread(publisher.push_and_post, result.model_copy(update=update))


def _write_failure_report(path: PathLike, error: AnvilError) -> None:
    """Overwrite `path`, so that a previous report is not mistaken for that of a loop that never started."""
    loop = abort_loop(Loop.create_empty("the pull request", Parameters()), "failed", str(error))
    write_loop_report(Path(path), LoopOutcome(loop).to_run(), loop, RewriteResult())
