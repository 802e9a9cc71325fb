from hypothesis import given
from hypothesis import strategies as st

from hotseat_engine.scheduler.ngram import NgramLookup


def test_the_longest_match_goes_before_the_latest():
    tokens = [1, 2, 3, 70, 71, 9, 2, 3, 80, 81, 1, 2, 3]
    assert (NgramLookup(2, 3).drafts(tokens, 2), NgramLookup(2, 2).drafts(tokens, 2)) == ([70, 71], [80, 81])
    assert NgramLookup(4, 5).drafts(tokens, 2) == []


def test_a_cycle_is_taken_to_go_on():
    assert NgramLookup(2, 2).drafts([9, 1, 2, 1, 2], 5) == [1, 2, 1, 2, 1]


# The bytes of these tokens also match across token boundaries, which the lookup must ignore.
@given(st.lists(st.sampled_from([0, 1, 256, 257, 65536]), min_size=1, max_size=20))
def test_a_growing_sequence_gets_what_a_plain_search_finds(tokens):
    lookup = NgramLookup(1, 3)
    for end in range(1, len(tokens) + 1):
        found = [
            tokens[at]
            for length in (3, 2, 1)
            for at in range(end - 1, length - 1, -1)
            if tokens[at - length : at] == tokens[end - length : end]
        ]
        assert lookup.drafts(tokens[:end], 1) == found[:1]
