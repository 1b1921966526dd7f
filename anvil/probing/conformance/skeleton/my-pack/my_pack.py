"""A pack that reviews a list of items. Replace its input model, candidates and locators with your own."""

from collections.abc import Iterator
from functools import cached_property
from typing import Annotated, Self

from anvil.packs import (
    READ,
    SEARCH,
    Candidate,
    Enumeration,
    Fact,
    Input,
    Locator,
    Mismatch,
    Pack,
    Shape,
    Table,
    anchor_claim,
    unique,
)


class Item(Shape):
    id: str
    text: str
    owner: str | None = None
    archived: bool = False

    @property
    def path(self) -> str:
        return f"item/{self.id}"


class Items(Input):
    items: Annotated[list[Item], unique("id")] = []

    @cached_property
    def by_id(self) -> Table[Item]:
        return Table("item", self.items)


class Unowned(Locator[Items]):
    """The item has no owner."""

    fact = "unowned"
    rule = "needs-owner"

    item_id: str

    def recompute(self, data: Items) -> Fact:
        item = data.by_id[self.item_id]
        if item.owner:
            raise Mismatch(f"{item.id} is owned by {item.owner}")
        return Fact(item.path, f"The item {item.id} has no owner.")

    @classmethod
    def suspects(cls, data: Items) -> Iterator[Self]:
        return (cls(item_id=item.id) for item in data.items)


def list_items(data: Items) -> Enumeration:
    """Return a candidate for each item. Its `part` is the subset of the input that it covers."""
    return Enumeration(
        [
            Candidate(
                id=item.id,
                path=item.path,
                text=item.text,
                title=f"{item.id}, owner: {item.owner or 'none'}",
                deleted=item.archived,
                part={"items": [item]},
            )
            for item in data.items
        ]
    )


pack = Pack(
    id="my-pack",
    title="My pack",
    orientation="precision-first",
    format="my-pack-items",
    input=Items,
    convention="my-pack/items.json",
    source=list_items,
    anchorer=anchor_claim,
    tools=[READ, SEARCH],
    locators=[Unowned],
)
