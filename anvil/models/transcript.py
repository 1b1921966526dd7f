"""Building the masked transcript of a model call while the call proceeds."""

from collections.abc import Sequence
from datetime import UTC, datetime
from functools import lru_cache
from typing import Any

from anvil.engine.masking import mask_secrets
from anvil.engine.model_call import CallTurn, ModelCall, ToolExchange
from anvil.engine.model_config import ModelConfig
from anvil.engine.run import Usage
from anvil.models.messages import ModelFailure, Prompt, Reply, ToolSpec
from anvil.models.reply_masking import TextMasker
from anvil.models.sender import get_reply_usage


class TranscriptBuilder:
    """Collects the turns of one call."""

    def __init__(self, masker: TextMasker) -> None:
        self.masker = masker
        self._started = datetime.now(UTC)
        self._turns: list[CallTurn] = []
        self._options: dict[str, Any] | None = None
        self._error: str | None = None

    def add_reply(self, masked_reply: Reply, *, is_cached: bool) -> None:
        self._options = masked_reply.sent_options or self._options
        self._turns.append(
            CallTurn(
                text=masked_reply.text,
                reasoning=masked_reply.reasoning,
                tool_calls=tuple(
                    ToolExchange(name=c.name, arguments=c.arguments) for c in masked_reply.calls
                ),
                is_cut_off=masked_reply.cut_off,
                is_cached=is_cached,
                usage=get_reply_usage(masked_reply),
            )
        )

    def add_tool_results(self, results: Sequence[str]) -> None:
        """Attach one result to each tool call of the last reply."""
        tool_calls = tuple(
            call.model_copy(update={"result": self.masker.mask_output(result)})
            for call, result in zip(self._turns[-1].tool_calls, results, strict=True)
        )
        self._turns[-1] = self._turns[-1].model_copy(update={"tool_calls": tool_calls})

    def add_correction(self, correction: str) -> None:
        self._turns[-1] = self._turns[-1].model_copy(
            update={"correction": self.masker.mask_output(correction)}
        )

    def add_failed_request(self, failure: ModelFailure) -> None:
        """Add the unusable output of a request, such as a refusal, as a turn."""
        if failure.reply or failure.raw:
            reply = failure.reply or Reply()
            reply = reply.model_copy(update={"text": reply.text or failure.raw})
            self.add_reply(self.masker.mask_reply(reply), is_cached=False)

    def set_error(self, error: BaseException) -> None:
        message = str(error) or repr(error) if isinstance(error, Exception) else "the call was interrupted"
        self._error = self.masker.mask_output(message)

    def build_call(
        self, config: ModelConfig, prompt: Prompt, tools: Sequence[ToolSpec], usage: Usage, **fields: Any
    ) -> ModelCall:
        """Return the transcript. `fields` are the `ModelCall` fields that say whose call it is."""
        config_fields = self.masker.mask_data(config.model_dump(mode="json", exclude_defaults=True))
        return ModelCall(
            role=prompt.role,
            label=prompt.label,
            model=config_fields.pop("model"),
            config=config_fields,
            options=self._options,
            system=_mask_system_message(prompt.system, self.masker.secrets),
            user=self.masker.mask_data(prompt.user),
            reply_schema=prompt.reply_schema,
            tools=tuple(dict(tool) for tool in tools),
            turns=tuple(self._turns),
            error=self._error,
            started=self._started,
            usage=usage,
            **fields,
        )


@lru_cache(maxsize=32)
def _mask_system_message(system: str, secrets: frozenset[str]) -> str:
    return str(mask_secrets(system, set(secrets)))
