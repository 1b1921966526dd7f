"""The pack contract: the input models, the source's result, and the pack definition."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, model_validator
from pydantic.alias_generators import to_camel

from anvil.engine.documents import Candidate, Document
from anvil.engine.gate import DEFAULT_PATHS
from anvil.engine.masking import mask_candidate_content, mask_secrets
from anvil.engine.records import Anchor, Claim, Orientation, Remark
from anvil.engine.rules import Rule
from anvil.packs.context import Subject
from anvil.packs.evidence import EvidenceTool
from anvil.packs.locators import Locator


class Shape(BaseModel):
    """The base class of a record in a pack's input: an immutable pydantic model.

    Fields are snake_case in Python and camelCase in JSON. To accept real exports, unknown keys are
    ignored, a null value counts as absent, and a number is accepted for a string field.
    """

    model_config = ConfigDict(
        alias_generator=to_camel, populate_by_name=True, frozen=True, coerce_numbers_to_str=True
    )

    @model_validator(mode="before")
    @classmethod
    def _drop_null_values(cls, data: Any) -> Any:
        if isinstance(data, dict) and any(value is None for value in data.values()):
            return {key: value for key, value in data.items() if value is not None}
        return data


class Input(Shape):
    """The base class of a pack's top-level input.

    Unlike in a `Shape`, an unknown key is an error, so that a misspelt key is not read as an empty input.
    Define `functools.cached_property` indexes, such as a `Table`, for locators to use.
    """

    model_config = ConfigDict(extra="forbid")

    def payload(self) -> dict[str, Any]:
        """Serialize the input.

        Returns:
            JSON data with camelCase keys, which validates to an equal input.
        """
        return self.model_dump(mode="json", by_alias=True, exclude_unset=True)

    def masked(self, found: set[str]) -> Self:
        """Mask secret values. The engine calls this before it lists candidates.

        Args:
            found: A set to which each masked value is added.

        Returns:
            The input with each secret replaced by a mask.
        """
        payload = self.payload()
        masked = mask_secrets(payload, found)
        return self if masked == payload else self.model_validate(masked)

    def without(self, secret: Sequence[Candidate]) -> Self:
        """Remove the content of secret paths.

        Args:
            secret: The candidates that the gate excluded as secret.

        Returns:
            A copy of the input in which their content is fully masked.
        """
        return self.model_validate(mask_candidate_content(self.payload(), secret))


@dataclass(frozen=True)
class Enumeration:
    """The result of `Pack.source`.

    Attributes:
        candidates: Every unit of review, including those that the gate will exclude.
        documents: The quotable text of each path. A path without a document gets one that is built from
            the text of its candidates.
        notes: Messages for the user, which the plan and the run display.
    """

    candidates: Sequence[Candidate]
    documents: Sequence[Document] = ()
    notes: Sequence[str] = ()


@dataclass(frozen=True)
class Pack[InputT: Input]:
    """The definition of a review domain.

    A pack's module assigns it to the name `pack`, and the loader adds the prompts and rules from the
    module's directory. Every function in it must be pure and deterministic.
    """

    id: str
    """The value of `--domain`: lower case with hyphens, and equal to the directory's name."""
    title: str
    """The display name, which prompt templates can use."""
    orientation: Orientation
    """`precision-first` defers a finding that the verifier cannot decide, and `recall-first` keeps it."""
    format: str
    """The name of the input format, as in `{"format": ..., "payload": ...}`."""
    input: type[InputT]
    """The model that validates the input."""
    convention: str
    """The path of the convention document, which holds the input as JSON."""

    source: Callable[[InputT], Enumeration]
    """Lists the candidates (P0). It flags binary and deleted ones, and the gate decides what to exclude."""
    anchorer: Callable[[Claim, Subject], Anchor]
    """Anchors a claim (P5). Use `anchor_claim` if the pack defines its facts as `locators`."""
    tools: Sequence[EvidenceTool]
    """The evidence tools that a model may call (P4). It may be empty."""
    prompts: Mapping[str, str] = frozendict()
    """The templates by name. The default is `prompts/review.md` and `prompts/verify.md`."""
    rules: Sequence[Rule] = ()
    """The rules. The default is `rules/*.md`, ordered by file name."""

    locators: Sequence[type[Locator[InputT]]] = ()
    """The facts that a finding can assert. Their `suspects` are the pack's deterministic checks."""
    checks: Callable[[Subject], Iterable[Remark]] | None = None
    """Additional checks, for defects that are identified by a quote and not by a locator."""
    default_paths: tuple[str, ...] = DEFAULT_PATHS
    """Globs of the paths that the gate excludes unless the user includes them."""
    extensions: tuple[str, ...] | None = None
    """The file extensions that the gate admits, or None for all."""
    admits: Callable[[Candidate], bool] | None = None
    """Replaces the gate's `extension` predicate, where a path's suffix does not identify its type."""
    relocates: bool = False
    """Whether a quote may anchor in a document other than the one that the finding names."""
    bounded: bool = True
    """False if the candidates are only seeds, and not a complete enumeration."""
    directory: Path | None = None
    """The pack's directory. The loader sets it."""
