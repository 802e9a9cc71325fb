"""The scheduler, over toy models with windows or a recurrent state, which check all that they read."""

import random
from collections import Counter

import pytest

from hotseat_engine.contract import Footprint, Windows
from hotseat_engine.ipc.messages import Generate, LogitsParams, SamplingParams, Standing
from hotseat_engine.scheduler.scheduler import Scheduler
from tests.engine.scheduler.test_scheduler import BLOCK, following, undisturbed

# A token sees this many positions, its own included.
WINDOW = 9
END = 7
MODELS = {
    "windows": (0, Windows(tables=2, behind=2, blocks=4)),
    "only windows": (0, Windows(tables=1, behind=2, blocks=4, only=True)),
    "state": (2, None),
    "state and windows": (2, Windows(tables=1, behind=2, blocks=4)),
}
each_model = pytest.mark.parametrize("model", MODELS)


def booked(model, length):
    """The pool that the least grant for one request has, with block 0."""
    state, windows = MODELS[model]
    state += windows.tables * windows.blocks if windows and not windows.only else 0
    return 1 + Footprint(0, 0, 0, 1, BLOCK, 1, length, 1, state_blocks=state, windows=windows).request_blocks(
        length
    )


class Machine:
    """A row of KV is its table and the tokens up to it. A state is the tokens that it has taken in."""

    def __init__(self, model, blocks, *, host=0, budget=16, caching=True, drafts=0):
        self.state, self.windows = MODELS[model]
        self.scheduler = Scheduler(
            block_size=BLOCK,
            max_num_seqs=3,
            prefix_caching=caching,
            host_slots=host,
            state_blocks=self.state,
            windows=self.windows,
            draft_tokens=drafts,
        )
        self.budget, self.drafts, self.device, self.host = budget, drafts, {}, {}
        self.made, self.cached, self.batches, self.offloaded = {}, {}, [], 0
        # Counts the chunks that ran ahead, by whether they were a prompt's.
        self.ahead = Counter()
        self.resize(blocks)

    @property
    def computed(self):
        return sum(map(sum, self.batches))

    def add(self, prompt, count, stop=(END,), key=""):
        self.made[request := len(self.made)] = []
        limit, standing = len(prompt) + count, Standing(key)
        self.scheduler.add(
            Generate(request, prompt, limit, frozenset(stop), SamplingParams(), standing=standing)
        )
        return request

    def ask(self, prompt, count=1):
        """Returns how many of its tokens were cached."""
        request = self.add(prompt, count)
        self.finish()
        assert self.made[request] == undisturbed(prompt, count)
        return self.cached[request]

    def resize(self, blocks):
        self.scheduler.resize(blocks)
        self.move()
        self.device = {block: content for block, content in self.device.items() if block < blocks}

    def swap(self):
        blocks = self.scheduler.pool.size
        self.resize(0)
        self.resize(blocks)

    def move(self):
        for kind, source, target in self.scheduler.pool.take_copies():
            self.offloaded += kind == "offload"
            content = (self.host if kind == "restore" else self.device).get(source, {})
            (self.host if kind == "offload" else self.device)[target] = dict(content)

    def step(self, *, fails=False, ahead=0):
        """Up to `ahead` more steps follow, each launched ahead of the one before. Only the last `fails`."""
        batch = self.scheduler.schedule(self.budget)
        picked = self.run(batch)
        while batch and ahead and not self.drafts:
            launched, rows = self.scheduler.schedule_ahead(batch, self.budget)
            assert not launched or not self.scheduler.pool.has_transfers
            later = self.run(launched, [picked[row] for row in rows]) if launched else []
            self.ahead.update(len(chunk.tokens) > 1 for _, chunk in launched)
            self.record(batch, picked, launched)
            batch, picked, ahead = launched, later, ahead - 1
        if fails:
            self.scheduler.rewind(batch)
        else:
            self.record(batch, picked)
            self.speculate(batch)
        return bool(batch)

    def finish(self):
        assert not all(self.step() for _ in range(2000)), "it never finished"

    def record(self, batch, picked, launched=None):
        for token in self.scheduler.record(batch, picked, launched):
            self.made[token.request_id].append(token.token)
            self.cached[token.request_id] = token.cached

    def speculate(self, batch):
        """Records the drafts that were right. In the next drafts, every third position is wrong."""
        for sequence, chunk in batch:
            while chunk.drafts and sequence.confirms(chunk):
                self.record([(sequence, sequence.chunk(1))], [following(sequence.tokens)])
            right = undisturbed(sequence.tokens, self.scheduler.room_for_drafts(sequence))
            sequence.drafts = [token + (at % 3 == 0) for at, token in enumerate(right, len(sequence.tokens))]

    def run(self, batch, fed=()):
        texts = [sequence.tokens[: chunk.start] + chunk.tokens for sequence, chunk in batch]
        for text, token in zip(texts, fed, strict=False):
            text[-1] = token
        self.move()
        self.batches += [[len(chunk.tokens) for _, chunk in batch]] * bool(batch)
        assert sum(len(chunk.tokens) for _, chunk in batch) <= self.budget
        for (_, chunk), tokens in zip(batch, texts, strict=True):
            assert chunk.tokens
            self.attend(chunk, tokens)
            self.recur(chunk, tokens)
        return [
            following(tokens[: len(tokens) - chunk.drafts])
            for (_, chunk), tokens in zip(batch, texts, strict=True)
            if chunk.sampling
        ]

    def attend(self, chunk, tokens):
        windows, window = self.windows, chunk.window
        tables = {} if windows and windows.only else {"full": (0, chunk.blocks, 0)}
        for table in range(windows.tables if windows else 0):
            oldest = max(chunk.start + 1 - WINDOW, 0)
            assert window.first <= oldest // BLOCK
            tables[table] = (window.first, window.blocks[table :: windows.tables], oldest)
        for table, (first, blocks, oldest) in tables.items():
            for at in range(oldest, len(tokens)):
                block = blocks[at // BLOCK - first]
                assert 0 < block < self.scheduler.pool.size
                rows, row = self.device.setdefault(block, {}), (table, tokens[: at + 1])
                if at >= chunk.start:
                    rows[at % BLOCK] = row
                assert rows[at % BLOCK] == row

    def recur(self, chunk, tokens):
        """As in the real one, block 0 says how much the state has taken in, and it keeps drafts to replay."""
        assert len(chunk.state) == self.state
        parts = [self.device.get(block, {}).get(0) for block in chunk.state]
        for index, block in enumerate(chunk.state):
            if chunk.start:
                name, taken, seen = parts[index]
                assert (name, taken, seen[: chunk.start]) == (
                    f"state {index}",
                    parts[0][1],
                    tokens[: chunk.start],
                )
                assert taken <= chunk.start
            self.device[block] = dict.fromkeys(
                range(BLOCK), (f"state {index}", len(tokens) - chunk.drafts, tokens)
            )


def text(length, seed=0):
    return [10 + seed + at * at % 23 for at in range(length)]


def disturb(model, draw):
    """Runs requests among failed steps, resizes and aborts. A prompt may begin with an earlier text."""
    least, host, drafts = booked(model, 54), draw.choice([0, 3, 12, 900]), draw.choice([0, 3])
    machine = Machine(
        model, least, host=host, budget=draw.choice([3, 7, 40]), caching=draw.random() < 0.8, drafts=drafts
    )
    expected, texts, most, failed = {}, [[]], 0, False
    for event in draw.choices(["add", "step", "fail", "resize", "abort"], [5, 8, 1, 4, 1], k=30):
        if event == "add":
            prompt = draw.choice(texts)[: draw.choice([0, 9, 18, 30, 30])]
            prompt += draw.choices([0, 1], k=draw.randint(1, 14))
            count, stop = draw.randint(1, 10), draw.choice([(), (2,)])
            answer = undisturbed(prompt, count)
            answer = answer[: answer.index(2) + 1] if stop and 2 in answer else answer
            expected[machine.add(prompt, count, stop, draw.choice("aab"))] = answer
            texts.append(prompt + answer)
            most += len(prompt) + count - 1
        elif event == "step":
            for _ in range(draw.randint(1, 6)):
                machine.step(ahead=draw.choice([0, 0, 1, 3]))
        elif event == "fail":
            failed |= machine.step(fails=True, ahead=draw.choice([0, 0, 1, 3]))
        elif event == "resize":
            machine.resize(int(least * draw.choice([0, 0.6, 1, 1.3, 4])))
        else:
            machine.scheduler.remove(request := draw.randrange(8))
            expected.pop(request, None)
    machine.resize(least)
    machine.finish()
    assert {request: machine.made[request] for request in expected} == expected
    assert machine.scheduler.pool.available == least - 1, "a block has leaked"
    assert host < 900 or failed or drafts or machine.computed <= most, "a token was computed twice"
    return sum(machine.cached.values()), machine.ahead[True], machine.ahead[False]


@each_model
@pytest.mark.parametrize("runs", [50, pytest.param(600, marks=pytest.mark.long)])
def test_whatever_happens_each_chunk_finds_its_windows_and_its_state(model, runs):
    counts = zip(*(disturb(model, random.Random(seed)) for seed in range(runs)), strict=True)
    cached, prompts_ahead, decodes_ahead = map(sum, counts)
    assert cached > 10 * runs, "the cache was of use"
    assert min(prompts_ahead, decodes_ahead) > runs


@pytest.mark.parametrize("model", ["windows", "only windows"])
def test_a_request_does_not_start_ahead_of_the_chunk_that_gives_it_a_prefix(model):
    machine = Machine(model, 99, budget=14)
    first, second = machine.add(text(14), 5), machine.add(text(14), 5)
    machine.step(ahead=3)
    assert (machine.cached[first], machine.cached[second]) == (0, 14 // BLOCK * BLOCK)


@each_model
def test_a_long_request_runs_in_the_blocks_that_its_footprint_books_and_no_fewer(model):
    for lacking in (0, 1):
        machine = Machine(model, booked(model, 204) - lacking, budget=64)
        request = machine.add(text(202), 2)
        machine.finish()
        assert machine.made[request] == ([] if lacking else undisturbed(text(202), 2))


def test_a_chunk_is_as_long_as_the_pool_has_blocks_for_its_windows():
    for spare, chunks in ((0, [16, 8, 8, 8]), (4, [24, 16]), (40, [40])):
        machine = Machine("windows", booked("windows", 40) + spare, budget=64)
        machine.add(text(40), 1)
        machine.finish()
        assert machine.batches == [[count] for count in chunks]


@each_model
@pytest.mark.parametrize("swaps", [False, True])
def test_a_chats_next_turn_hits_with_or_without_the_reply(model, swaps):
    machine, prompt = Machine(model, 200, host=200), text(102)
    machine.ask(prompt, 21)
    for start, cached in (
        (prompt + undisturbed(prompt, 21), 122 if machine.state else 120),
        (prompt[:-3], 96),
    ):
        if swaps:
            machine.swap()
        assert machine.ask(start + text(9, seed=1)) == cached


@each_model
def test_a_system_prompt_hits_from_its_second_use_and_after_a_swap(model):
    machine, system = Machine(model, 200, host=400), [*text(41), END]
    machine.ask(system + text(150, seed=1))
    machine.swap()
    assert machine.ask(system + text(90, seed=2)) == 40


@each_model
def test_a_prompt_that_shares_half_of_another_hits(model):
    machine = Machine(model, 200, host=400)
    machine.ask(text(200))
    machine.swap()
    assert machine.ask(text(120) + text(50, seed=1)) == 100


@pytest.mark.parametrize("model", ["windows", "state"])
def test_where_two_prompts_have_parted_the_third_hits(model):
    machine, cached = Machine(model, 200, host=400), []
    for seed in (1, 2, 3):
        cached.append(machine.ask(text(30) + text(150, seed)))
        machine.swap()
    assert cached == [0, 0, 28]


def test_windows_that_have_slid_by_hit_while_there_is_room_and_never_go_to_the_host():
    machine = Machine("windows", 400, host=400)
    machine.ask(text(200))
    assert machine.ask(text(30) + text(3, seed=1)) == 28
    machine.swap()
    assert machine.offloaded < 2 * 200 // BLOCK


def test_a_snapshot_goes_to_the_host_if_the_device_has_no_room_for_it():
    machine = Machine("state", booked("state", 41), host=20)
    assert [machine.ask(text(41)) for _ in range(3)] == [0, 36, 36]


def test_requests_that_come_together_wait_for_the_snapshot_that_they_share():
    machine = Machine("state", 200, budget=400)
    requests = [machine.add(text(101), 1) for _ in range(3)]
    machine.finish()
    assert [machine.cached[request] for request in requests] == [0, 96, 96]


def test_a_prompt_that_is_scored_waits_for_no_snapshot_since_it_can_use_none():
    scheduler, scored = Machine("state", 200).scheduler, LogitsParams(101, score_prompt=True)
    for request in range(3):
        scheduler.add(Generate(request, text(101), 102, frozenset(), SamplingParams(), logits_params=scored))
    assert [chunk.start for _, chunk in scheduler.schedule(400)] == [0, 0, 0]


def test_a_prompt_that_stops_for_snapshots_holds_back_no_later_decode():
    machine = Machine("state", 200, budget=60)
    machine.add([5] * 9 + [END] + text(300), 1)
    machine.add([1], 9)
    for _ in range(3):
        machine.step()
    assert machine.batches == [[8, 1], [59, 1], [59, 1]]


def test_a_state_that_has_run_ahead_of_its_stop_token_serves_the_next_turn():
    machine, prompt = Machine("state", 50), [1, 2]
    reply = undisturbed(prompt, 1)
    machine.add(prompt, 9, stop=reply)
    assert machine.step(ahead=True)
    assert machine.ask([*prompt, *reply, 5]) == 3


def test_a_state_whose_logits_were_not_numbers_is_not_kept():
    machine = Machine("state", 50)
    machine.add([1, 2], 9)
    machine.record(machine.scheduler.schedule(9), [None])
    assert machine.ask([1, 2, 3]) == 0


@pytest.mark.parametrize(("caching", "start"), [(True, 36), (False, 0)])
def test_a_resumed_request_whose_step_fails_goes_back_to_a_snapshot_and_can_be_paused_again(caching, start):
    machine = Machine("state", 40, host=32, budget=64, caching=caching)
    request = machine.add(text(40), 9)
    while len(machine.made[request]) < 2:
        machine.step()
        machine.swap()
    machine.step(fails=True)
    machine.budget, before = 5, machine.computed
    while machine.step():
        machine.swap()
    assert (machine.computed - before, machine.made[request]) == (48 - start, undisturbed(text(40), 9))
