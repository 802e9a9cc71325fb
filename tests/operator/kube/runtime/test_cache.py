from hotseat_operator.kube.runtime.cache import ObjectCache
from hotseat_operator.kube.runtime.client import PODS


def pod(name, version, uid=None):
    return {
        "metadata": {
            "name": name,
            "uid": uid or name,
            "resourceVersion": str(version),
            "creationTimestamp": "",
        }
    }


def versions(cache):
    return {body["metadata"]["uid"]: int(body["metadata"]["resourceVersion"]) for body in cache.group("")}


def test_a_late_event_neither_undoes_a_change_nor_brings_back_the_deleted():
    cache = ObjectCache(PODS, lambda body, gone: None)
    for body in (pod("a", 10), pod("a", 9), pod("b", 3)):
        cache.put(body)
    cache.remove(pod("b", 4))
    cache.put(pod("b", 3))
    assert versions(cache) == {"a": 10}
    cache.put(pod("b", 5, uid="b again"))
    cache.remove(pod("b", 4))
    assert versions(cache) == {"a": 10, "b again": 5}


def test_an_object_that_left_the_selector_can_come_back():
    cache = ObjectCache(PODS, lambda body, gone: None)
    cache.put(pod("a", 1))
    cache.remove(pod("a", 2))
    cache.put(pod("a", 3))
    cache.remove(pod("a", 2))
    assert versions(cache) == {"a": 3}


async def test_a_listing_reveals_missed_deletions_and_spares_what_is_newer_than_itself():
    class Listing:
        async def list(self, kind, namespace, labels):
            return {"metadata": {"resourceVersion": "20"}, "items": [pod("kept", 15)]}

    deleted = []
    cache = ObjectCache(PODS, lambda body, gone: gone and deleted.append(body["metadata"]["name"]))
    for body in (pod("kept", 5), pod("missed", 6), pod("just made", 21)):
        cache.put(body)
    await cache.refresh(Listing())
    assert (versions(cache), deleted) == ({"kept": 15, "just made": 21}, ["missed"])


def test_a_cache_is_stale_from_a_change_that_its_watch_missed_until_the_watchs_next_event():
    cache = ObjectCache(PODS, lambda body, gone: None)
    cache.watched(pod("a", 1), gone=False)
    cache.put(pod("a", 1))
    assert cache.stale_for == 0
    cache.put(pod("a", 2))
    first = cache.stale_for
    cache.put(pod("b", 3))
    assert cache.stale_for > first > 0
    cache.watched(pod("a", 2), gone=False)
    assert cache.stale_for == 0
