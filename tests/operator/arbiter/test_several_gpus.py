"""One-GPU and overlapping multi-GPU replicas on one node, with real arbiters, in a random order."""

import itertools
import random
from dataclasses import replace

import pytest

from hotseat_operator.arbiter import ledger as ledgers
from hotseat_operator.arbiter.arbiter import Arbiter
from hotseat_operator.arbiter.platform import Lease, ReplicaRecord
from hotseat_operator.policy.terms import Terms
from tests.operator.arbiter.world import Engine, Pause

GPUS, CAPACITY, TICK = ("g0", "g1", "g2", "g3"), 150, 0.25


class Node:
    """An arbiter runs only when poked or due, so a lost wake-up shows as a replica that starves."""

    def __init__(self, seed):
        self.dice = dice = random.Random(seed)
        self.now = 1.0
        self.records, self.engines, self.leases = {}, {}, {}
        for index, count in enumerate([2, dice.choice([2, 3]), dice.choice([1, 2, 4]), 1, 1, 1, 1]):
            name, gpus = f"m{index}", sorted(dice.sample(GPUS, count))
            terms = Terms(max_wait=dice.choice([1, 2]), timeout=30, priority=dice.choice([0, 0, 0, 1, 100]))
            # With no KV to spare, several fit on a GPU together.
            terms = replace(terms, max_memory=dice.choice([None, 1, 1]))
            self.records[name] = ReplicaRecord(name, name, tuple(gpus), terms, None)
            self.engines[name] = Engine(name, dice.choice([10, 10, 50, 110]), count)
        self.orders, self.awake_at = [], {}
        # GPUs whose Lease cannot be written, and the share of other writes and of orders that go wrong.
        self.unwritable, self.faults = set(), 0.0
        self.strict = True
        self._numbers = itertools.count()
        self.start_operator()

    async def read(self, gpu):
        await Pause()
        return self.leases.setdefault(gpu, Lease(f"uid-{next(self._numbers)}", "0"))

    async def write(self, gpu, lease):
        await Pause()
        stored = self.leases.get(gpu)
        if gpu in self.unwritable or not stored or (lease.uid, lease.version) != (stored.uid, stored.version):
            raise ConnectionError
        had = self.turns(gpu)
        written = self.leases[gpu] = replace(lease, version=str(int(lease.version) + 1))
        self.begun += [(gpu, name) for name in self.turns(gpu) - had]
        await Pause()
        if self.dice.random() < self.faults:
            raise TimeoutError
        return written

    async def alive(self, gpu):
        return {name: name for name, record in self.records.items() if gpu in record.gpus}

    def ended(self, gpu, uid):
        return False

    def turns(self, gpu):
        ledger = ledgers.decode(self.leases[gpu].ledger, self.leases[gpu].uid)
        entries = ledger.replicas if ledger else {}
        return {
            name for name, entry in entries.items() if entry.grant >= self.engines[name].footprint.minimum
        }

    def start_operator(self):
        self.arbiters, self.rounds, self.reported, self.begun = {}, {}, {}, []
        self.again_at, self.retry_at = dict.fromkeys(GPUS, 0.0), dict.fromkeys(GPUS, 0.0)
        for gpu in GPUS:
            self.arbiters[gpu] = Arbiter(gpu, CAPACITY, self, lambda: self.now, self.arbiters)
        for name, record in self.records.items():
            for gpu in record.gpus:
                self.arbiters[gpu].put_replica(
                    record, lambda order, name=name: self.orders.append((name, order))
                )

    def arbitrate(self, gpu):
        arbiter = self.arbiters[gpu]
        if gpu not in self.rounds:
            if self.now < (self.retry_at[gpu] if arbiter._due.is_set() else self.again_at[gpu]):
                return False
            arbiter._due.clear()
            self.rounds[gpu] = arbiter.step()
        try:
            self.rounds[gpu].send(None)
            return True
        except StopIteration as done:
            self.again_at[gpu] = done.value
        except (ConnectionError, TimeoutError):
            self.again_at[gpu] = self.retry_at[gpu] = self.now + TICK
        del self.rounds[gpu]
        return True

    def follow(self, name):
        """The engine takes one step, and reports if that changed anything."""
        engine = self.engines[name]
        order = next((each for each in self.orders if each[0] == name), None)
        if engine.mapping:
            engine.finish_resize()
        elif engine.held != engine.footprint.used(engine.fence.grant):
            engine.begin_resize()
        elif order:
            self.orders.remove(order)
            if self.dice.random() >= self.faults:
                engine.obey(order[1])
        else:
            return self.report(name)
        self.check()
        return self.report(name) or True

    def report(self, name):
        report = self.engines[name].report(self.now)
        if report.serving:
            self.awake_at[name] = self.now
        news = (report.incarnation, report.state, report.holdings, report.demand.requests)
        if news == self.reported.get(name):
            return False
        self.reported[name] = news
        for gpu in self.records[name].gpus:
            self.arbiters[gpu].hear(name, report)
        return True

    def tick(self, steps=300):
        """Time passes, and then all act in a random order until there is nothing to do. Some are slow."""
        self.now += TICK
        for engine in self.engines.values():
            engine.report(self.now)
        actors = [*((self.arbitrate, gpu) for gpu in GPUS), *((self.follow, name) for name in self.engines)]
        slow = self.dice.sample([*GPUS, *self.engines], 3)
        for _ in range(steps):
            self.dice.shuffle(actors)
            if not sum(act(whom) for act, whom in actors if whom not in slow):
                if slow:
                    slow.pop()
                    continue
                return
        assert steps < 300, "it never comes to rest"

    def check(self):
        for gpu in GPUS:
            here = [each for name, each in self.engines.items() if gpu in self.records[name].gpus]
            holdings = (each.fence.holdings(max(each.held, each.mapping)).get(gpu) for each in here)
            assert sum(each.claim for each in holdings if each) <= CAPACITY
            awake = [each for each in here if each.awake]
            assert not self.strict or len(awake) < 2 or all(each.gpus == 1 for each in awake)

    def stir(self, seconds, *, steps):
        for _ in range(int(seconds / TICK)):
            self.dice.choice(list(self.engines.values())).requests = self.dice.choice([0, 1, 1, 5])
            self.tick(steps)

    def longest_waits(self, seconds):
        """Keeps every replica busy for this long, and returns each one's longest wait for a turn."""
        served, longest = dict.fromkeys(self.engines, self.now), dict.fromkeys(self.engines, 0.0)
        for engine in self.engines.values():
            engine.requests = self.dice.choice([1, 5])
        for _ in range(int(seconds / TICK)):
            self.tick()
            for name in self.engines:
                served[name] = self.now if self.awake_at.get(name) == self.now else served[name]
                longest[name] = max(longest[name], self.now - served[name])
        return longest


# Priority stops counting after half of the 30 s timeout. Each of the seven replicas may then take a turn.
LONGEST_WAIT = 15 + 7 * 2 * TICK


# With seed 1003, a pause is called off before any of its GPUs has written it.
@pytest.mark.parametrize("seed", [0, 1, 2, 1003])
def test_a_wide_replica_has_all_its_gpus_to_itself_or_none_and_nobody_starves(seed):
    node = Node(seed)
    for _ in range(40):
        node.begun.clear()
        node.stir(TICK, steps=300)
        for name, record in node.records.items():
            assert len({name in node.turns(gpu) for gpu in record.gpus}) == 1
            for arbiter in map(node.arbiters.get, record.gpus):
                assert arbiter.states[name].target == arbiter.ledger.replicas[name].grant, "a plan is stuck"
            written = [gpu for gpu, whose in node.begun if whose == name]
            assert len(written) != len(record.gpus) or written == list(record.gpus), "in name order"
    node.stir(10, steps=2)
    assert max(node.longest_waits(25).values()) < LONGEST_WAIT


@pytest.mark.parametrize("seed", range(100, 104))
def test_no_fault_overfills_a_gpu_or_leaves_a_deadlock(seed):
    node = Node(seed)
    node.strict, node.faults = False, 0.1
    for _ in range(12):
        node.stir(1.5, steps=node.dice.choice([2, 10]))
        gpu, engine = node.dice.choice(GPUS), node.dice.choice(list(node.engines.values()))
        match node.dice.randrange(4):
            case 0:
                node.start_operator()
            case 1:
                node.leases.pop(gpu, None)
                node.arbiters[gpu].doubt()
            case 2:
                engine.restart_front()
                engine.lingering = 0
            case 3:
                node.unwritable ^= {gpu}
    node.unwritable, node.faults = set(), 0.0
    node.stir(2, steps=300)
    node.strict = True
    assert max(node.longest_waits(22).values()) < LONGEST_WAIT


@pytest.mark.parametrize("seed", range(200, 202))
@pytest.mark.parametrize("fault", ["unwritable", "evicted"])
def test_a_gpu_that_fails_holds_up_only_the_replicas_that_need_it(seed, fault):
    node = Node(seed)
    node.stir(3, steps=3)
    gpu = node.records["m0"].gpus[seed % 2]
    if fault == "evicted":
        node.arbiters[gpu].eviction = "it fell off the bus"
    else:
        node.unwritable = {gpu}
    node.arbiters[gpu].doubt()
    waits = node.longest_waits(22)
    assert max(wait for name, wait in waits.items() if gpu not in node.records[name].gpus) < LONGEST_WAIT
    assert waits["m0"] > 10
