"""A real step loop gives the same answers with trimmed windows and snapshots as it does without them."""

import json
import random
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from msgspec.structs import replace

from hotseat_engine.contract import Windows
from hotseat_engine.ipc.messages import LogitsParams, Resize, SamplingParams
from hotseat_engine.scheduler.batch import ScheduledChunk, WindowTable
from hotseat_engine.worker.execution.graphs import PaddedStep
from hotseat_engine.worker.execution.inputs import pack
from hotseat_engine.worker.execution.warmup import graph_error, rehearse
from hotseat_kernels.triton.kernels import TRITON
from tests.engine.published import published
from tests.engine.references import add_mtp, save_assistant, save_speculating, save_tiny
from tests.engine.tiny import GREEDY
from tests.engine.worker.execution.test_graphs import captured
from tests.engine.worker.inprocess import worker_of
from tests.engine.worker.shapes import meta_model
from tests.processes import engine_alone
from tests.standins.graphs import running_ahead

PLAIN = ["--disable-hybrid-kv-cache-manager", "--no-enable-prefix-caching"]
SLIDING, FULL = "sliding_attention", "full_attention"
THREE_TABLES = {"num_hidden_layers": 4, "layer_types": [SLIDING, SLIDING, SLIDING, FULL]}
long = pytest.mark.long
# A tiny model, what is changed in it, and its drafter.
CASES = [
    pytest.param("gemma 4", THREE_TABLES, "assistant", id="three tables, assistant"),
    pytest.param("mistral", {}, None, id="only windows"),
    pytest.param("qwen3-next", {}, "mtp", id="state, mtp"),
    pytest.param("gemma 4 with shared kv", {}, None, id="shared kv", marks=long),
    pytest.param("gpt-oss", {"sliding_window": 128}, "ngram", id="a window of 128", marks=long),
    pytest.param("qwen3", {}, "mistral", id="only the drafter has windows", marks=long),
    pytest.param("qwen3-next", {}, "mistral", id="state, drafter with windows", marks=long),
    pytest.param("granite 4 hybrid", {}, None, id="mamba", marks=long),
]


def speculation(folder, drafter):
    if drafter is None:
        return []
    config = {"method": "ngram" if drafter == "ngram" else "mtp", "num_speculative_tokens": 3}
    if drafter == "mtp":
        add_mtp(folder / "model")
    elif drafter == "assistant":
        save_assistant(folder / "drafter")
        config["model"] = str(folder / "drafter")
    elif drafter != "ngram":
        save_tiny(drafter, folder / "drafter")
        config |= {"method": "draft_model", "model": str(folder / "drafter")}
    return [f"--speculative-config={json.dumps(config)}"]


def chats(worker, swap):
    """Two chats with one system prompt, of two turns each. Scores show wrong KV that tokens might hide."""
    draw, answers = random.Random(0), []

    def text(length):
        return draw.choices(range(256), k=length)

    def ask(*prompts):
        # So hot that even a drafter with random weights is often right.
        sampling = SamplingParams(temperature=4.0, seed=len(answers))
        orders = [
            worker.order(prompt, 20, sampling, logits_params=LogitsParams(len(prompt), logprobs=0))
            for prompt in prompts
        ]
        answers.extend(made := worker.answers(orders, lambda: worker.steps % 7 or swap()))
        swap()
        return [
            prompt + [token.token for token in answer] for prompt, answer in zip(prompts, made, strict=True)
        ]

    system = text(520)
    turns = ask(system + text(40)) + ask(system + text(60))
    ask(*(turn + text(30) for turn in turns))
    return answers


@pytest.mark.parametrize(("model", "changes", "drafter"), CASES)
def test_chats_hit_the_cache_through_swaps_and_get_the_answers_of_a_cold_one(
    model, changes, drafter, tmp_path
):
    save_tiny(model, tmp_path / "model", **changes)
    flags = ["--max-model-len=660", *speculation(tmp_path, drafter)]
    with worker_of(tmp_path / "model", *PLAIN) as worker:
        expected = chats(worker, lambda: None)
    with worker_of(tmp_path / "model", *flags) as worker:
        footprint = worker.footprint
    assert footprint.windows or footprint.state_blocks
    least = f"--num-gpu-blocks-override={footprint.request_blocks(660)}"
    with worker_of(tmp_path / "model", *flags, least, "--kv-offloading-size=0.01") as worker:

        def swap():
            worker.send(Resize(footprint.overhead))
            worker.send(Resize(footprint.maximum))

        answers = chats(worker, swap)
    tokens, wanted = ([token for answer in each for token in answer] for each in (answers, expected))
    assert [token.token for token in tokens] == [token.token for token in wanted]
    scores = [token.score.logprob for token in wanted]
    assert [token.score.logprob for token in tokens] == pytest.approx(scores, abs=1e-3)
    assert [answer[0].cached // 16 * 16 for answer in answers] in ([0, hit, 576, 592] for hit in (432, 512))
    assert drafter in (None, "ngram") or any(verdict.accepted for verdict in worker.verdicts)


@pytest.mark.parametrize(("model", "changes"), [("gemma 4", THREE_TABLES), ("mistral", {})])
def test_padded_steps_find_each_sequences_windows_and_pass_the_warm_up(model, changes, tmp_path):
    save_tiny(model, tmp_path, **changes)
    with worker_of(
        tmp_path, "--max-model-len=64", "--max-num-seqs=4", "--no-enable-prefix-caching"
    ) as worker:
        loaded = worker.loop.runner.model

        def tokens():
            orders = [worker.order(list(range(length)), 14, SamplingParams(1.0)) for length in (50, 3, 37)]
            return [[token.token for token in answer] for answer in worker.answers(orders)]

        eager = tokens()
        with running_ahead(worker):
            assert tokens() == eager
            assert max(graph_error(loaded, shape, 64) for shape in loaded.graphs.step.shapes[2:4]) < 1e-4
        with mock.patch("torch.cuda.synchronize"), torch.inference_mode():
            rehearse(worker.setup, loaded, lambda: None)


def test_a_graph_fixes_nothing_that_varies_with_the_windows():
    spec = published("gemma-4-31B")[1]
    decoder = meta_model(replace(spec, layers=spec.layers[:6], trims_windows=True)).decoder
    step, tables = PaddedStep(decoder, TRITON, 5, 4096), decoder.plan.windows.tables
    window = WindowTable(0, list(range(1, 257)) * tables)
    chunks = [
        ScheduledChunk([7], 1000 * i + 95, list(range(1, 257)), GREEDY, window=window) for i in range(5)
    ]
    assert captured(step, chunks, 5) == captured(step, [], 5)
    assert captured(step, chunks, 5, prefills=2) == captured(step, [], 5, prefills=2)
    inputs = step.load(pack(chunks, decoder, 1000, shape=step.shape_for(chunks)))
    # Triton would compile a kernel anew for a pointer that is not a multiple of 16 bytes.
    assert [inputs.through(table).table_starts.storage_offset() % 2 for table in range(6)] == [0] * 6


@pytest.mark.parametrize(
    ("window", "message"),
    [
        (None, "windows of positions 40 to 41 lack blocks"),
        (WindowTable(1, [1, 2]), "lack blocks"),
        (WindowTable(0, [1, 2]), "lack blocks"),
        (WindowTable(0, [1, 2, 99]), "block 99 is out of range"),
    ],
)
def test_no_stray_window_reaches_a_kernel(window, message):
    plan = SimpleNamespace(state_blocks=0, windows=Windows(tables=1, behind=2, blocks=4))
    decoder = SimpleNamespace(block_size=16, plan=plan, spec=SimpleNamespace(vocab_size=9, draft_tokens=0))
    with pytest.raises(ValueError, match=message):
        pack([ScheduledChunk([1], 40, [3, 4, 5], GREEDY, window=window)], decoder, 9)


@long
@pytest.mark.parametrize("model", ["gemma 4", "qwen3-next"])
def test_an_engine_on_two_ranks_reports_the_hit_of_a_next_turn_after_a_sleep(model, tmp_path):
    config = save_speculating(model, tmp_path / "model") | {"num_speculative_tokens": 2}
    flags = [
        "-tp=2",
        "--device=cpu:64Mi",
        "--enable-sleep-mode",
        f"--speculative-config={json.dumps(config)}",
    ]
    prompt = random.Random(0).choices(range(256), k=700)
    with worker_of(tmp_path / "model", *PLAIN) as worker:
        order = worker.order(prompt, 12, logits_params=LogitsParams(len(prompt), logprobs=0))
        (cold,) = worker.answers([order])
    with engine_alone(tmp_path, tmp_path / "model", *flags) as engine:

        def complete(tokens):
            body = {"prompt": tokens, "max_tokens": 12, "temperature": 0, "ignore_eos": True, "logprobs": 0}
            status, answer = engine.http("/v1/completions", body)
            assert status == 200, answer
            return json.loads(answer)

        complete(prompt[:650])
        assert [engine.http(path, {})[0] for path in ("/sleep", "/wake_up")] == [200, 200]
        answer = complete(prompt)
        assert engine.crashes == []
    assert answer["usage"]["prompt_tokens_details"]["cached_tokens"] == 640
    scores = answer["choices"][0]["logprobs"]["token_logprobs"]
    assert scores == pytest.approx([token.score.logprob for token in cold], abs=1e-3)
