"""What the lowest parts of the IR know of a loop's body, which `ir/body.py` defines."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from graphdrop.ir.body import Body
    from graphdrop.ir.sizes import Dim

BODY = "body"


class Nested:
    """An attribute that holds ops. It is no ABC, since `isinstance` of one is slow."""

    # Equal for those that do the same, whatever their values are called.
    key: Hashable
    # The run-time sizes that it mentions.
    symbols: frozenset[str]

    def substituted(self, sizes: Mapping[str, Dim]) -> Nested:
        raise NotImplementedError


def body_in(attrs: Mapping[str, Any]) -> Body | None:
    body = attrs.get(BODY)
    return body if isinstance(body, Nested) else None  # type: ignore[return-value]
