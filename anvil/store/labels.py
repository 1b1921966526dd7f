"""Users' labels, in an append-only table: an undo adds a row, so no label is ever deleted."""

import json
from collections.abc import Iterable
from typing import Annotated, Literal, Self

from pydantic import model_validator

from anvil.engine.records import CaseInsensitive, Finding, Record, Severity, Side, hash_json
from anvil.engine.run import Run
from anvil.store.database import Database

LabelValue = Literal["right", "wrong", "unsure", "missed"]


class Label(Record):
    """A user's label on a finding or, with the value `missed`, a defect that no reviewer reported."""

    case: str
    """The id of a data set's case, or `get_case_id(run)`."""
    label: Annotated[LabelValue, CaseInsensitive]
    finding: str | None = None
    """The finding's fingerprint."""
    path: str | None = None
    start: int | None = None
    end: int | None = None
    side: Annotated[Side | None, CaseInsensitive] = None
    description: str = ""
    """The finding's message, or what the missed defect is."""
    severity: Annotated[Severity | None, CaseInsensitive] = None

    @model_validator(mode="after")
    def _check_required_fields(self) -> Self:
        if self.label == "missed" and not self.description.strip():
            raise ValueError("description: say what the missed defect is")
        if self.label != "missed" and not self.finding:
            raise ValueError("finding: give the id of the finding that is labelled")
        return self

    @classmethod
    def from_finding(cls, finding: Finding, case: str, label: LabelValue) -> Self:
        location = finding.anchor.model_dump(include={"start", "end", "side"})
        details = {"path": finding.path, "description": finding.message, "severity": finding.severity}
        return cls.model_validate(
            {"case": case, "label": label, "finding": finding.id, **location, **details}
        )


def get_case_id(run: Run) -> str:
    """Return the case id of a run that belongs to no data set. Runs of the same input share it."""
    return f"run-{hash_json(run.domain, run.input, length=12)}"


def get_latest_labels(labels: Iterable[Label]) -> list[Label]:
    """Return the latest label of each finding, and each missed defect once."""
    return list({(label.case, label.finding or label): label for label in labels}.values())


class LabelStore:
    """The labels in a store."""

    def __init__(self, store: Database) -> None:
        self._store = store

    def add_label(self, label: Label) -> int:
        """Save `label` immediately, and return the number to pass to `undo_label`."""
        return self._append_row(label.model_dump_json(exclude_none=True))

    def undo_label(self, number: int | None = None) -> Label | None:
        """Undo the label `number`, by default the latest. The finding's previous label applies again."""
        active_labels = self._read_active_labels()
        number = max(active_labels, default=0) if number is None else number
        if number in active_labels:
            self._append_row(json.dumps({"undoes": number}))
        return active_labels.get(number)

    def list_labels(self) -> list[Label]:
        """Return the latest labels that have not been undone."""
        return get_latest_labels(self._read_active_labels().values())

    def _append_row(self, body: str) -> int:
        return int(self._store.execute("INSERT INTO labels (body) VALUES (?) RETURNING number", [body])[0][0])

    def _read_active_labels(self) -> dict[int, Label]:
        active_labels: dict[int, Label] = {}
        for number, body in self._store.execute("SELECT number, body FROM labels ORDER BY number"):
            if "undoes" in (row := json.loads(body)):
                active_labels.pop(row["undoes"], None)
            else:
                active_labels[number] = Label.model_validate(row)
        return active_labels
