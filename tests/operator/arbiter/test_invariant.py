"""Whatever crashes, and whichever messages are lost, late or repeated, engines never hold too much."""

import random

import pytest

from tests.operator.arbiter.engine import Engine
from tests.operator.arbiter.world import CAPACITY, World

WEIGHTS = [50, 50, 20, 70]


def growing(name, weights=15):
    """Three of these can serve together, at 28 each. A longest request takes 80, and pauses the others."""
    return Engine(name, weights, max_model_len=69 - weights, serving_tokens=2)


class Storm:
    """Each `do_` method is one thing that can happen. `RATES` says how often."""

    RATES = {  # noqa: RUF012
        "round": 30,
        "order": 14,
        "send_report": 10,
        "report": 14,
        "engine": 24,
        "demand": 3,
        "time": 3,
        "unreachable": 0.4,
        "lose_worker": 0.4,
        "suspect_worker": 0.2,
        "fail_to_grow": 1,
        "restart_front": 0.3,
        "workers_gone": 1,
        "write_fault": 0.5,
        "new_operator": 0.25,
        "crash_operator": 0.15,
        "lose_lease": 0.15,
        "delete_pod": 0.15,
        "end_pod": 0.5,
    }

    def __init__(self, seed):
        """With an odd seed, grants grow with the requests."""
        self.random = random.Random(seed)
        self.world = World("a", "b", "c", engine=growing if seed % 2 else Engine)
        self.reports = []
        self.deleted = []
        self.lost_a_ledger = False

    def blow(self, events):
        happenings = [getattr(self, f"do_{name}") for name in self.RATES]
        for happen in self.random.choices(happenings, list(self.RATES.values()), k=events):
            happen()
            self.world.check()
            if not self.lost_a_ledger:
                assert self.world.ledger.booked <= CAPACITY

    def engine(self):
        return self.random.choice(list(self.world.engines.values()))

    def operator(self):
        return self.random.choice(self.world.operators or [self.world.start_operator()])

    def some(self, messages):
        """Mostly a recent message, but any can come. It may be lost, or stay to come again."""
        if not messages:
            return None
        position = self.random.randrange(
            max(len(messages) - 3, 0) if self.random.random() < 0.8 else 0, len(messages)
        )
        message = messages[position] if self.random.random() < 0.3 else messages.pop(position)
        return message if self.random.random() < 0.9 else None

    def do_round(self):
        self.world.advance(self.operator())

    def do_order(self):
        name, order = self.some(self.world.orders) or (None, None)
        if name in self.world.engines:
            self.world.engines[name].obey(order)

    def do_send_report(self):
        engine = self.engine()
        self.reports.append((engine.name, engine.report(self.world.now)))

    def do_report(self):
        if message := self.some(self.reports):
            self.operator().hear(*message)

    def do_engine(self):
        if moves := self.engine().moves():
            self.random.choice(moves)()

    def do_demand(self):
        engine = self.engine()
        engine.longest = self.random.randint(1, engine.footprint.max_model_len)
        engine.requests = self.random.choice([0, 1])

    def do_time(self):
        self.world.now += self.random.choice([0.1, 1.1, 200])

    def do_unreachable(self):
        self.operator().hear(self.engine().name, None)

    def do_lose_worker(self):
        self.engine().lose_worker()

    def do_suspect_worker(self):
        self.engine().suspect_worker()

    def do_fail_to_grow(self):
        self.engine().fail_to_grow()

    def do_restart_front(self):
        self.engine().restart_front(first_load=True)

    def do_workers_gone(self):
        self.engine().lingering = 0

    def do_write_fault(self):
        self.world.write_faults.append(self.random.choice(["refused", "unanswered"]))

    def do_new_operator(self):
        if len(self.world.operators) < 2:
            self.world.start_operator()

    def do_crash_operator(self):
        self.world.stop_operator(self.operator())

    def do_lose_lease(self):
        self.world.lease, self.lost_a_ledger = None, True
        if self.random.random() < 0.5:
            self.operator().doubt()

    def do_delete_pod(self):
        """By force: its arbiter forgets it, and its processes run on."""
        name = self.engine().name
        if name not in self.deleted and len(self.world.engines) < 5:
            self.deleted.append(name)
            for operator in self.world.operators:
                operator.remove_replica(name)
            self.world.add(Engine(f"{name}+", self.random.choice(WEIGHTS)))

    def do_end_pod(self):
        if self.deleted:
            self.world.end(self.deleted.pop())

    def calm(self):
        world = self.world
        while self.deleted:
            self.do_end_pod()
        for operator in list(world.operators):
            world.stop_operator(operator)
        world.write_faults.clear()
        world.operator = world.start_operator()
        for engine in world.engines.values():
            engine.lingering = engine.requests = 0
        # Restarted engines take a turn each, to load.
        world.settle(rounds=6 * len(world.engines))


@pytest.mark.parametrize("seeds", [range(start, start + 50) for start in range(0, 200, 50)], ids=str)
def test_engines_never_hold_more_than_the_gpu_has_and_every_one_is_served_afterwards(seeds):
    turns = 0
    for seed in seeds:
        print("seed", seed)
        storm = Storm(seed)
        storm.blow(2500)
        turns += storm.world.lease.transitions if storm.world.lease else 0
        storm.calm()
        for name, engine in storm.world.engines.items():
            engine.longest = engine.footprint.max_model_len
            storm.world.serve(name)
        assert storm.world.ledger.booked <= CAPACITY
    assert turns > len(seeds), "the storms were too rough for any hand-over to happen in them"


def test_models_whose_long_requests_cannot_fit_together_take_turns():
    world = World("a", "b", "c", engine=growing)
    for engine in world.engines.values():
        engine.requests = 1
    world.settle()
    assert all(engine.awake for engine in world.engines.values())
    for name in "ab":
        world.engines[name].longest = world.engines[name].footprint.max_model_len
    turns = []
    for _ in range(40):
        world.settle(rounds=1)
        turns += [name for name, engine in world.engines.items() if engine.awake]
    assert all(turns.count(name) >= 3 for name in "abc"), turns
