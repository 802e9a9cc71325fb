"""Sequences of events that a simpler protocol would get wrong. `World` checks that no GPU overfills."""

from hotseat_engine.contract import Attach, Grant
from hotseat_engine.front.grants.fence import Fence
from tests.operator.arbiter.world import CAPACITY, World


def test_a_second_plan_before_the_confirmation_keeps_the_booking(world):
    held = world.engines["a"].held
    world.ask("b")
    first = world.ledger.replicas["a"].grant
    world.operator.capacity -= 5
    world.step()
    assert world.ledger.replicas["a"].grant < first < held
    assert world.booking("a") >= held
    assert world.keeps_out("b")


def test_an_old_confirmation_frees_nothing(world):
    world.serve("b")
    old_confirmation = world.engines["a"].report(world.now)
    world.serve("a")
    world.ask("b")
    world.operator.hear("a", old_confirmation)
    assert world.keeps_out("b")
    assert world.booking("a") >= world.engines["a"].held


def test_a_mapping_in_flight_counts_against_a_confirmation():
    world = World("a", "b")
    a = world.engines["a"]
    world.ask("a")
    a.obey(*world.take_orders("a"))
    a.begin_resize()
    a.requests = 0
    world.hear("a")
    world.ask("b")
    for order in world.take_orders("a"):
        a.obey(order)
    assert (a.held, a.fence.grant) == (0, 0)
    world.hear("a")
    assert world.keeps_out("b")
    world.settle()
    assert world.engines["b"].awake


def test_a_workers_death_does_not_free_its_booking(world):
    a = world.engines["a"]
    world.ask("b")
    world.take_orders("a")
    a.lose_worker()
    world.hear("a")
    assert world.keeps_out("b")
    world.deliver("a", [])
    assert a.awake, "its front has restarted it inside the old grant"


def test_a_restarted_front_is_booked_until_its_old_workers_are_gone(world):
    world.engines["a"].restart_front()
    world.ask("b")
    world.settle()
    assert not world.engines["b"].awake
    world.engines["a"].lingering = 0
    world.settle()
    assert world.engines["b"].awake


def test_a_restarted_front_does_not_obey_a_deposed_leader():
    world = World("a", "b")
    world.ask("a")
    delayed = world.take_orders("a")
    world.engines["a"].restart_front()
    world.engines["a"].requests = 0
    world.operator = world.start_operator()
    world.serve("b")
    world.deliver("a", delayed)
    assert world.engines["a"].held == 0


def test_after_a_lost_ledger_a_delayed_grant_is_refused():
    world = World("a", "b")
    world.ask("a")
    delayed = world.take_orders("a")
    world.engines["a"].requests = 0
    world.lease = None
    world.operator.doubt()
    world.step()
    assert world.booking("a") == world.booking("b") == CAPACITY
    world.ask("b")
    assert world.keeps_out("b"), "a holds nothing, but has not attached to the new ledger"
    world.serve("b")
    world.deliver("a", delayed)
    assert world.engines["a"].held == 0


def test_after_a_lost_ledger_the_restarted_epochs_are_taken(world):
    for name in "baba":
        world.serve(name)
    epoch, world.lease = world.ledger.epoch, None
    world.operator.doubt()
    world.settle()
    assert world.engines["a"].awake, "it served on throughout"
    world.serve("b")
    assert world.ledger.epoch < epoch


def test_an_unreachable_sleeper_does_not_wedge_recovery():
    world = World("a", "b", "c")
    world.serve("c")
    world.serve("a")
    booked = world.booking("c")
    assert booked > 0
    world.operator = world.start_operator()
    world.engines["b"].requests = 1
    world.settle("a", "b")
    assert world.engines["b"].awake
    assert world.booking("c") == booked


def test_an_engine_keeps_an_epoch_for_each_gpu():
    fence = Fence()
    fence.attach(Attach({"one": "x", "two": "y"}))
    fence.accept(Grant("one", fence.incarnation, 4, 80))
    fence.accept(Grant("two", fence.incarnation, 2, 80))
    assert fence.grant == 80
    fence.accept(Grant("one", fence.incarnation, 3, 0))
    assert fence.grant == 80
