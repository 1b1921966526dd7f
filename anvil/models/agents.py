"""The backend for an agent's command line: `claude`, `codex` or `cmd:PROGRAM`.

Each call runs outside the repository, in a new copy of the gated and masked files. It is not a sandbox.
"""

import asyncio
import json
import os
import re
import shlex
import shutil
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from anvil.engine.encoding import decode_text
from anvil.engine.errors import InputError
from anvil.engine.records import hash_json
from anvil.engine.replies import MalformedReplyError, parse_json_reply
from anvil.engine.settings import Settings
from anvil.models.agent_options import build_agent_options
from anvil.models.agent_output import AgentOutput, classify_error, parse_claude_output, parse_codex_output
from anvil.models.messages import Backend, ModelFailure, Reply, Request, mask_error_message
from anvil.models.processes import ProcessResult, run_with_timeout
from anvil.models.workspace_copy import find_changed_files, get_agent_files, write_files
from anvil.packs.context import Workspace
from anvil.sources.git import Repository

_IDENTITY_VARIABLE = re.compile(r".*_BASE_URL|ANTHROPIC_(.*_)?MODEL|CLAUDE_CODE_(USE_.*|EFFORT_LEVEL)")
_MAX_ERROR_CHARS = 500
_MASKED_TAIL_CHARS = 20_000
_RETRY_INSTRUCTION = (
    "PROTOCOL RETRY: This work is already authorised. Do not ask for confirmation or offer a plan. "
    "Do it now, and end with the answer in the required form."
)
_EDIT_INSTRUCTION = (
    "The current folder is a scratch copy. You may edit its files yourself, and then leave `edits` empty."
)


def find_agent_executable(name: str, repo: Path) -> str:
    """Return the absolute path of `claude` or `codex`. A program inside `repo` is rejected."""
    variable = f"{name.upper()}_BIN"
    executable = shutil.which(os.environ.get(variable) or name)
    if executable is None:
        raise InputError(
            f"The agent {name} was not found. Install it, set {variable} to its absolute path, "
            "or name another model with --model."
        )
    repository, program = Repository.find_containing(repo), Path(executable).resolve()
    if not os.path.isabs(executable) or (repository and program.is_relative_to(repository.root)):
        raise InputError(
            f"{executable} is a relative path or is in the reviewed repository. "
            f"Set {variable} to an absolute path outside it."
        )
    return str(program)


class _WorkspaceCopy(NamedTuple):
    files: dict[str, str]
    digest: str
    base_paths: frozenset[str]


class AgentBackend(Backend):
    uses_tools = False

    def __init__(self, spec: str, settings: Settings) -> None:
        self.spec, self.timeout = spec, settings.timeout
        config = settings.resolve_model(spec)
        self.kind, _, argument = config.model.partition(":")
        self._options = build_agent_options(spec, config, settings)
        if self.kind == "cmd":
            self.command = _parse_custom_command(argument)
        else:
            self.command = [
                find_agent_executable(self.kind, Path.cwd()),
                *(["exec"] if self.kind == "codex" else []),
            ]
            self.command += ["--model", argument] if argument else []
        self._copies: WeakKeyDictionary[Workspace, _WorkspaceCopy] = WeakKeyDictionary()
        self._copy_lock = asyncio.Lock()

    def _get_workspace_copy(self, workspace: Workspace | None) -> _WorkspaceCopy:
        if workspace is None:
            return _WorkspaceCopy({}, "", frozenset())
        if workspace not in self._copies:
            files, base_paths = get_agent_files(workspace)
            self._copies[workspace] = _WorkspaceCopy(files, hash_json(files), base_paths)
        return self._copies[workspace]

    def get_cache_identity(self, workspace: Workspace | None) -> Any:
        """Include every file, as the agent can read any of them, and the program's modification time."""
        modification_times = [
            os.stat(argument).st_mtime_ns for argument in self.command[:2] if os.path.isfile(argument)
        ]
        endpoint = {
            name: value
            for name, value in self._options.environment.items()
            if _IDENTITY_VARIABLE.fullmatch(name)
        }
        identity = [self.command, modification_times, endpoint, self._get_workspace_copy(workspace).digest]
        return [*identity, self._options.values] if self._options.values else identity

    async def generate_reply(self, request: Request, workspace: Workspace | None) -> Reply:
        files, _, base_paths = self._get_workspace_copy(workspace)
        is_fixer = request.prompt.role == "fix"
        with TemporaryDirectory(prefix="anvil-agent-", ignore_cleanup_errors=True) as temp_directory:
            copy_directory, output_file = Path(temp_directory, "files"), Path(temp_directory, "answer")
            async with self._copy_lock:  # Concurrent copies would mostly contend for the GIL.
                await asyncio.to_thread(write_files, copy_directory, files)
            command = [
                *self.command,
                *self._options.flags,
                *self._build_flags(request, copy_directory, output_file, is_fixer=is_fixer),
            ]
            environment = self._options.environment | {"ANVIL_ROLE": request.prompt.role}
            result = await run_with_timeout(
                command,
                copy_directory,
                environment,
                self.timeout,
                _format_agent_prompt(request, is_fixer=is_fixer),
            )
            decoded = decode_text(output_file.read_bytes()) if output_file.is_file() else None
            changed = find_changed_files(copy_directory, files) if is_fixer else {}
        output = self._parse_output(result, decoded.text if decoded else None)
        reply = output.reply.model_copy(
            update={"sent_options": self._options.values or None, "notes": self._options.notes or None}
        )
        cause = (
            self._describe_error(output.error, result.stderr.strip() or reply.text.strip())
            if output.error or result.status != 0 or not reply.text.strip()
            else ""
        )
        if result.status is None:
            reason = f"timeout: {self.spec} did not reply within {self.timeout:g} s. {cause}"
            raise ModelFailure(reason.strip(), may_be_billed=True, reply=reply)
        if result.status != 0 or output.error:
            outcome = f"exited with status {result.status}" if result.status else "reported an error"
            # The standard error of a user's program has no known format.
            name, failure_type = classify_error("" if self.kind == "cmd" else cause)
            failure = failure_type(f"{name}: {self.spec} {outcome}. {cause}".strip())
            failure.reply, failure.may_be_billed = reply, output.is_usage_partial
            raise failure
        if paths := sorted(base_paths & changed.keys()):
            raise ModelFailure(
                f"failed: {self.spec} edited {', '.join(paths)}. Its copy holds the base version of agent "
                "instructions, so applying that edit would revert the change.",
                reply=reply,
            )
        schema = request.prompt.reply_schema
        text, data = reply.text, _parse_trailing_json(reply.text) if schema else None
        if schema and self.kind == "codex":
            data = _remove_optional_nulls(data, schema)
        if changed:
            subject = data.get("subject") if isinstance(data, dict) else None
            data = {"subject": subject or "", "edits": [], "files": changed}
        if data is not None:
            text = json.dumps(data, ensure_ascii=False)
        elif not text.strip():
            reason = f"empty: {self.spec} exited with status 0 and wrote nothing. {cause}"
            raise ModelFailure(reason.strip(), may_be_billed=output.is_usage_partial, reply=reply)
        elif schema and request.history:
            reason = f"protocol: {self.spec} did not end with its answer, even on a retry"
            raise ModelFailure(reason, text, reply=reply)
        return reply.model_copy(update={"text": text})

    def _describe_error(self, reported_error: str | None, output: str) -> str:
        """Return the start of `reported_error`, or else the end of `output`, with secrets masked."""
        # Masking precedes the final truncation, which could otherwise leave an undetectable part of a key.
        text = mask_error_message(
            reported_error or output[-_MASKED_TAIL_CHARS:], self._options.values.get("api_key_env")
        )
        return text[:_MAX_ERROR_CHARS] if reported_error else text[-_MAX_ERROR_CHARS:]

    def _parse_output(self, result: ProcessResult, answer_file_text: str | None) -> AgentOutput:
        if self.kind == "claude":
            return parse_claude_output(result.stdout)
        if self.kind == "codex":
            return parse_codex_output(result.stdout, answer_file_text)
        return AgentOutput(Reply(text=result.stdout))

    def _build_flags(
        self, request: Request, copy_directory: Path, output_file: Path, *, is_fixer: bool
    ) -> list[str]:
        schema = request.prompt.reply_schema
        if self.kind == "claude":
            tools, mode = (
                ("Read,Grep,Glob,Edit,Write", "acceptEdits") if is_fixer else ("Read,Grep,Glob", "dontAsk")
            )
            flags = ["-p", "--tools", tools, "--permission-mode", mode, "--no-session-persistence"]
            flags += ["--strict-mcp-config", "--output-format", "stream-json", "--verbose"]
            if request.max_usd is not None:
                flags += ["--max-budget-usd", f"{request.max_usd:.4f}"]
            return flags + (["--json-schema", json.dumps(schema)] if schema else [])
        if self.kind == "codex":
            flags = ["--sandbox", "workspace-write" if is_fixer else "read-only", "--ephemeral"]
            flags += ["--skip-git-repo-check", "--json", "-C", str(copy_directory), "-o", str(output_file)]
            if schema:
                (file := output_file.with_name("schema.json")).write_text(
                    json.dumps(_to_strict_schema(schema))
                )
                flags += ["--output-schema", str(file)]
            return [*flags, "-"]
        return []


def _parse_custom_command(command_line: str) -> list[str]:
    try:
        arguments = [command_line] if os.path.isfile(command_line) else shlex.split(command_line)
    except ValueError as error:
        raise InputError(f"cmd:{command_line}: {error}.") from None
    program = shutil.which(os.path.expanduser(arguments[0])) if arguments else None
    if program is None:
        raise InputError(
            f"cmd:{command_line}: there is no such program, or it is not executable. Check the path."
        )
    # The command runs in the copy, where a relative path would resolve to a reviewed file.
    return [
        os.path.abspath(program),
        *(os.path.abspath(w) if os.path.isfile(w) else w for w in arguments[1:]),
    ]


def _format_agent_prompt(request: Request, *, is_fixer: bool) -> str:
    prompt = request.prompt
    parts = [f"{_RETRY_INSTRUCTION} {turn.responses[0]}" for turn in request.history]
    return (
        "\n\n".join([*parts, prompt.system, *([_EDIT_INSTRUCTION] if is_fixer else []), prompt.user]) + "\n"
    )


def _to_strict_schema(schema: dict[str, Any]) -> dict[str, Any]:
    """Convert `schema` for codex: no additional properties, and optional fields required but nullable."""
    if "items" in schema:
        return schema | {"items": _to_strict_schema(schema["items"])}
    if schema.get("type") != "object":
        return schema
    fields = {
        name: _to_strict_schema(field)
        if name in schema.get("required", ())
        else {"anyOf": [_to_strict_schema(field), {"type": "null"}]}
        for name, field in schema.get("properties", {}).items()
    }
    return schema | {"properties": fields, "required": list(fields), "additionalProperties": False}


def _remove_optional_nulls(data: Any, schema: dict[str, Any]) -> Any:
    """Remove the nulls that `_to_strict_schema` allows in place of the optional fields of `schema`."""
    if isinstance(data, list):
        return [_remove_optional_nulls(item, schema.get("items", {})) for item in data]
    if not isinstance(data, dict) or "properties" not in schema:
        return data
    return {
        name: _remove_optional_nulls(value, schema["properties"].get(name, {}))
        for name, value in data.items()
        if value is not None or name in schema.get("required", ())
    }


def _parse_trailing_json(text: str) -> Any:
    """Parse `text`, or else its last JSON fence, as JSON. Return None if neither is valid."""
    for candidate in (text, text[text.rfind("\n```json") + 1 :]):
        try:
            return parse_json_reply(candidate)
        except MalformedReplyError:
            continue
    return None
