"""One attempt at one fix plan: request edits, check the limits, run the tests, retry once, and commit."""

import re
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from anvil.engine.encoding import decode_text
from anvil.engine.errors import AnvilError, InputError
from anvil.engine.gate import Gate, Globs
from anvil.engine.masking import contains_mask, mask_secrets
from anvil.engine.replies import MalformedReplyError, parse_reply_as
from anvil.engine.schema import build_compact_schema
from anvil.engine.text import truncate_to_line, wrap_in_code_fence
from anvil.fix_loop.checkout import list_uncommitted_paths
from anvil.fix_loop.edits import EditableFile, Fix, FixerReply, apply_fix
from anvil.fix_loop.fix_limits import find_imported_packages, find_required_packages, get_max_added_lines
from anvil.fix_loop.fix_plans import format_commit_subject
from anvil.fix_loop.git_commands import find_filtered_paths, is_ignored_path
from anvil.fix_loop.model_calls import MODEL_CALL_ERRORS, ModelCallContext
from anvil.fix_loop.original_tests import changes_inline_test, select_other_files, select_test_files
from anvil.fix_loop.records import DeferralCause, FixPlan, TrackedFinding, VerificationStatus
from anvil.fix_loop.state_machine import AcceptedFix, RejectedFix
from anvil.fix_loop.verification import TEST_FILE_GLOBS, VerificationResult, read_text, run_tests
from anvil.fix_loop.withheld_inputs import find_referenced_paths, is_dotenv_path
from anvil.fix_loop.worktree import Worktree
from anvil.fix_loop.worktree_runner import CommitError
from anvil.models.messages import Prompt
from anvil.packs.context import Workspace
from anvil.pipeline.planning import make_plan
from anvil.sources.snapshot import GitTree

_MAX_FILE_CHARS = 40_000
_CONTEXT_LINES = 150
_MAX_OUTPUT_CHARS = 6000


class FixRejectedError(Exception):
    """A gate rejected the fix."""

    def __init__(self, cause: DeferralCause, reason: str) -> None:
        self.rejection = RejectedFix(cause, reason)


@dataclass
class Fixer:
    """Makes, tests and commits the fixes of one loop."""

    worktree: Worktree
    command: str | None
    patch_directory: Path
    """The directory for saved patches."""
    results_by_tree: dict[str, VerificationResult] = field(default_factory=dict)
    """The test result of each tree, by tree id. One fix's result is the next fix's baseline."""
    reruns: dict[tuple[str, ...], VerificationResult] = field(default_factory=dict)
    """The results of repeated runs, by revision and placeholder variables."""

    async def attempt_fix(self, calls: ModelCallContext, plan: FixPlan) -> AcceptedFix | RejectedFix:
        """Attempt `plan`. The worktree is left at the new revision if accepted, otherwise at the old one."""
        head_revision = calls.loop.place.tip
        try:
            accepted = await self._make_verified_fix(calls, plan)
            self.worktree.export_objects(head_revision, accepted.head_revision)
            head_revision = accepted.head_revision
            return accepted
        except FixRejectedError as error:
            return error.rejection
        finally:
            self.worktree.reset_to(head_revision)

    async def _make_verified_fix(self, calls: ModelCallContext, plan: FixPlan) -> AcceptedFix:
        loop, old = calls.loop, calls.loop.place.tip
        items = [item for item in loop.items if item.id in plan.items]
        if "deletion" in plan.risks and self.command is None:
            raise FixRejectedError(
                "failed verification", "a deletion needs a test run, and there is no verify_cmd"
            )
        self._check_no_uncommitted_changes(calls, [items[0].finding.path])
        baseline = await self._run_tests_cached(calls, old)
        if baseline and baseline.status in (None, 126, 127):
            cause = truncate_to_line(baseline.output[-300:]) if baseline.status else "it timed out"
            raise InputError(
                f"verify_cmd: `{loop.verify_cmd}` cannot run on a fresh checkout ({cause}). "
                "Set a command that can."
            )
        if baseline and baseline.status and not baseline.passed_count and "deletion" in plan.risks:
            raise FixRejectedError(
                "failed verification", "a deletion needs a test run, and no test passes as it is"
            )
        await self._check_no_withheld_input(calls)
        subject, tree = await self._request_and_apply_edits(calls, plan, items, old)
        result = await self._run_tests_cached(calls, tree)
        if baseline and result and (new_failures := result.find_new_failures(baseline)):
            if "deletion" in plan.risks:
                raise FixRejectedError(
                    "failed verification", f"the code is still needed — {_format_short_list(new_failures)}"
                )
            try:
                _, tree = await self._request_and_apply_edits(calls, plan, items, tree, result.output)
            except FixRejectedError:
                raise _create_regression_error(new_failures) from None
        await self._check_no_regression(calls, tree, baseline)
        if not self.worktree.list_changed_paths(old, tree):
            raise FixRejectedError("failed verification", "its fix broke the tests, and was taken back")
        await self._check_original_tests(calls, items[0].finding.path, old, tree)
        self.worktree.reset_to(tree)
        subject = format_commit_subject(subject, items[0].finding)
        head_revision = (
            await self._commit_fix(calls, plan, subject, tree) if loop.place.delivery == "commits" else tree
        )
        await self._check_no_regression(
            calls, head_revision, baseline
        )  # A hook may have rewritten what was tested.
        await self._check_original_tests(calls, items[0].finding.path, old, head_revision)
        self._check_no_uncommitted_changes(
            calls, paths := self.worktree.list_changed_paths(old, head_revision)
        )
        return AcceptedFix(
            subject,
            head_revision,
            tuple(paths),
            self._get_verification_status(calls, await self._run_tests_cached(calls, head_revision)),
        )

    def _get_verification_status(
        self, calls: ModelCallContext, result: VerificationResult | None
    ) -> VerificationStatus:
        if result is None:
            return "skipped" if calls.loop.parameters.verify_cmd else "none detected"
        return "pre-existing failures" if result.status else "passed"

    async def _run_tests_cached(self, calls: ModelCallContext, revision: str) -> VerificationResult | None:
        if self.command is None:
            return None
        tree = self.worktree.repository.read_output("rev-parse", f"{revision}^{{tree}}")
        if tree not in self.results_by_tree:
            self.worktree.reset_to(revision)
            timeout = calls.loop.parameters.verify_timeout
            self.results_by_tree[tree] = await run_tests(self.command, self.worktree, timeout)
            self.worktree.reset_to(revision)
        return self.results_by_tree[tree]

    async def _rerun_tests(
        self, calls: ModelCallContext, revision: str, *placeholder_variables: str
    ) -> VerificationResult:
        assert self.command is not None
        if (key := (revision, *placeholder_variables)) not in self.reruns:
            self.worktree.reset_to(revision)
            timeout = calls.loop.parameters.verify_timeout
            self.reruns[key] = await run_tests(self.command, self.worktree, timeout, placeholder_variables)
            self.worktree.reset_to(calls.loop.place.tip)
        return self.reruns[key]

    async def _has_stable_errors(self, calls: ModelCallContext, revision: str) -> bool:
        """Return whether two runs of `revision` print the same errors, which a timestamp would prevent."""
        result = await self._run_tests_cached(calls, revision)
        return bool(result and result.error_lines == (await self._rerun_tests(calls, revision)).error_lines)

    async def _check_no_withheld_input(self, calls: ModelCallContext) -> None:
        """Raise `FixRejectedError` if a test fails or is skipped for lack of a withheld variable or file."""
        runner, start = self.worktree.runner, calls.loop.place.start
        baseline = await self._run_tests_cached(calls, start)
        if baseline is None or not (baseline.status or baseline.skipped_count):
            return
        errors = "\n".join(baseline.error_lines)
        if variables := runner.find_withheld_variables(errors):
            # Dummy values show whether the result depends on the variables, and disclose none of them.
            probe = await self._rerun_tests(calls, start, *variables)
            failing_variables = [name for name in variables if re.search(rf"\b{re.escape(name)}\b", errors)]
            if (
                failing_variables
                or probe.passed_count > baseline.passed_count
                or probe.skipped_count < baseline.skipped_count
                or baseline.failures - probe.failures
                or (baseline.status and not probe.status)
                or (baseline.error_lines - probe.error_lines and await self._has_stable_errors(calls, start))
            ):
                raise FixRejectedError(
                    "failed verification",
                    f"tests fail or are skipped without {', '.join(failing_variables or variables)}, "
                    "which anvil withholds; export what they need and add it to verify_env, "
                    "or deselect them in verify_cmd",
                )
        missing_paths = [p for p in runner.withheld_paths if not (self.worktree.directory / p).exists()]
        paths = {
            path
            for path in missing_paths
            if re.search(rf"""['"/]{re.escape(path.rstrip("/"))}['"/]""", errors)
        }
        other_paths = [path for path in missing_paths if not is_dotenv_path(path)]
        if paths := paths or find_referenced_paths(
            self.worktree.repository, start, other_paths, TEST_FILE_GLOBS
        ):
            raise FixRejectedError(
                "failed verification",
                f"tests fail or are skipped, and use {_format_short_list(sorted(paths))}, which anvil does "
                "not copy; commit it, or create it in verify_cmd",
            )

    async def _check_no_regression(
        self, calls: ModelCallContext, revision: str, baseline: VerificationResult | None
    ) -> None:
        """Raise `FixRejectedError` if the tests of `revision` regress, do not start or all fail."""
        result = await self._run_tests_cached(calls, revision)
        if baseline and result and (new_failures := result.find_new_failures(baseline)):
            raise _create_regression_error(new_failures)
        if result and result.startup_error:
            description = (
                f"the tests do not start in a fresh checkout ({truncate_to_line(result.startup_error, 200)})"
            )
            raise FixRejectedError(
                "failed verification", f"{description}; set a verify_cmd that does, or none"
            )
        if result and not result.has_passing_tests:
            reason = f"verify_cmd exits with status {result.status} and reports no passing test"
            raise FixRejectedError("failed verification", f"{reason}, so the fix is untested")
        if (
            baseline
            and result
            and result.failures
            and (new_errors := result.error_lines - baseline.error_lines)
            and await self._has_stable_errors(calls, calls.loop.place.tip)
        ):
            details = _format_short_list(sorted(new_errors))
            raise FixRejectedError(
                "failed verification", f"its fix changes how an already failing test fails ({details})"
            )

    async def _check_original_tests(
        self, calls: ModelCallContext, finding_path: str, old: str, new: str
    ) -> None:
        """Raise `FixRejectedError` unless `new` passes the tests as they were when the loop started."""
        if self.command is None:
            return
        worktree, start = self.worktree, calls.loop.place.start
        start_files, new_files = (
            GitTree(worktree.repository, start),
            GitTree(worktree.repository, new),
        )
        changed_paths = worktree.list_changed_paths(start, new)
        for path in changed_paths:
            if changes_inline_test(path, start_files, new_files):
                raise FixRejectedError(
                    "failed verification", f"its fix edits or deletes a test inside {path}"
                )
        test_sets = select_test_files(changed_paths, start_files, new_files, self.command)
        fix_paths = worktree.list_changed_paths(old, new)
        other_sets = select_other_files(finding_path, fix_paths, changed_paths, start_files, new_files)
        for paths in (*test_sets, *other_sets):
            old_paths = sorted(set(paths) & set(worktree.list_changed_paths(start, old)))
            baseline = await self._run_tests_cached(
                calls, worktree.revert_paths(old, start, old_paths) if old_paths else old
            )
            original = await self._run_tests_cached(calls, worktree.revert_paths(new, start, paths))
            edited = await self._run_tests_cached(calls, new)
            assert baseline and original and edited
            failures = original.find_new_failures(baseline)
            if not failures and paths in test_sets:  # An edit to a test may not silence an old failure.
                failures = sorted(original.failures - edited.failures)
                if original.status != 0 and edited.status == 0:
                    failures = failures or [f"exit status {original.status}"]
            if failures:
                details = _format_short_list(failures)
                raise FixRejectedError(
                    "failed verification",
                    f"its fix changes {_format_short_list(paths)} "
                    f"and fails the tests as they were ({details})",
                )

    def _check_no_uncommitted_changes(self, calls: ModelCallContext, paths: list[str]) -> None:
        """Raise `FixRejectedError` if a commit to `paths` would touch the user's uncommitted changes."""
        if calls.loop.place.delivery == "commits" and (
            dirty_paths := list_uncommitted_paths(self.worktree.checkout, paths)
        ):
            raise FixRejectedError("uncommitted work", f"{dirty_paths[0]} has uncommitted changes of yours")

    async def _commit_fix(self, calls: ModelCallContext, plan: FixPlan, subject: str, tree: str) -> str:
        message = f"{subject}\n\nAddresses {', '.join(plan.items)}.\n"
        try:
            return await self.worktree.commit_staged(message, calls.loop.parameters.verify_timeout)
        except CommitError as error:
            patch = self.save_patch(plan.id, calls.loop.place.tip, tree)
            raise AnvilError(
                f"git commit failed, so the loop stopped: {error}\nThe fix is kept in {patch}."
            ) from None

    def save_patch(self, name: str, old: str, new: str) -> Path:
        self.patch_directory.mkdir(parents=True, exist_ok=True)
        (file := self.patch_directory / f"{name}.patch").write_bytes(self.worktree.create_patch(old, new))
        return file

    async def _request_and_apply_edits(
        self,
        calls: ModelCallContext,
        plan: FixPlan,
        items: list[TrackedFinding],
        tree: str,
        test_output: str = "",
    ) -> tuple[str, str]:
        """Request edits to `tree`, apply them, and return the proposed commit subject and the new tree."""
        self.worktree.reset_to(tree)  # The last test run may have been of another revision.
        review_input = replace(
            self.worktree.read_review_input(), files=GitTree(self.worktree.repository, tree)
        )
        snapshot = make_plan(calls.plan.pack, review_input, calls.plan.settings).subject
        files, gate = snapshot.workspace, Gate(calls.plan.settings.exclude)
        assert files is not None
        open_file = partial(self._open_editable_file, files, gate, is_retry=bool(test_output))

        def parse_fixer_reply(text: str) -> tuple[str, dict[str, bytes | None]]:
            fix = parse_reply_as(Fix, text)
            # Ignored files that an agent's tools created, such as logs, are not part of the fix.
            ignored_paths = {
                path
                for path in fix.files
                if path.isprintable() and is_ignored_path(self.worktree.directory, path)
            }
            fix = fix.model_copy(
                update={"files": {p: t for p, t in fix.files.items() if p not in ignored_paths}}
            )
            return mask_secrets(fix.subject), apply_fix(fix, open_file)

        prompt = _build_fixer_prompt(calls, plan, items, files, test_output)
        try:
            commit_subject, contents = await calls.request_reply(
                calls.get_role_model("fixer"), prompt, parse_fixer_reply, review_context=snapshot
            )
        except MODEL_CALL_ERRORS as error:
            calls.problems.append(f"The fixer failed on {plan.id}: {error}")
            raise FixRejectedError("no usable fix", f"the fixer gave no usable edit ({error})") from None
        if not contents:
            raise FixRejectedError(
                "no usable fix",
                f"the fixer changed nothing ({truncate_to_line(commit_subject, 600) or 'no reason given'})",
            )
        self._check_no_uncommitted_changes(calls, list(contents))
        self._check_fix_limits(calls, files, contents)
        return commit_subject, self.worktree.write_and_stage(contents)

    def _open_editable_file(self, files: Workspace, gate: Gate, path: str, *, is_retry: bool) -> EditableFile:
        file = self.worktree.directory / path
        parts = path.lower().split("/")
        if not path.isprintable() or {"", ".", "..", ".git"} & set(parts) or max(map(len, parts)) > 200:
            raise MalformedReplyError(f"{path!r} is not a path in the repository")
        if (
            gate.is_hidden_path(path)
            or file.resolve() != file
            or any(parent.is_file() for parent in file.parents)
        ):
            raise MalformedReplyError(f"{path} may not be edited")
        if not file.exists():
            if is_ignored_path(self.worktree.directory, path):
                raise MalformedReplyError(f"git ignores {path}")
            if find_filtered_paths(self.worktree.directory, [path]):
                raise MalformedReplyError(f"{path} may not be created, because a git filter applies to it")
            return EditableFile(None, None)
        if (masked_text := files.read(path)) is None:
            raise MalformedReplyError(f"{path} may not be edited")
        if is_retry and Globs.compile_cached(TEST_FILE_GLOBS).matches_path(path):
            raise MalformedReplyError(f"{path} is a test. Mend the fix, and not the tests that it broke")
        return EditableFile(file.read_bytes(), masked_text)

    def _check_fix_limits(
        self, calls: ModelCallContext, files: Workspace, contents: dict[str, bytes | None]
    ) -> None:
        loop = calls.loop
        round_start = GitTree(self.worktree.repository, loop.rounds[-1].start)
        for path, content in contents.items():
            text = decoded.text if (decoded := decode_text(content or b"")) else ""
            old_line_count = read_text(round_start, path).count("\n")
            if (added_line_count := text.count("\n") - old_line_count) > get_max_added_lines(old_line_count):
                limit = get_max_added_lines(old_line_count)
                reason = f"{path} would grow by {added_line_count} lines in one round, and may by {limit}"
                raise FixRejectedError("size cap", reason)
            old, new = files.read(path) or "", mask_secrets(text)
            added = find_required_packages(path, new) - find_required_packages(path, old)
            added |= {
                name
                for name in find_imported_packages(path, new) - find_imported_packages(path, old)
                if not _is_existing_package(name, files, contents)
            }
            if not all(map(contains_mask, added)) and not loop.parameters.allow_new_deps:
                raise FixRejectedError(
                    "new dependency", f"its fix needs a new dependency ({', '.join(sorted(added))})"
                )


def _is_existing_package(package: str, files: Workspace, contents: dict[str, bytes | None]) -> bool:
    """Return whether `package` is part of the project, or is already imported or required by it."""
    if any(package in Path(path).with_suffix("").parts for path in (*files.paths(), *contents)):
        return True
    texts = ((path, files.read(path) or "") for path in files.containing(package))
    return any(
        package in find_imported_packages(path, text) | find_required_packages(path, text)
        for path, text in texts
    )


def _format_short_list(names: list[str]) -> str:
    return truncate_to_line(", ".join(names[:3]) + (", …" if len(names) > 3 else ""))


def _create_regression_error(failures: list[str]) -> FixRejectedError:
    return FixRejectedError(
        "failed verification", f"its fix broke the tests and was reverted ({_format_short_list(failures)})"
    )


def _build_fixer_prompt(
    calls: ModelCallContext, plan: FixPlan, items: list[TrackedFinding], files: Workspace, test_output: str
) -> Prompt:
    loop, path = calls.loop, items[0].finding.path
    parts = (
        [f"The request:\n{wrap_in_code_fence(loop.parameters.request)}"] if loop.parameters.request else []
    )
    for item in items:
        finding = item.finding
        details = [
            finding.message,
            finding.quote and f"Quoted: {finding.quote}",
            finding.fix and f"Suggested: {finding.fix}",
        ]
        parts.append(
            f"{item.id}, {finding.severity}, at {finding.anchor.location}\n"
            + wrap_in_code_fence("\n".join(filter(None, details)))
        )
    deferral_reasons = [
        p.reason for p in loop.plans if p.state == "deferred" and set(p.items) & set(plan.items)
    ]
    parts += [
        f"An earlier attempt was set aside because:\n{wrap_in_code_fence(reason)}"
        for reason in deferral_reasons[-1:]
    ]
    directions = [round.ruling.direction for round in loop.rounds if round.ruling]
    parts += [
        f"The advisor's direction, which binds you:\n{wrap_in_code_fence(direction)}"
        for direction in directions[-1:]
    ]
    text = files.read(path) or ""
    if len(text) <= _MAX_FILE_CHARS:
        parts.append(f"## {path}\n{wrap_in_code_fence(text)}")
    else:
        for first_line in sorted(
            {max((item.finding.anchor.start or 1) - _CONTEXT_LINES, 1) for item in items}
        ):
            window = "\n".join(text.split("\n")[first_line - 1 : first_line + 2 * _CONTEXT_LINES])
            parts.append(f"## {path}, from line {first_line}\n{wrap_in_code_fence(window[:_MAX_FILE_CHARS])}")
    if test_output:
        parts.append(
            f"Your edits are in place, and the tests now fail:\n"
            f"{wrap_in_code_fence(test_output[-_MAX_OUTPUT_CHARS:])}"
        )
    system = calls.render_prompt(
        "fixer", new_dependencies=loop.parameters.allow_new_deps, mending=bool(test_output)
    )
    return Prompt(
        role="fix",
        label=plan.id,
        system=system,
        user="\n\n".join(parts),
        reply_schema=build_compact_schema(FixerReply),
    )
