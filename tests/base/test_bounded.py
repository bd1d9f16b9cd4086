"""The bounded cache's one policy."""

from graphdrop.base.bounded import BoundedCache


def test_the_entry_stored_longest_ago_goes_first():
    cache = BoundedCache(2)
    assert [cache.add(key, key.upper()) for key in "abc"] == ["A", "B", "C"]
    assert cache == {"b": "B", "c": "C"}
    cache["b"] = cache.pop("b")
    cache.add("d", "D")
    assert list(cache) == ["b", "d"]
