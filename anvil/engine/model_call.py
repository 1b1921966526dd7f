"""The record of one model call, and the selection of the calls that concern a finding."""

from collections.abc import Iterable
from datetime import datetime
from typing import Any

from anvil.engine.masking import mask_secrets
from anvil.engine.merging import compute_fingerprint
from anvil.engine.records import Finding, RawFinding, Record, hash_json
from anvil.engine.run import Run, Usage


class ToolExchange(Record):
    """One tool call and its result.

    Attributes:
        name: The name of the tool.
        arguments: The arguments as the model wrote them, normally a JSON object.
        result: The text that was returned to the model. None if the call was not executed.
    """

    name: str
    arguments: str
    result: str | None = None


class CallTurn(Record):
    """One reply within a model call, and anvil's response to it.

    Attributes:
        text: The raw text of the reply.
        reasoning: The reasoning that preceded `text`, if the provider returns it.
        tool_calls: The tool calls in the reply, with their results.
        correction: The message that requested a new answer, if the reply was invalid.
        is_cut_off: Whether the reply reached the output limit.
        is_cached: Whether the reply came from the cache or from a recording.
        usage: The usage of the reply when it was first requested.
    """

    text: str = ""
    reasoning: str | None = None
    tool_calls: tuple[ToolExchange, ...] = ()
    correction: str | None = None
    is_cut_off: bool = False
    is_cached: bool = False
    usage: Usage = Usage()


class ModelCall(Record):
    """The transcript of one model call, from its prompt to its final reply. Secrets are masked.

    Attributes:
        role: The purpose of the call, such as `review`, `verify`, `fix` or `judge`.
        label: Identifies the prompt within its role, for example by its bundle id.
        model: The model spec.
        config: The other fields of the model's `ModelConfig` that are set.
        options: The sampling options as they were sent. None if the backend does not report them.
        reviewer: The name of the reviewer that made the call, or whose findings it verifies.
        bundle: The id of the reviewed bundle, if it differs from `label`.
        finding_keys: The keys of the findings that the prompt asks about.
        sample: The reviewer slot, round and repeat, which distinguish equal prompts.
        run_id: The id of the run that made the call, if any.
        loop_id: The id of the loop that made the call, if any.
        round: The number of the loop's round, if any.
        system: The system message.
        user: The user message.
        reply_schema: The JSON schema of the answer, or None for plain text.
        tools: The name, description and parameters of each tool that the model could call.
        turns: The replies, in order.
        error: Why the call returned no usable answer, or None if it succeeded.
        started: The time at which the call began, in UTC.
        usage: The usage that the call was billed for, including failed requests.
    """

    role: str
    label: str
    model: str
    config: dict[str, Any] = {}
    options: dict[str, Any] | None = None
    reviewer: str | None = None
    bundle: str | None = None
    finding_keys: tuple[str, ...] = ()
    sample: str = "0"
    run_id: str | None = None
    loop_id: str | None = None
    round: int | None = None
    system: str
    user: str
    reply_schema: dict[str, Any] | None = None
    tools: tuple[dict[str, Any], ...] = ()
    turns: tuple[CallTurn, ...] = ()
    error: str | None = None
    started: datetime
    usage: Usage = Usage()

    @property
    def reply(self) -> str:
        """The raw text of the last reply, or an empty string if there is none."""
        return self.turns[-1].text if self.turns else ""

    @property
    def tool_calls(self) -> list[ToolExchange]:
        """The tool calls of all turns, in order."""
        return [tool_call for turn in self.turns for tool_call in turn.tool_calls]

    @property
    def is_cached(self) -> bool:
        """Whether every reply came from the cache or from a recording."""
        return self.usage.cached > 0 and self.usage.requests == 0

    @property
    def original_usage(self) -> Usage:
        """The usage of all replies when they were first requested, including cached ones."""
        return sum((turn.usage for turn in self.turns), Usage())

    @property
    def latency(self) -> float:
        """The seconds that the call's requests took. A cached reply takes none."""
        return self.usage.seconds


def compute_judge_key(message: str) -> str:
    """Return the finding key of a judge's call, which is shown only the finding's `message`."""
    return hash_json(mask_secrets(message), length=12)


def select_finding_calls(calls: Iterable[ModelCall], run: Run, finding: Finding) -> list[ModelCall]:
    """Return the `calls` that raised, verified or judged `finding` of `run`, for each merged reviewer."""
    raw_findings = [run.raised[index] for index in finding.raised]
    judge_key = compute_judge_key(finding.message)
    return [
        call
        for call in calls
        if (call.role == "judge" and judge_key in call.finding_keys)
        or (call.run_id == run.id and any(_concerns_raw_finding(call, raw) for raw in raw_findings))
    ]


def _concerns_raw_finding(call: ModelCall, raw_finding: RawFinding) -> bool:
    if call.reviewer != raw_finding.reviewer:
        return False
    if call.finding_keys:
        return compute_fingerprint(raw_finding) in call.finding_keys
    return raw_finding.bundle in (None, call.bundle or call.label)  # A vote covers every bundle.
