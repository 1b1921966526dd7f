"""The types of the notebook parameters that `anvil.report` accepts."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Literal, TypedDict

from anvil.engine.model_config import ModelConfig
from anvil.engine.records import Orientation
from anvil.filesystem import PathLike

type ParameterValue = (
    PathLike | ModelConfig | float | Sequence[ParameterValue] | Mapping[str, ParameterValue] | None
)
type ParameterGrid = Mapping[str, Iterable[ParameterValue]]


class BundledParameters(TypedDict, total=False):
    """The parameters of the bundled notebooks. Each notebook's `parameters` cell describes its own."""

    ablate: bool
    args: str
    baseline: PathLike | None
    budget: float | None
    calibration: PathLike | None
    candidate: str | None
    cost_ratio: float | None
    data_dir: PathLike | None
    dataset: PathLike | None
    derive: bool
    domain: str | Sequence[str] | None
    final: bool | Literal["again"] | None
    gap: float | None
    held_out: float
    input: PathLike | Sequence[PathLike] | None
    judge: str | ModelConfig | None
    limit: int
    metric: str | None
    model: str | ModelConfig | Sequence[str | ModelConfig] | None
    orientation: Orientation | None
    packs: PathLike | Sequence[PathLike] | None
    per_kind: int
    prompts: PathLike | None
    repeats: int
    repo: PathLike | None
    reviewer: str | None
    reviewers: str | Sequence[str] | None
    rules: PathLike | Sequence[PathLike] | None
    run: PathLike | Sequence[PathLike] | None
    runs: str | Sequence[str] | None
    save_to: PathLike | None
    seed: int
    target: str | None
    target_precision: float | None
    target_recall: float | None
    verifier: str | ModelConfig | None
    without_rules: str | Sequence[str] | None
