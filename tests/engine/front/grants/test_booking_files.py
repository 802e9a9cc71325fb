"""The booking files of one device, without engines."""

import fcntl

from hotseat_engine.front.grants.booking_files import BookingFile


def test_a_share_takes_what_is_free_and_never_less_than_it_needs(tmp_path):
    a, b = BookingFile(tmp_path, "a", 100), BookingFile(tmp_path, "b", 100)
    assert (a.grow(50, 80), a.booking) == (None, 80)
    assert (b.grow(50, 80), b.booking) == ("it needs 50, and 20 of 100 is free; a has 80", 0)
    a.set(30)
    assert (b.grow(50, 80), b.booking) == (None, 70)


def test_a_neighbour_that_keeps_the_lock_blocks_nobody_and_lets_nothing_grow(tmp_path):
    share = BookingFile(tmp_path, "a", 100)
    with (tmp_path / "lock").open() as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        assert ("keeps the lock" in share.grow(1, 1), share.booking) == (True, 0)
    assert (share.grow(1, 1), share.booking) == (None, 1)
