"""A footprint without KV: its grants, and its turns beside a chat model."""

from dataclasses import replace

from hypothesis import given
from hypothesis import strategies as st

from hotseat_engine.contract import Demand, State, default_host_kv
from hotseat_operator.policy.terms import Terms
from hotseat_operator.policy.turns.plan import plan
from hotseat_operator.policy.turns.queue import order_waiters
from hotseat_operator.policy.turns.turn_input import TurnInput
from tests.operator.policy.turns.test_turns import waiting
from tests.operator.sizes import without_kv

BULK = Demand(1, prefill=5_000_000)


@given(
    st.integers(1, 10**6), st.sampled_from([0, 1, 5000, 10**6]), st.sampled_from([1, 512, 2**21]), st.data()
)
def test_it_serves_in_one_grant_that_maps_the_weights_and_no_more(weights, activations, chunk, data):
    sizes = without_kv(weights, activations=activations, chunk=chunk)
    turn = sizes.serving
    assert {sizes.minimum, sizes.maximum, sizes.floor(512), sizes.awake(10**9), sizes.for_request(1)} == {
        turn
    }
    assert (sizes.state(turn), sizes.state(turn - 1), sizes.state(sizes.dozing)) == (
        State.AWAKE,
        State.DOZING,
        State.DOZING,
    )
    assert (sizes.used(2 * turn), sizes.arena(2 * turn)) == (turn, sizes.arena(sizes.dozing))
    assert turn - sizes.dozing >= activations
    assert (sizes.shortened(turn), sizes.shortened(turn - 1).max_model_len) == (sizes, 0)
    assert default_host_kv(sizes, 1) == sizes.with_host_kv(2**30).host_kv == sizes.host_tokens == 0
    grant = data.draw(st.integers(0, 2 * turn))
    assert sizes.used(grant) <= grant
    assert (sizes.blocks(grant), sizes.state(sizes.used(grant))) == (0, sizes.state(grant))


def embedder(grant):
    sizes = without_kv(10_000, activations=5000)
    return TurnInput("embedder", sizes, Terms(), grant, BULK, True, 0.0, 0.0, 0.01, 1e9, 10_000, 0.5)


def test_a_bulk_job_takes_no_memory_beyond_its_turn():
    assert plan(10**6, [embedder(10)], 0).grants == {"embedder": 15_010}


def test_a_bulk_job_is_paused_a_step_before_a_chat_is_late():
    chat = replace(waiting("chat", 12_000, since=100.0, max_wait=5), wake_seconds=0.2)
    models = [embedder(15_010), chat]
    early = plan(16_000, models, 100.0)
    assert early.grants["embedder"] == 15_010
    assert 100 < early.again_at <= 105 - 0.5 - 0.2
    assert plan(16_000, models, early.again_at).grants["chat"] >= chat.floor


def test_in_an_overload_a_bulk_job_in_many_requests_gives_way_to_a_chat_but_many_queries_do_not():
    def first_served(tokens):
        late = replace(embedder(10), demand=Demand(64, prefill=tokens), serving_since=None)
        return order_waiters([late, waiting("chat", 12_000, since=1.0)], [], now=10.0)[0].waiter.name

    assert (first_served(5_000_000), first_served(640)) == ("chat", "embedder")
