"""Token prices and costs."""

from datetime import UTC, datetime
from functools import lru_cache

lazy from genai_prices import Usage as PricedUsage
lazy from genai_prices import calc_price
lazy from genai_prices.types import ModelInfo, calc_unit_price

from anvil.engine.settings import Price, Settings
from anvil.engine.specs import is_free_spec

BYTES_PER_TOKEN = 3.5
"""Used for estimates. Code and English average 3 to 4 bytes per token."""

_CACHE_WRITE_MULTIPLIER = 1.25
"""The premium of Anthropic and OpenAI, which applies to a user's price that has no `cache_write`."""
_AGENT_PROVIDERS = frozendict(claude="anthropic", codex="openai")


def get_price(spec: str, settings: Settings, prompt_tokens: int = 0) -> Price | None:
    """Return the user's price of `spec`, or else its list price for a prompt of `prompt_tokens`.

    Return None if the price is unknown. A config with its own `base_url` has no list price.
    """
    config = settings.resolve_model(spec)
    if is_free_spec(config.model):
        return Price(input=0, output=0)
    if price := settings.get_user_price(spec):
        if price.cache_write is not None:
            return price
        return price.model_copy(update={"cache_write": price.input * _CACHE_WRITE_MULTIPLIER})
    if config.base_url is not None or (model := _find_listed_model(config.model)) is None:
        return None
    rates = model.get_prices(datetime.now(UTC))

    def get_rate(name: str) -> float | None:
        rate = getattr(rates, f"{name}_mtok")
        return None if rate is None else float(calc_unit_price(rate, 1, prompt_tokens, 1))

    has_hourly_cache = "1h" in config.provider_settings.values()
    return Price(
        input=get_rate("input") or 0,
        output=get_rate("output") or 0,
        cache_read=get_rate("cache_read"),
        cache_write=(get_rate("cache_write_1h") if has_hourly_cache else None) or get_rate("cache_write"),
    )


def compute_cost(
    price: Price | None,
    input_tokens: int,
    output_tokens: int,
    cache_read_tokens: int = 0,
    cache_write_tokens: int = 0,
) -> float | None:
    """Return the cost in US dollars. `input_tokens` includes the cache reads and writes."""
    if price is None:
        return None
    return (
        max(0, input_tokens - cache_read_tokens - cache_write_tokens) * price.input
        + cache_read_tokens * (price.input if price.cache_read is None else price.cache_read)
        + cache_write_tokens * (price.input if price.cache_write is None else price.cache_write)
        + output_tokens * price.output
    ) / 1e6


def compute_max_cost(price: Price | None, input_tokens: int, output_tokens: int) -> float | None:
    """Return the highest cost of these tokens: the input may all be written to the prompt cache."""
    has_write_premium = price is not None and (price.cache_write or 0) > price.input
    return compute_cost(price, input_tokens, output_tokens, 0, input_tokens if has_write_premium else 0)


@lru_cache(maxsize=256)
def _find_listed_model(spec: str) -> ModelInfo | None:
    provider, _, name = spec.partition(":")
    if not name or provider == "cmd":
        return None
    provider = _AGENT_PROVIDERS.get(provider, provider).removesuffix("-chat").removesuffix("-responses")
    try:
        return calc_price(PricedUsage(input_tokens=0), name, provider_id=provider).model
    except LookupError:
        return None
