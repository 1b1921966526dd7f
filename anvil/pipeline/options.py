"""The types of the keyword arguments that the public functions share."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, NotRequired, TypedDict

from pydantic import BaseModel
lazy import pandas as pd
lazy import polars as pl

from anvil.engine.calibration import Calibration
from anvil.engine.model_config import ModelLike
from anvil.engine.records import Orientation, Severity
from anvil.engine.rules import Rule
from anvil.engine.settings import Budget, Price
from anvil.engine.unread import AllowedReason
from anvil.filesystem import PathLike
from anvil.packs.contract import Input

type Frame = pl.DataFrame | pd.DataFrame
type OneOrMany[T] = T | Sequence[T]
type InputSource = OneOrMany[PathLike | Mapping[str, Any] | Input | Frame]
"""A path, `-`, the text of a diff, a pack's payload or a frame, or a list of these that form one input."""
type FindingsSource = PathLike | Mapping[str, object] | Sequence[Mapping[str, object] | BaseModel] | Frame
"""A reviewer's reply, its list of findings, a frame of findings, or the path of a JSON file."""
type VerdictsSource = PathLike | Mapping[str, object]
"""An external verifier's reply, or the path of a JSON file that contains it."""


class BudgetOptions(TypedDict, total=False):
    """Hard limits on the requests, tokens and US dollars of one call."""

    requests: int | None
    tokens: int | None
    usd: float | None


class PriceOptions(TypedDict):
    """US dollars for a million input tokens and a million output tokens."""

    input: float
    output: float
    cache_read: NotRequired[float]
    cache_write: NotRequired[float]


class PlanningOptions(TypedDict, total=False):
    """The settings that select the pack, the candidates, the bundles and the rules."""

    packs: OneOrMany[PathLike] | None
    include: OneOrMany[str] | None
    exclude: OneOrMany[str] | None
    extensions: OneOrMany[str] | None
    max_bytes: int | None
    max_candidates: int | None
    bundle_chars: int | None
    rules: OneOrMany[PathLike | Rule] | None
    without_rules: OneOrMany[str] | None


class PolicyOptions(TypedDict, total=False):
    """The settings that decide which findings are kept."""

    orientation: Orientation | None
    min_severity: Severity | None
    calibration: PathLike | Calibration | None


class ReanchorOptions(PlanningOptions, PolicyOptions, total=False):
    """The settings of a stored run that `reanchor` can override."""


class SettingsOptions(PlanningOptions, PolicyOptions, total=False):
    """Settings as keyword arguments, without `domain`, `model` and `budget`.

    Each key overrides the setting of the same name, and None leaves it unchanged. `config` names a
    settings file to read in place of the repository's `anvil.toml`.
    """

    config: PathLike | None
    store: PathLike | None
    columns: Mapping[str, str] | None
    models: OneOrMany[ModelLike] | None
    verifier: ModelLike | None
    model_configs: Mapping[str, ModelLike | Mapping[str, Any]] | None
    concurrency: int | None
    retries: int | None
    timeout: float | None
    temperature: float | None
    max_output_tokens: int | None
    max_tool_calls: int | None
    output: Literal["auto", "native", "tool", "prompted"] | None
    prices: Mapping[str, Price | PriceOptions] | None
    allow_unread: OneOrMany[AllowedReason] | None
    prompts: PathLike | None
    review_prompt: str | None
    verify_prompt: str | None


class ReviewOptions(SettingsOptions, total=False):
    """Every setting of a review, as keyword arguments."""

    domain: str | None
    model: OneOrMany[ModelLike] | None
    budget: Budget | BudgetOptions | None
