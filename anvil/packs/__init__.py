"""The pack contract, the loader, and the building blocks that packs share. See docs/writing-a-pack.md."""

from anvil.engine.documents import Candidate, Document, Passage
from anvil.packs.anchoring import anchor_claim
from anvil.packs.context import Subject
from anvil.packs.contract import Enumeration, Input, Pack, Shape
from anvil.packs.evidence import READ, SEARCH, EvidenceError, EvidenceTool
from anvil.packs.locators import Fact, Locator, Mismatch
from anvil.packs.tables import Table, unique

__all__ = [
    "READ",
    "SEARCH",
    "Candidate",
    "Document",
    "Enumeration",
    "EvidenceError",
    "EvidenceTool",
    "Fact",
    "Input",
    "Locator",
    "Mismatch",
    "Pack",
    "Passage",
    "Shape",
    "Subject",
    "Table",
    "anchor_claim",
    "unique",
]
