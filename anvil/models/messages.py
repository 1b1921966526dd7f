"""Provider-independent requests, replies and errors, and the backend interface."""

import json
import os
from functools import cached_property
from typing import Any, Literal

from anvil.engine.errors import AnvilError
from anvil.engine.masking import MASK, mask_secrets
from anvil.engine.records import Record, hash_json
from anvil.packs.context import Workspace


class ModelFailure(AnvilError):
    """The model returned no usable reply. `raw` is its output, if any."""

    def __init__(
        self, reason: str, raw: str = "", *, may_be_billed: bool = False, reply: Reply | None = None
    ) -> None:
        super().__init__(reason)
        self.raw = raw
        self.may_be_billed = may_be_billed
        """Whether the provider may bill an unknown amount for the request, as after a timeout."""
        self.reply = reply
        """The unusable response, such as a refusal, with the usage that the provider reported."""


class ContextLengthExceeded(ModelFailure):
    """The server rejected the prompt as too long, or read only a part of it."""


class AccountFailure(ModelFailure):
    """The credentials, the balance or the model name is invalid, so every other request would fail too."""


class ForbiddenFailure(ModelFailure):
    """HTTP 403, which can concern one prompt or the whole account."""


class TransientFailure(ModelFailure):
    """A failure that may succeed on a retry, after `retry_after` seconds if the provider says so."""

    def __init__(
        self,
        reason: str,
        retry_after: float | None = None,
        *,
        may_be_billed: bool = False,
        reply: Reply | None = None,
    ) -> None:
        super().__init__(reason, may_be_billed=may_be_billed, reply=reply)
        self.retry_after = retry_after


class OverloadFailure(TransientFailure):
    """A rate limit, an overload or a server error, which can last for minutes."""


class Prompt(Record):
    """The system and user messages of a model call, and the schema of its reply."""

    role: str
    """The purpose of the call, such as `review` or `verify`."""
    label: str
    """Identifies the prompt, for example by its bundle id. It is not sent to the model."""
    system: str
    user: str
    reply_schema: dict[str, Any] | None = None
    """The JSON schema of the answer, or None for plain text."""

    @property
    def text(self) -> str:
        """The system and user messages as one string."""
        return f"{self.system}\n\n{self.user}"


class ToolSpec(Record):
    name: str
    description: str
    parameters: dict[str, Any]


class ToolCall(Record):
    id: str
    name: str
    arguments: str


class Reply(Record):
    """One model response and its usage."""

    text: str = ""
    calls: tuple[ToolCall, ...] = ()
    cut_off: bool = False
    input_tokens: int = 0
    """All input tokens, including those read from or written to the provider's prompt cache."""
    cache_read_tokens: int = 0
    cache_write_tokens: int = 0
    output_tokens: int = 0
    usd: float | None = None
    seconds: float = 0.0
    reasoning: str | None = None
    """Reasoning and commentary that preceded the final answer in `text`."""
    sent_options: dict[str, Any] | None = None
    """The sampling options as they were sent to the provider."""
    notes: tuple[str, ...] | None = None
    """What the run should report about this request, such as an option that the model does not accept."""
    native: str | None = None
    """The provider's serialized message, which a tool loop must resend with its reasoning intact."""


class ConversationTurn(Record):
    """A previous reply and the responses to it: one result per tool call, or one correction."""

    reply: Reply
    kind: Literal["tools", "correction"]
    responses: tuple[str, ...]


class Request(Record):
    """Everything that one request to a backend sends."""

    prompt: Prompt
    tools: tuple[ToolSpec, ...] = ()
    history: tuple[ConversationTurn, ...] = ()
    is_final_turn: bool = False
    """The model must answer now, and call no more tools."""
    sample: str = "0"
    """Equal requests with different samples get different replies."""
    max_usd: float | None = None
    """The spending limit that an agent must enforce for this request. It is not part of the cache key."""
    is_probe: bool = False
    """Only the reply's count of input tokens is used, so the backend does not validate the reply."""

    def _serialize_history(self) -> list[Any]:
        return [
            [turn.reply.text, [[call.name, call.arguments] for call in turn.reply.calls], turn.responses]
            for turn in self.history
        ]

    @cached_property
    def part_hashes(self) -> dict[str, str]:
        """A hash of each part of the request, so that a replay miss can report which part changed."""
        instructions, _, rules = self.prompt.system.partition("\n\nRules:")
        return {
            "instructions": hash_json(instructions, self.prompt.reply_schema),
            "rules": hash_json(rules),
            "material": hash_json(self.prompt.user),
            "tools": hash_json([tool.model_dump() for tool in self.tools]),
            "conversation": hash_json(self._serialize_history(), self.is_final_turn),
            "sample": self.sample,
        }

    @cached_property
    def byte_count(self) -> int:
        """The size of the request in UTF-8 bytes, including schemas."""
        extras = [
            self.prompt.reply_schema,
            [tool.model_dump() for tool in self.tools],
            self._serialize_history(),
        ]
        text = (
            self.prompt.system
            + self.prompt.user
            + json.dumps(extras, ensure_ascii=False, separators=(",", ":"))
        )
        return len(text.encode(errors="replace"))


class Backend:
    """The interface of a source of replies: an API, an agent or a recording."""

    uses_tools = True
    """Whether anvil runs a tool loop for it. An agent reads the workspace by itself."""
    is_paid = True
    """Whether its replies are cached and charged to the budget."""

    def get_cache_identity(self, workspace: Workspace | None) -> Any:
        """Return JSON data for the cache key: everything except the request that determines the reply."""
        raise NotImplementedError

    async def generate_reply(self, request: Request, workspace: Workspace | None) -> Reply:
        """Return one reply. Raise `ModelFailure` on failure, or `InputError` if misconfigured."""
        raise NotImplementedError

    async def close(self) -> None:
        """Release connections and temporary files."""


def sanitize_error_message(message: str, api_key_env: str | None = None) -> str:
    """Return the start of `mask_error_message`, for an error message of any length."""
    return mask_error_message(message, api_key_env)[:600]


def mask_error_message(message: str, api_key_env: str | None = None) -> str:
    """Mask API keys in an error message. Providers echo keys, and errors are stored.

    The value of the variable `api_key_env` is masked whatever its name and length.
    """
    if api_key_env and (api_key := os.environ.get(api_key_env, "").strip()):
        message = message.replace(api_key, MASK)
    for name, value in os.environ.items():
        if name.endswith(("_KEY", "_TOKEN", "_SECRET")) and len(value) >= 8:
            message = message.replace(value, MASK)
    return str(mask_secrets(message))
