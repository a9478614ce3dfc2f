from watcher.journal.sql.body_cache import BodyCache


def test_cache_keeps_the_newest_bodies_that_fit_and_each_owners_apart():
    cache = BodyCache(30)
    cache.add("other", [(3, b"o" * 10)], 30)
    cache.add("ours", [(n, bytes([n]) * 10) for n in (1, 2, 2, 3, 4)], 40)
    assert [cache.get("ours", n) for n in (1, 3, 4)] == [b"\1" * 10, b"\3" * 10, None]
    assert cache.get("other", 3) is None


def test_removing_and_forgetting_make_room():
    cache = BodyCache(30)
    cache.add("ours", [(1, b"." * 10), (2, b"." * 10)], 30)
    cache.add("other", [(1, b"." * 10)], 30)
    cache.remove("ours", [2])
    cache.forget("other")
    cache.add("ours", [(3, b"." * 20)], 30)
    assert [bool(cache.get("ours", n)) for n in (1, 2, 3)] == [True, False, True]
