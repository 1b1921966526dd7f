"""Classifies issue tracker statuses."""

import re
from dataclasses import dataclass


@dataclass(frozen=True)
class Statuses:
    """A set of statuses whose `in` ignores case, spaces and punctuation: `Won’t Fix` matches `wontfix`."""

    names: frozenset[str]

    @classmethod
    def from_names(cls, names: str) -> Statuses:
        return cls(frozenset(names.split()))

    def __contains__(self, status: str | None) -> bool:
        return re.sub(r"[\W_]", "", (status or "").casefold()) in self.names

    def __or__(self, other: Statuses) -> Statuses:
        return Statuses(self.names | other.names)


WAITING = Statuses.from_names(
    "open new reopened todo backlog notstarted blocked triage triaged pending waiting onhold hold planned "
    "deferred 待处理"
)
STARTED = Statuses.from_names("inprogress doing started active inreview 处理中 进行中")
OPEN = WAITING | STARTED

DELIVERED = Statuses.from_names(
    "done resolved solved fixed complete completed delivered shipped released answered 已解决 已完成"
)
CLOSED = Statuses.from_names("closed 已关闭")
"""Closed statuses that do not say whether anything was delivered."""
DONE = DELIVERED | CLOSED

DECLINED = Statuses.from_names(
    "rejected declined dropped wontfix wontdo notplanned cancelled canceled invalid 已拒绝 已取消"
)
DUPLICATE = Statuses.from_names("duplicate 重复")
DROPPED = DECLINED | DUPLICATE
