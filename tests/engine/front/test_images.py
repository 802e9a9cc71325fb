"""A real engine on two ranks answers chats with images as transformers does, in chunks of 32 tokens."""

import functools
import string
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
import transformers

from tests.engine.front.media.pictures import part_of
from tests.engine.models.test_towers import CHAT, PICTURES
from tests.engine.vision_models import reference_inputs, save_vision
from tests.processes import engine_alone, wait_for

pytestmark = pytest.mark.long
COUNT = 12
LETTERS = {"structured_outputs": {"regex": f"[a-z]{{{COUNT}}}"}}


# Between them they have M-RoPE, a recurrent state, experts, windows and tiles that cannot be split.
@pytest.fixture(scope="module", params=["qwen3.5 moe", "gemma 4"])
def model(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("vision") / "model"
    reference = save_vision(request.param, folder)
    letters = transformers.PreTrainedTokenizerFast.from_pretrained(folder).convert_tokens_to_ids(
        list(string.ascii_lowercase)
    )

    @functools.cache
    @torch.inference_mode()
    def expected(order, structured):
        """The logprobs of the greedy tokens, or with `structured` the text of the likeliest letters."""
        inputs = reference_inputs(folder, CHAT, [PICTURES[index] for index in order])
        generated = reference.generate(
            **inputs,
            max_new_tokens=COUNT,
            do_sample=False,
            eos_token_id=None,
            prefix_allowed_tokens_fn=(lambda *_: letters) if structured else None,
            output_logits=True,
            return_dict_in_generate=True,
        )
        if structured:
            return "".join(
                string.ascii_lowercase[letters.index(token)] for token in generated.sequences[0, -COUNT:]
            )
        return pytest.approx([float(row.log_softmax(1).max()) for row in generated.logits], abs=1e-3)

    length = reference_inputs(folder, CHAT, PICTURES)["input_ids"].shape[1]
    return SimpleNamespace(folder=folder, expected=expected, prompt_length=length)


@pytest.fixture(scope="module")
def running(model, saboteur):
    flags = [
        "-tp=2",
        "--device=cpu:64Mi",
        "--enable-sleep-mode",
        "--max-num-batched-tokens=32",
        "--max-num-seqs=4",
    ]
    with engine_alone(model.folder.parent, model.folder, *flags, **saboteur.environment) as engine:
        yield engine


def ask(engine, order=(0, 1), structured=False, salt="shared"):
    pictures = iter(PICTURES[index] for index in order)
    messages = [
        turn
        | {
            "content": [
                part_of(next(pictures)) if part["type"] == "image" else part for part in turn["content"]
            ]
        }
        for turn in CHAT
    ]
    options = {"cache_salt": salt} | (LETTERS if structured else {"ignore_eos": True})
    with engine.api as api:
        (choice,) = api.chat.completions.create(
            model="m", messages=messages, temperature=0, max_tokens=COUNT, logprobs=True, extra_body=options
        ).choices
    return choice.message.content if structured else [token.logprob for token in choice.logprobs.content]


def test_concurrent_chats_match_transformers_with_images_in_either_order_and_with_a_grammar(model, engine):
    cases = [(order, structured) for order in ((0, 1), (1, 0)) for structured in (False, True)]
    with ThreadPoolExecutor(len(cases)) as pool:
        answers = list(pool.map(lambda case: ask(engine, *case), cases))
    assert answers == [model.expected(*case) for case in cases]
    assert answers[0] != model.expected((1, 0), False)


def test_a_sleep_within_the_tower_repeats_none_of_its_layers_and_a_second_ask_runs_none(
    model, engine, saboteur
):
    saboteur.plan({"when": "tower"})
    ask(engine, salt="counted")
    (layers,) = saboteur.struck

    saboteur.plan({"when": "tower", "times": 1, "sleep": 1}, {"when": "tower"})
    with ThreadPoolExecutor(1) as pool:
        answer = pool.submit(ask, engine, salt="paused")
        wait_for(lambda: saboteur.struck[0])
        assert engine.http("/sleep", b"")[0] == 200
        assert sum(saboteur.struck) < layers
        assert engine.http("/wake_up", b"")[0] == 200
        assert [answer.result(), ask(engine, salt="paused")] == [model.expected((0, 1), False)] * 2
    assert sum(saboteur.struck) == layers


def test_a_structured_answer_outlives_one_ranks_death_in_the_tower_and_anothers_in_decode(
    model, engine, saboteur
):
    kill = {"times": 1, "signal": "SIGKILL"}
    saboteur.plan({"when": "tower", "rank": 1} | kill, {"position": model.prompt_length + 4} | kill)
    assert ask(engine, structured=True, salt="crashed") == model.expected((0, 1), True)
    assert engine.crashes == [("WorkerKilled", "rank 1"), ("WorkerKilled", "rank 0")]
