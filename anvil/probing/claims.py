"""Claims whose truth is known, and the classification of their anchors."""

from typing import Any, Literal

from anvil.engine.records import Anchor, Claim, Record, hash_json

Truth = Literal["true", "false", "ambiguous"]
Outcome = Literal["anchored", "missed", "refused", "false anchor"]

UNREPORTABLE_KIND = "fault at no candidate's path"
"""The kind of a true fact that no run could report, because the pack locates it at no candidate's path."""

_LOCATION_FIELDS = ("path", "side", "start", "end")


class LabelledClaim(Record):
    """A claim with its ground truth. Only a true claim may anchor, and only at its expected location."""

    claim: Claim
    truth: Truth
    kind: str
    """How the claim was generated, such as `fixture`, `quote` or `reversed edge`."""
    expect: dict[str, Any] = {}
    """The expected values of the anchor's fields."""

    @property
    def id(self) -> str:
        return hash_json(self.claim.model_dump(), length=8)

    def classify_anchor(self, anchor: Anchor) -> Outcome:
        """Return the outcome for `anchor`. A true claim at the wrong location is a false anchor too."""
        if not anchor.anchored:
            return "missed" if self.truth == "true" else "refused"
        is_at_expected_location = all(
            getattr(anchor, name) == self.expect[name] for name in _LOCATION_FIELDS if name in self.expect
        )
        return "anchored" if self.truth == "true" and is_at_expected_location else "false anchor"
