"""Estimate the requests, tokens and cost of a plan without calling a model."""

from collections.abc import Sequence
from math import ceil

from anvil.engine.run import Usage
from anvil.engine.specs import CHECKS
from anvil.models.messages import Request
from anvil.models.prices import BYTES_PER_TOKEN, compute_cost, get_price
from anvil.models.sender import get_output_limit
from anvil.models.session import get_tool_specs
from anvil.pipeline.planning import Plan

_REVIEW_TOKENS = 600
_EXCERPT_TOKENS = 1500
_VERDICT_TOKENS = 200


def estimate_usage(plan: Plan, models: Sequence[str] | None = None) -> Usage:
    """Estimate the usage of one review and one verification per bundle and model, with an empty cache.

    The estimate assumes about three findings per bundle, and excludes tool calls, corrections and reasoning
    tokens.
    """
    settings = plan.settings
    specs = [spec for spec in models or settings.models if spec != CHECKS]
    if not specs:
        return Usage()
    tools = get_tool_specs(plan.subject, settings)
    input_tokens = sum(
        ceil(Request(prompt=plan.build_review_prompt(b), tools=tools).byte_count / BYTES_PER_TOKEN)
        for b in plan.bundles
    )
    request_count = len(plan.bundles)

    def build_usage(spec: str, input_tokens: int, output_tokens: int) -> Usage:
        output_tokens = min(output_tokens, request_count * get_output_limit(spec, settings))
        price = get_price(spec, settings, input_tokens // max(1, request_count))
        usd = compute_cost(price, input_tokens, output_tokens)
        return Usage(requests=request_count, input_tokens=input_tokens, output_tokens=output_tokens, usd=usd)

    total = Usage()
    for spec in specs:
        total += build_usage(spec, input_tokens, request_count * _REVIEW_TOKENS)
        if verifier := settings.verifier_spec:
            tokens_per_request = ceil(len(plan.prompts.verifier_prompt) / BYTES_PER_TOKEN) + _EXCERPT_TOKENS
            total += build_usage(
                verifier, request_count * tokens_per_request, request_count * _VERDICT_TOKENS
            )
    return total
