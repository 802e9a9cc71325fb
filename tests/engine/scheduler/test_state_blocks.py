"""The scheduler, over a toy model with a state that is good only at the position where it was left."""

from hypothesis import given
from hypothesis import strategies as st

from hotseat_engine.ipc.messages import Generate, SamplingParams
from hotseat_engine.scheduler.scheduler import Scheduler
from tests.engine.scheduler.test_scheduler import BLOCK, following, prompts, undisturbed

STATE = 2
events = st.one_of(
    st.tuples(st.just("add"), prompts, st.integers(1, 10)),
    st.tuples(st.just("step"), st.integers(1, 6)),
    st.tuples(st.just("fail")),
    st.tuples(st.just("resize"), st.sampled_from([0, 9, 10, 14, 30])),
    st.tuples(st.just("abort"), st.integers(0, 5)),
)


class Machine:
    def __init__(self, host):
        self.scheduler = Scheduler(block_size=BLOCK, max_num_seqs=3, host_slots=host, state_blocks=STATE)
        self.device, self.host, self.made, self.computed = {}, {}, {}, 0
        self.resize(10)

    def resize(self, blocks):
        self.scheduler.resize(blocks)
        self.move()
        self.device = {block: content for block, content in self.device.items() if block < blocks}

    def move(self):
        for kind, source, target in self.scheduler.pool.take_copies():
            content = (self.host if kind == "restore" else self.device).get(source)
            (self.host if kind == "offload" else self.device)[target] = content

    def step(self, *, fails=False):
        batch, picked = self.scheduler.schedule(7), []
        self.move()
        for sequence, chunk in batch:
            before, after = (
                sequence.tokens[:stop] for stop in (chunk.start, chunk.start + len(chunk.tokens))
            )
            assert len(chunk.state) == STATE
            for index, block in enumerate(chunk.state):
                assert not before or self.device[block] == ("state", index, before)
                self.device[block] = "state", index, after
            for index, block in enumerate(chunk.blocks):
                first, stop = index * BLOCK, (index + 1) * BLOCK
                if before[first:stop]:
                    assert self.device[block][: len(before[first:stop])] == before[first:stop]
                self.device[block] = after[first:stop]
            picked += [following(after)] if chunk.sampling else []
            self.computed += len(chunk.tokens)
        if fails:
            self.scheduler.rewind(batch)
        for token in [] if fails else self.scheduler.record(batch, picked):
            self.made[token.request_id].append(token.token)
        return bool(batch)


@given(st.lists(events, min_size=5, max_size=40), st.sampled_from([0, 1, 4, 500]))
def test_whatever_happens_a_piece_finds_the_state_that_the_one_before_it_left(script, host):
    machine, expected, most = Machine(host), {}, 0
    for event, *arguments in script:
        if event == "add":
            request, (prompt, count) = len(machine.made), arguments
            machine.scheduler.add(
                Generate(request, prompt, len(prompt) + count, frozenset(), SamplingParams())
            )
            machine.made[request], expected[request] = [], undisturbed(prompt, count)
            most += len(prompt) + count - 1
        elif event == "step":
            for _ in range(*arguments):
                machine.step()
        elif event == "fail":
            machine.step(fails=True)
        elif event == "resize":
            machine.resize(*arguments)
        else:
            machine.scheduler.remove(*arguments)
            expected.pop(*arguments, None)
    machine.resize(9)
    assert not all(machine.step() for _ in range(2000)), "it never finished"
    assert {request: machine.made[request] for request in expected} == expected
    assert machine.scheduler.pool.available == 8, "a block has leaked"
    assert host < 500 or ("fail",) in script or machine.computed <= most, "a token was computed twice"


def test_a_resumed_request_whose_step_fails_can_be_paused_and_resumed_again():
    scheduler = Scheduler(block_size=16, max_num_seqs=4, host_slots=32, state_blocks=2)

    def resume_for(tokens):
        scheduler.resize(0)
        scheduler.resize(20)
        return step(tokens)

    def step(tokens):
        batch = scheduler.schedule(tokens)
        scheduler.pool.take_copies()
        scheduler.record(batch, [1 for _, chunk in batch if chunk.sampling])
        return batch[0][1].start

    scheduler.add(Generate(0, list(range(40)), 90, frozenset(), SamplingParams(), 0, None))
    assert (resume_for(512), step(512), resume_for(512)) == (0, 40, 41)
    scheduler.rewind(scheduler.schedule(512))
    assert (step(5), resume_for(5)) == (0, 5)
