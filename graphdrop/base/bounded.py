"""A cache that cannot grow without end."""

from __future__ import annotations

from typing import TypeVar

K = TypeVar("K")
V = TypeVar("V")


class BoundedCache(dict[K, V]):
    """Evicts first in, first out, so that a hit is a plain dict's look-up."""

    __slots__ = ("limit",)

    def __init__(self, limit: int) -> None:
        self.limit = limit

    def add(self, key: K, value: V) -> V:
        self.make_room()
        self[key] = value
        return value

    def make_room(self) -> None:
        """For one more entry. Other threads may be adding theirs."""
        if (excess := len(self) + 1 - self.limit) > 0:
            for oldest in list(self)[:excess]:
                self.pop(oldest, None)
