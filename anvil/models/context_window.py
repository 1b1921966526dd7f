"""Detect a request that does not fit the model's context window, when the server reports no error."""

import json
import re

from anvil.models.messages import ContextLengthExceeded, Prompt, Reply, Request

# BPE tokenizers split text into about these pieces first, and never merge two pieces into one token.
_PRETOKEN = re.compile(r"[^\w\n]?_*(?:[\u3040-\ud7af]{1,3}|[^\W\d_]+)|\d{1,3}| ?(?:[^\w\s]|_)+\n*|\s+")
_MIN_CONTEXT_TOKENS = 128
"""A reported prompt size below this is no server's context window, so it is not evidence of truncation."""
_MIN_DEFAULT_CONTEXT_TOKENS = 2048
"""The smallest default context window of a server."""
PROBE_PADDING_TOKENS = 32
MINIMAL_PROBE = Request(
    prompt=Prompt(role="probe", label="", system="Be brief.", user="Reply with OK."), is_probe=True
)


class LowTokenCount(ContextLengthExceeded):
    """Too few input tokens were reported. That is a truncation, unless the server reports a constant."""


class TokenCountAtLimit(ContextLengthExceeded):
    """The reported input tokens are plausible for the prompt, but also equal a typical context length."""


def build_padded_probe(request: Request) -> Request:
    """Return `request` with a longer prompt, whose token count is higher unless the server truncates it."""
    prompt = request.prompt.model_copy(
        update={"user": request.prompt.user + "\n" + " 0" * PROBE_PADDING_TOKENS}
    )
    return Request(
        prompt=prompt,
        tools=request.tools,
        history=request.history,
        is_final_turn=request.is_final_turn,
        is_probe=True,
    )


def check_request_fits(spec: str, request: Request, context_tokens: int | None) -> None:
    """Raise `ContextLengthExceeded` if `request` is estimated to fill `context_tokens`."""
    if context_tokens is None or request.byte_count < context_tokens:
        return
    estimate = max(request.byte_count // 4, _count_pretokens(request.prompt.text + _join_responses(request)))
    if estimate >= context_tokens:
        raise ContextLengthExceeded(
            f"the prompt of about {estimate} tokens exceeds the context window of {spec} "
            f"(context_tokens = {context_tokens})"
        )


def check_prompt_was_read(spec: str, request: Request, reply: Reply, context_tokens: int | None) -> None:
    """Raise `ContextLengthExceeded` if the reported input tokens suggest that `request` was truncated.

    The sender confirms the subclasses `LowTokenCount` and `TokenCountAtLimit` with a probe.
    """
    if reply.input_tokens < _MIN_CONTEXT_TOKENS:
        return
    is_at_limit = _is_truncation_length(reply.input_tokens, context_tokens)
    responses = _join_responses(request)
    text = request.prompt.text + responses
    if not is_at_limit and not request.history and reply.input_tokens >= len(text) / 5:
        return
    minimum = _estimate_min_tokens(text, is_at_limit)
    if request.history:
        # The first turn's count is exact for this tokenizer. A server may omit the tools on the final turn.
        tools = [tool.model_dump() for tool in request.tools] if request.is_final_turn else []
        expected = request.history[0].reply.input_tokens + _estimate_min_tokens(responses, is_at_limit)
        minimum = max(minimum, expected * (1 if is_at_limit else 0.9) - len(json.dumps(tools)) / 2)
    is_at_context_length = is_at_limit and reply.input_tokens >= _MIN_DEFAULT_CONTEXT_TOKENS - 1
    if reply.input_tokens < minimum:
        failure_type = ContextLengthExceeded if is_at_context_length else LowTokenCount
        raise failure_type(
            f"{spec} read only {reply.input_tokens} tokens of a prompt of at least {minimum:.0f}, so the "
            "server truncated it to its context window. Increase the server's context length",
            reply.text,
            reply=reply,
        )
    if is_at_context_length:
        raise TokenCountAtLimit(
            f"{spec} read only {reply.input_tokens} tokens, which is its context window, so the server "
            "truncated the prompt. Increase the server's context length",
            reply.text,
            reply=reply,
        )


def _join_responses(request: Request) -> str:
    return "".join(response for turn in request.history for response in turn.responses)


def _count_pretokens(text: str) -> int:
    return _PRETOKEN.subn("", text)[1]


def _estimate_min_tokens(text: str, is_at_limit: bool) -> float:
    """Return a lower bound on the tokens of `text`, with a wide margin unless `is_at_limit`."""
    pretoken_count = _count_pretokens(text)
    return 0.95 * pretoken_count if is_at_limit else min(0.8 * pretoken_count, len(text) / 5)


def _is_truncation_length(token_count: int, context_tokens: int | None) -> bool:
    """Whether Ollama truncates to `token_count`: its context length or half of it, plus a few kept tokens."""
    limits = [2**exponent for exponent in range(9, 21)]
    if context_tokens:
        limits += [context_tokens, context_tokens // 2]
    return any(-1 <= token_count - limit <= 4 for limit in limits)
