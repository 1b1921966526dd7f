"""A uniqueness validator and a lookup table for the records of a pack's input."""

from collections.abc import Iterable
from operator import attrgetter
from typing import Any

from pydantic import AfterValidator

from anvil.packs.locators import Mismatch


def unique(*fields: str) -> AfterValidator:
    """Build a validator that rejects a list in which two records have the same key.

    Args:
        *fields: The Python names of the fields that together form the key.

    Returns:
        A pydantic validator, used as in `tasks: Annotated[list[Task], unique("id")] = []`. Its error
        gives the indices of both records.
    """
    key = attrgetter(*fields)

    def check_uniqueness(records: Any) -> Any:
        first_indices: dict[Any, int] = {}
        for index, record in enumerate(records):
            if (first_index := first_indices.setdefault(key(record), index)) != index:
                name = " and ".join(fields)
                raise ValueError(
                    f"[{first_index}] and [{index}] have the same {name}, {key(record)!r}. Give each its own"
                )
        return records

    return AfterValidator(check_uniqueness)


class Table[RecordT](dict[str, RecordT]):
    """A dictionary of records in which `table[key]` raises `Mismatch` for an unknown key.

    `get` and `in` behave as for any dictionary.

    Args:
        noun: The name of a record in the error message, such as `"task"`.
        records: The records to index.
        by: The attribute to use as the key.
    """

    def __init__(self, noun: str, records: Iterable[RecordT], by: str = "id") -> None:
        super().__init__((getattr(record, by), record) for record in records)
        self.noun = noun

    def __missing__(self, key: str) -> RecordT:
        raise Mismatch(f"there is no {self.noun} {key!r}")
