"""The probe modes, and anchoring each claim of an input in every mode."""

import json
from dataclasses import replace
from typing import Literal, get_args

from pydantic import ValidationError

from anvil.engine.anchor_resolution import anchor_without_pack
from anvil.engine.documents import Document
from anvil.engine.errors import InputError
from anvil.engine.records import Anchor, Record
from anvil.engine.text import truncate_to_line
from anvil.packs.context import Subject
from anvil.packs.loader import format_pack_exception
from anvil.pipeline.anchoring import anchor_claim
from anvil.pipeline.planning import Plan
from anvil.probing.claims import LabelledClaim, Outcome
from anvil.probing.inputs import ProbeInput

_MAX_CLAIM_LENGTH = 160

Mode = Literal["M1", "M2", "M3", "full"]
MODES: tuple[Mode, ...] = get_args(Mode)
REQUIRED_MODES: tuple[Mode, ...] = ("M2", "M3", "full")
"""The modes in which every true claim must anchor. M1 has no structure to recompute a locator from."""


def build_mode_contexts(plan: Plan) -> dict[Mode, Subject]:
    """Return the context that the anchorer receives in each mode.

    M1 has the documents. M2 adds the convention document and M3 the candidates. `full` is production's.
    """
    documents = replace(plan.subject, convention=None, candidates=None, input=None, workspace=None)
    payload_json = json.dumps(plan.payload, ensure_ascii=False)
    return {
        "M1": documents,
        "M2": replace(documents, convention=Document.of_text(plan.pack.convention, payload_json)),
        "M3": replace(documents, candidates=plan.candidates),
        "full": plan.subject,
    }


class Trial(Record):
    """One claim, and its anchor in each mode."""

    domain: str
    input: str
    labelled: LabelledClaim
    anchors: dict[Mode, Anchor]
    documents_suffice: bool = False
    """Whether M2 missed the claim although the documents alone contain everything that it needs."""

    def get_outcome(self, mode: Mode) -> Outcome:
        return self.labelled.classify_anchor(self.anchors[mode])

    def fails_in_mode(self, mode: Mode) -> bool:
        return self.get_outcome(mode) in (
            ("false anchor", "missed") if mode in REQUIRED_MODES else ("false anchor",)
        )

    @property
    def failing_mode(self) -> Mode | None:
        """The mode closest to production in which the trial fails, or None."""
        return next(filter(self.fails_in_mode, reversed(MODES)), None)

    def describe_anchor(self, mode: Mode) -> str:
        anchor = self.anchors[mode]
        return anchor.detail or anchor.fact or f"found at {anchor.location}"

    def to_table_row(self, mode: Mode) -> dict[str, str]:
        """Describe the claim and its outcome in `mode`, for display."""
        claim = self.labelled.claim
        claim_parts = [json.dumps(part, ensure_ascii=False) for part in (claim.locator, claim.quote) if part]
        location = claim.path + (f":{claim.line}" if claim.line else "")
        return {
            "kind": self.labelled.kind,
            "claim": truncate_to_line(" ".join([location, *claim_parts]), _MAX_CLAIM_LENGTH),
            "outcome": self.get_outcome(mode),
            "reason": f"{self.anchors[mode].tier}: {self.describe_anchor(mode)}",
        }


def run_trials(probe_input: ProbeInput) -> list[Trial] | str:
    """Return the trials of `probe_input`, or an error message if its pack raised an exception."""
    try:
        claims, contexts = probe_input.claims, build_mode_contexts(probe_input.plan)
    except InputError:
        raise
    except Exception as error:  # A pack is third-party code, and can raise any exception.
        cause = format_pack_exception(error, probe_input.pack.directory)
        return f"On {probe_input.review_input.name} the pack raised {cause}"
    trials, has_structure = [], None
    for labelled in claims:
        anchors = {mode: anchor_claim(labelled.claim, context) for mode, context in contexts.items()}
        documents_suffice = labelled.classify_anchor(anchors["M2"]) == "missed"
        if documents_suffice and labelled.claim.locator:
            documents_suffice = has_structure = (
                _has_structured_document(contexts["M1"]) if has_structure is None else has_structure
            )
        elif documents_suffice:
            documents_suffice = (
                labelled.classify_anchor(anchor_without_pack(labelled.claim, contexts["M1"].corpus))
                == "anchored"
            )
        origin = {"domain": probe_input.pack.id, "input": probe_input.review_input.name}
        trials.append(
            Trial(**origin, labelled=labelled, anchors=anchors, documents_suffice=documents_suffice)
        )
    return trials


def _has_structured_document(context: Subject) -> bool:
    """Return whether an admitted document is JSON that matches the pack's input model."""
    for document in context.documents.values():
        try:
            if context.pack.input.model_validate_json(document.text).model_fields_set:
                return True
        except ValidationError:
            continue
    return False
