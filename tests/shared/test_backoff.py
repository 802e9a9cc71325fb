from hotseat_shared.backoff import Backoff


def test_the_delay_doubles_up_to_its_limit():
    assert [Backoff(0.5, 3).delay(failures) for failures in range(6)] == [0, 0.5, 1, 2, 3, 3]


def test_any_number_of_failures_gives_the_longest_delay():
    assert Backoff(0.5, 3).delay(10**6) == 3


def test_the_delay_grows_by_its_factor():
    assert [Backoff(5, 300, factor=4).delay(failures) for failures in range(1, 5)] == [5, 20, 80, 300]
