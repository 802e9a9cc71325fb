"""A GPU with real arbiters and real fences on it. Memory, messages and the Lease move only when told to."""

import functools
import itertools
from dataclasses import replace

from hotseat_engine.contract import PROTOCOL, Attach, Demand, Report
from hotseat_engine.front.grants.fence import Fence
from hotseat_operator.arbiter import ledger as ledgers
from hotseat_operator.arbiter.arbiter import Arbiter, Deposed
from hotseat_operator.arbiter.platform import Lease, ReplicaRecord
from hotseat_operator.policy.terms import Terms
from tests.operator.sizes import footprint

CAPACITY = 100
TERMS = Terms(max_wait=1.0)
# A storm reads the ledger after every event, and few events change it.
decode = functools.lru_cache(ledgers.decode)


class Engine:
    """A minimal engine around a real fence, for scripted stories. The storm uses the one in `engine.py`.

    It needs 71 to be awake, so no two of them can be.
    """

    def __init__(self, name, weights=50, gpus=1):
        self.name = name
        self.footprint = footprint(weights)
        self.gpus = gpus
        self.fence = Fence(gpus)
        self.requests = 0
        self.held = 0
        self.mapping = 0  # what a worker has been told to fill, and may at any moment
        self.lingering = 0  # held by the workers of an earlier front
        self.waiting_since = 0.0

    @property
    def awake(self):
        return self.held >= self.footprint.minimum

    def begin_resize(self):
        if not self.lingering and not self.mapping:
            self.mapping = self.footprint.used(self.fence.grant)
            self.held = min(self.held, self.mapping)

    def finish_resize(self):
        self.held, self.mapping = max(self.held, self.mapping), 0

    def catch_up(self):
        self.finish_resize()
        self.begin_resize()
        self.finish_resize()

    def lose_worker(self):
        self.held = self.mapping = 0

    def restart_front(self):
        self.lingering += max(self.held, self.mapping)
        self.fence = Fence(self.gpus)
        self.lose_worker()

    def obey(self, order):
        if not self.lingering:
            (self.fence.attach if isinstance(order, Attach) else self.fence.accept)(order)

    def report(self, now):
        if self.lingering:
            return None
        if self.awake or not self.requests:
            self.waiting_since = now
        return Report(
            protocol=PROTOCOL,
            incarnation=self.fence.incarnation,
            state=self.footprint.state(self.held),
            holdings=self.fence.holdings(max(self.held, self.mapping)),
            demand=Demand(self.requests, waited=now - self.waiting_since),
            footprint=self.footprint,
            loaded=True,
            serving=self.awake,
        )


class Pause:
    def __await__(self):
        yield


class World:
    def __init__(self, *names, engine=Engine):
        self.now = 1.0
        self.engines = {}
        self.attested = set()
        self.lease = None
        # What becomes of the next writes: "refused", or "unanswered" after they have landed.
        self.write_faults = []
        self.writes = 0
        self.orders = []  # (engine's name, order), sent and not yet delivered
        self.operators = []
        self._rounds = {}
        self._numbers = itertools.count(1)
        self.operator = self.start_operator()
        self.step()
        for name in names:
            self.add(engine(name))
        self.settle()

    # The platform. Every call can be overtaken, before it takes effect and after.

    async def read(self, gpu):
        await Pause()
        lease = self.lease = self.lease or Lease(f"uid-{next(self._numbers)}", str(next(self._numbers)))
        await Pause()
        return lease

    async def write(self, gpu, lease):
        await Pause()
        fault = self.write_faults.pop() if self.write_faults else None
        if (
            fault == "refused"
            or not self.lease
            or (lease.uid, lease.version) != (self.lease.uid, self.lease.version)
        ):
            raise ConnectionError("refused")
        written = self.lease = replace(lease, version=str(next(self._numbers)))
        self.writes += 1
        await Pause()
        if fault == "unanswered":
            raise TimeoutError
        return written

    async def alive(self, gpu):
        await Pause()
        return {name: name for name in self.engines}

    def ended(self, gpu, uid):
        return uid in self.attested

    # What a test does.

    @property
    def ledger(self):
        return decode(self.lease.ledger, self.lease.uid)

    def booking(self, name):
        return self.ledger.replicas[name].booking

    def start_operator(self):
        operator = Arbiter("gpu", CAPACITY, self, lambda: self.now)
        self.operators.append(operator)
        for name in self.engines:
            self._seat(operator, name)
        return operator

    def stop_operator(self, operator):
        self.operators.remove(operator)
        if round := self._rounds.pop(operator, None):
            round.close()

    def add(self, engine):
        self.engines[engine.name] = engine
        for operator in self.operators:
            self._seat(operator, engine.name)

    def end(self, name):
        del self.engines[name]
        self.attested.add(name)
        for operator in self.operators:
            operator.remove_replica(name)

    def advance(self, operator):
        """Runs an operator's round as far as its next call to the platform. False once the round is over."""
        round = self._rounds.pop(operator, None) or operator.step()
        try:
            round.send(None)
        except (StopIteration, ConnectionError, TimeoutError):
            return False
        except Deposed:
            self.stop_operator(operator)
            return False
        self._rounds[operator] = round
        return True

    def step(self, operator=None):
        while self.advance(operator or self.operator):
            pass
        self.check()

    def hear(self, *names, operator=None):
        for name in names:
            (operator or self.operator).hear(name, self.engines[name].report(self.now))

    def take_orders(self, name):
        taken = [order for to, order in self.orders if to == name]
        self.orders = [(to, order) for to, order in self.orders if to != name]
        return taken

    def deliver(self, name, orders=None):
        """The engine takes its orders, and its memory follows."""
        engine = self.engines[name]
        for order in self.take_orders(name) if orders is None else orders:
            engine.obey(order)
        engine.catch_up()
        self.check()

    def settle(self, *names, rounds=6):
        """Lets everything run for a while, between the operator and these engines (default: all)."""
        for _ in range(rounds):
            self.now += 1.1
            self.hear(*(names or self.engines))
            self.step()
            for name in names or self.engines:
                self.deliver(name)

    def serve(self, name):
        """Gives one engine a turn, and leaves it awake and idle."""
        self.engines[name].requests = 1
        self.settle()
        assert self.engines[name].awake
        self.engines[name].requests = 0
        self.settle()

    def ask(self, name):
        """A request reaches the engine, and the operator acts on its report."""
        self.engines[name].requests = 1
        self.hear(name)
        self.step()

    def keeps_out(self, name):
        """Whether the engine stays without a turn while no other engine is heard from."""
        self.settle(name)
        return self.engines[name].fence.grant < self.engines[name].footprint.minimum

    def check(self):
        held = granted = 0
        for engine in self.engines.values():
            holding = engine.lingering + max(engine.held, engine.mapping)
            # Whatever is granted could be mapped at any moment.
            held, granted = held + holding, granted + max(holding, engine.fence.grant)
        assert held <= CAPACITY, f"over capacity: {held}"
        assert granted <= CAPACITY, f"granted over capacity: {granted}"

    def _seat(self, operator, name):
        operator.put_replica(
            ReplicaRecord(name, name, ("gpu",), TERMS, None), lambda order: self.orders.append((name, order))
        )
