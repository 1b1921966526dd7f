"""Locators: typed assertions about a pack's input, used both to anchor claims and to run checks."""

from collections.abc import Container, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Self

from pydantic import BaseModel, ConfigDict
from pydantic.alias_generators import to_camel

from anvil.engine.records import RefusedTier, Side


class Mismatch(Exception):
    """Raised by `Locator.recompute` when the input contradicts the locator.

    Args:
        detail: What is wrong with the claim. It is recorded in the refused anchor.
        tier: The tier of the refused anchor.
        ambiguous_in: The matching locations, if the locator is ambiguous.
    """

    def __init__(
        self, detail: str, tier: RefusedTier = "locator-mismatch", ambiguous_in: Iterable[str] = ()
    ) -> None:
        super().__init__(detail)
        self.tier = tier
        self.ambiguous_in = tuple(ambiguous_in)


@dataclass(frozen=True)
class Fact:
    """The result of `Locator.recompute`: a verified statement and its location."""

    path: str
    """The admitted document that the fact belongs to. The claim's quote, if any, must occur in it."""
    statement: str
    """The fact as a sentence. The verifier receives it, and a check uses it as its message."""
    found: Mapping[str, Any] = frozendict()
    """The recomputed values of the locator's optional fields, by Python field name.

    They are added to the anchor's locator. A claim that gives a different value is refused.
    """
    related: tuple[str, ...] = ()
    """Other paths that a claim may cite for this fact, such as the target of an edge."""
    beside: tuple[str, ...] = ()
    """Other paths whose first line is shown to the verifier. Paths that were not admitted are skipped."""
    lines: tuple[int, int] | None = None
    """The first and last line, if the document is a real file. The claim's quote must overlap them."""
    side: Side = "new"
    """The side of a diff that `lines` refers to."""


class Locator[DataT](BaseModel):
    """The base class of a type of fact that a finding can assert about an input of type `DataT`.

    A subclass is a pydantic model that sets `fact` and implements `recompute`. Its required fields
    identify the fact. Its optional fields are details that `recompute` always computes, so omitting one
    does not disable any check.
    """

    model_config = ConfigDict(
        alias_generator=to_camel,
        populate_by_name=True,
        frozen=True,
        extra="forbid",
        coerce_numbers_to_str=True,
    )

    fact: ClassVar[str]
    """The fact's name, which a claim gives as `{"fact": ...}`."""
    rule: ClassVar[str | None] = None
    """The name of the rule that the fact violates, if it is a defect. The rule sets the severity."""
    prompt_description: ClassVar[str | None] = None
    """The description of the fact in the review prompt. It is not inherited.

    The default is the first paragraph of the class's docstring.
    """

    def recompute(self, data: DataT) -> Fact:
        """Verify the fact against the input.

        Args:
            data: The pack's validated input.

        Returns:
            The fact's statement and location.

        Raises:
            Mismatch: If the fact does not hold.
        """
        raise NotImplementedError

    @classmethod
    def suspects(cls, data: DataT) -> Iterable[Self]:
        """List the locators that may hold in an input.

        If the class has a `rule`, each one that `recompute` confirms is a finding of the `checks` reviewer.
        The probe also derives its true claims from them.

        Args:
            data: The pack's validated input.

        Returns:
            Locators with only their required fields set. The default is none.
        """
        return ()

    @classmethod
    def suspects_among(cls, data: DataT, admitted: Container[str]) -> Iterable[Self]:
        """List the locators to check, given the paths that the gate admitted.

        Override this to report a defect that spans several paths once, at an admitted path.

        Args:
            data: The pack's validated input.
            admitted: The admitted paths.

        Returns:
            The locators to recompute. The default is `suspects(data)`.
        """
        return cls.suspects(data)

    def as_json(self) -> dict[str, Any]:
        """Serialize the locator.

        Returns:
            The `fact` name and the fields that are not None, with camelCase keys.
        """
        return {"fact": self.fact, **self.model_dump(mode="json", by_alias=True, exclude_none=True)}

    @classmethod
    def describe(cls) -> str:
        """Describe the fact for the review prompt.

        Returns:
            One line of the form `fact(field, optionalField?): description`.
        """
        fields = [
            (f.alias or name) + ("" if f.is_required() else "?") for name, f in cls.model_fields.items()
        ]
        description = vars(cls).get("prompt_description") or (cls.__doc__ or "").split("\n\n")[0]
        return f"{cls.fact}({', '.join(fields)}): {' '.join(description.split())}"
