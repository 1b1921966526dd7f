"""Reproduction: an AUTHOR pass gathers evidence and may write probes; a VERDICT pass judges it."""

import asyncio
import json
import os
import re
import shutil
from pathlib import Path
from tempfile import TemporaryDirectory

from pydantic import ConfigDict

from anvil.engine.errors import InputError
from anvil.engine.masking import mask_secrets
from anvil.engine.records import Record
from anvil.fix_loop.deduplication import is_deletion
from anvil.fix_loop.model_calls import ModelCallContext
from anvil.fix_loop.records import TrackedFinding
from anvil.fix_loop.sandbox import RUNNER_UNAVAILABLE_STATUS
from anvil.fix_loop.state_machine import ReproductionReply
from anvil.models.processes import run_with_timeout
from anvil.models.session import gather_all
from anvil.models.workspace_copy import get_readable_files, write_files
from anvil.pipeline.verifier import VerifierCase

PROBE_TIMEOUT_SECONDS = 120
_MAX_CONCURRENT_PROBES = 4
_MAX_PROBE_BYTES = 100_000
_MAX_OUTPUT_CHARS = 3000


class Probe(Record):
    """A script that confirms or refutes a finding."""

    model_config = ConfigDict(extra="ignore")

    name: str
    source: str
    command: list[str]

    def get_validation_error(self) -> str | None:
        if not re.fullmatch(r"\w[\w.-]{0,80}", self.name) or self.name == "manifest.json":
            return "its name is not a plain file name"
        if not self.command or self.command[0].startswith("-") or any("\0" in word for word in self.command):
            return "its command is not one"
        return "it is too long" if len(self.source) + len("".join(self.command)) > _MAX_PROBE_BYTES else None


class AuthorReply(Record):
    """One entry of the AUTHOR pass. Its preliminary `verdict` is not sent to the VERDICT pass."""

    model_config = ConfigDict(extra="ignore")

    finding: int
    verdict: str
    reason: str = ""
    probe: Probe | None = None


def validate_proof_runner(runner: Path, root: Path | None) -> Path:
    """Return `runner` resolved. It must be the absolute path of an executable outside `root`."""
    if not runner.is_absolute():
        raise InputError(f"proof_runner: {runner} is relative. Give an absolute path.")
    resolved_path = runner.resolve()
    if root and any(path.is_relative_to(root) for path in (resolved_path, runner.parent.resolve())):
        raise InputError(f"proof_runner: {runner} is in the reviewed worktree. Give one outside it.")
    if not (resolved_path.is_file() and os.access(resolved_path, os.X_OK)):
        raise InputError(f"proof_runner: {runner} is not an executable file. Check the path.")
    return resolved_path


async def reproduce_findings(
    calls: ModelCallContext, proofs_directory: Path, root: Path | None
) -> dict[str, ReproductionReply]:
    """Return the verdicts on the pending items, by id. Probes are saved under `proofs_directory`."""
    items = [item for item in calls.loop.items if item.state == "pending"]
    model, runner = calls.get_role_model("reproducer"), calls.loop.parameters.proof_runner
    cases = [calls.build_case(item, _get_claim_note(item)) for item in items]
    author_replies = await calls.request_verdicts(
        model, "author", calls.render_prompt("author", runnable=bool(runner)), cases, AuthorReply
    )
    semaphore = asyncio.Semaphore(_MAX_CONCURRENT_PROBES)

    async def build_evidence_case(item: TrackedFinding, entry: AuthorReply) -> VerifierCase:
        async with semaphore:
            probe_result = (
                await _save_and_run_probe(calls, entry.probe, proofs_directory / item.id, root)
                if entry.probe
                else "No probe was written."
            )
        return calls.build_case(
            item, _get_claim_note(item), f"The author's evidence: {entry.reason}", probe_result
        )

    item_indices = sorted(author_replies)
    cases = await gather_all(
        build_evidence_case(items[item_index], author_replies[item_index]) for item_index in item_indices
    )
    checks = await calls.request_verdicts(
        model, "reproduce", calls.render_prompt("reproduce"), cases, ReproductionReply
    )
    return {items[item_indices[index]].id: check for index, check in checks.items()}


def _get_claim_note(item: TrackedFinding) -> str:
    if item.fixed_by:
        return "A fix for this was made and passed the tests. The claim is that it is still there."
    return "The claim is that this code can go." if is_deletion(item.finding) else ""


async def _save_and_run_probe(
    calls: ModelCallContext, probe: Probe, probe_directory: Path, root: Path | None
) -> str:
    """Save `probe`, run it if `proof_runner` is set, and return a description of the result."""
    validation_error = probe.get_validation_error()
    manifest = {
        "format": 1,
        "finding": probe_directory.name,
        "rejected": validation_error,
        **probe.model_dump(),
    }
    shutil.rmtree(probe_directory, ignore_errors=True)
    probe_directory.mkdir(mode=0o700, parents=True)
    write_files(
        probe_directory,
        {
            "manifest.json": json.dumps(manifest, indent=2),
            **({} if validation_error else {probe.name: probe.source}),
        },
    )
    if validation_error:
        return f"The probe was rejected and not run: {validation_error}."
    description = f"The probe {probe.name}, run as {json.dumps(probe.command)}:\n{probe.source}\n"
    if calls.loop.parameters.proof_runner is None:
        return f"{description}It was not run: no proof runner is available."
    runner = validate_proof_runner(calls.loop.parameters.proof_runner, root)
    with TemporaryDirectory(prefix="anvil-proof-", ignore_cleanup_errors=True) as temp_directory:
        snapshot, proof = (
            Path(temp_directory).resolve() / "snapshot",
            Path(temp_directory).resolve() / "proof",
        )
        await asyncio.to_thread(
            lambda: write_files(snapshot, get_readable_files(calls.plan.subject.workspace))
        )
        shutil.copytree(probe_directory, proof)
        command = [str(runner), str(snapshot), str(proof), "--", *probe.command]
        process = await run_with_timeout(
            command, proof.parent, {"PATH": os.environ.get("PATH", "")}, PROBE_TIMEOUT_SECONDS
        )
        raw_output = (process.stdout + process.stderr).replace(str(proof.parent), "")
    output = mask_secrets(raw_output).strip()[-_MAX_OUTPUT_CHARS:]
    result = f"It exited with status {process.status}. Its output:\n{output}"
    if process.status in (None, RUNNER_UNAVAILABLE_STATUS):
        result = f"The runner failed, which shows nothing either way: {output or 'it ran out of time'}"
        calls.problems.append(f"The probe of {probe_directory.name} was not completed. {result}")
    write_files(probe_directory.with_name(f"{probe_directory.name}-result"), {"output.txt": result})
    return description + result
