"""Requests with LoRA adapters, over fewer slots than there are adapters."""

from hypothesis import given
from hypothesis import strategies as st

from hotseat_engine.ipc.messages import Generate, SamplingParams
from hotseat_engine.scheduler.scheduler import Scheduler


class Slots:
    def __init__(self, count):
        self.scheduler = Scheduler(block_size=4, max_num_seqs=4, adapter_slots=count)
        self.count, self.held, self.loads, self.added, self.ended, self.cached = count, {0: ""}, [], 0, [], {}
        self.scheduler.resize(12)

    def add(self, adapter, count=2):
        self.scheduler.add(Generate(self.added, [1] * 9, 9 + count, frozenset(), SamplingParams()), adapter)
        self.added += 1
        return self.added - 1

    def sleep(self):
        self.scheduler.resize(0)
        self.scheduler.adapters.clear()
        self.held = {0: ""}
        self.scheduler.resize(12)

    def step(self):
        batch = self.scheduler.schedule(32)
        for adapter, slot in self.scheduler.adapters.take_loads():
            assert 0 < slot <= self.count
            self.held[slot] = adapter
            self.loads.append(adapter)
        assert all(self.held[chunk.adapter] == sequence.adapter for sequence, chunk in batch)
        for token in self.scheduler.record(batch, [1 for _, chunk in batch if chunk.sampling]):
            self.cached[token.request_id] = token.cached
            self.ended += [token.request_id] * bool(token.finish)
        return bool(batch)

    def finish(self):
        assert not all(self.step() for _ in range(1000)), "it never finished"


def test_a_prefix_is_shared_only_under_the_same_adapter():
    slots = Slots(2)
    for adapter in ("a", "b", "", "a"):
        slots.add(adapter)
        slots.finish()
    assert slots.cached == {0: 0, 1: 0, 2: 0, 3: 8}


def test_the_adapter_that_was_used_longest_ago_gives_up_its_slot():
    slots = Slots(2)
    for adapter in "abacab":
        slots.add(adapter)
        slots.finish()
    assert slots.loads == list("abcb")


def test_an_adapter_that_is_always_busy_does_not_starve_another():
    slots = Slots(1)
    slots.add("busy", 3)
    other = slots.add("other")
    for _ in range(5):
        slots.add("busy", 3)
        slots.step()
    assert other in slots.ended


def test_the_base_model_passes_an_adapter_that_waits_for_a_slot_but_does_not_starve_it():
    slots = Slots(1)
    long, other = slots.add("long", 6), slots.add("other")
    for _ in range(12):
        slots.add("")
        slots.step()
    assert slots.ended.index(other + 1) < slots.ended.index(long) < slots.ended.index(other)


@given(st.lists(st.sampled_from(["", "a", "b", "c", "step", "step", "sleep", "abort"]), max_size=40))
def test_whatever_happens_each_chunk_finds_its_adapter_in_its_slot(script):
    slots, aborted = Slots(2), set()
    for event in script:
        if event == "step":
            slots.step()
        elif event == "sleep":
            slots.sleep()
        elif event == "abort":
            slots.scheduler.remove(slots.added // 2)
            aborted.add(slots.added // 2)
        else:
            slots.add(event, 6)
    slots.finish()
    assert set(slots.ended) >= set(range(slots.added)) - aborted
