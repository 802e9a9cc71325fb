"""Who gets in when a server is full."""

import contextlib

from hotseat_shared.http.limits import MAX_BODY_BYTES, MAX_OPEN_BYTES, Limits
from hotseat_shared.http.refusal import Refusal


def fill(stack, limits, key, body=b""):
    """Opens requests until one is refused, and returns how many got in."""
    count = 0
    with contextlib.suppress(Refusal):
        while True:
            stack.enter_context(limits.admitted(len(body), key))(body)
            count += 1
    return count


def test_each_further_key_finds_room_and_all_together_stay_within_twice_the_limit():
    with contextlib.ExitStack() as stack:
        limits = Limits(64, 1000)
        assert [fill(stack, limits, key) for key in "abcda"] == [64, 32, 16, 8, 0]
    with contextlib.ExitStack() as stack:
        assert fill(stack, limits, "d") == 64


def test_a_key_leaves_open_files_for_the_others_and_a_server_without_keys_uses_them_all():
    with contextlib.ExitStack() as stack:
        limits = Limits(1000, 64)
        assert [fill(stack, limits, key) for key in "abc"] == [56, 4, 2]
        assert fill(stack, Limits(1000, 64), None) == 64


def test_one_keys_large_bodies_keep_no_other_key_out():
    with contextlib.ExitStack() as stack:
        limits, body = Limits(1000, 1000), bytes(MAX_BODY_BYTES)
        assert [fill(stack, limits, key, body) for key in "ab"] == [MAX_OPEN_BYTES // MAX_BODY_BYTES, 4]
