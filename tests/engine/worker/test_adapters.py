"""A worker's loop with LoRA adapters: more of them than slots, sleeps, the prefix cache and speculation."""

import shutil

import pytest
import torch
from msgspec.structs import replace

from hotseat_engine.config.speculation import speculation_from
from hotseat_engine.ipc.messages import LogitsParams, Resize
from tests.engine.adapted import greedy, save_adapter, with_adapters
from tests.engine.references import save_tiny
from tests.engine.tiny import prompts, setup_of, with_host_kv
from tests.engine.worker.inprocess import worker_with
from tests.standins.graphs import running_ahead

(PROMPT,) = prompts(40)
LLAMA = "llama3 rope, wide heads"
COUNT = 6
TARGETS = ["q_proj", "v_proj", "down_proj", "lm_head"]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """The model's folder, five adapters' folders, and the base model followed by PEFT's for each."""
    root = tmp_path_factory.mktemp("adapted")
    base, folders = save_tiny(LLAMA, root / "model"), [root / str(seed) for seed in range(5)]
    adapted = [
        save_adapter(base, folder, seed=seed, r=2 + seed, target_modules=TARGETS)
        for seed, folder in enumerate(folders)
    ]
    return root / "model", folders, [base, *adapted]


@pytest.fixture(scope="module")
def truth(saved):
    answers = [greedy(reference, PROMPT, COUNT) for reference in saved[2]]
    assert len(set(map(tuple, answers))) == len(answers)
    return answers


def answers(worker, adapters, **settings):
    orders = [replace(worker.order(PROMPT, COUNT), adapter=adapter) for adapter in adapters]
    return worker.answers(orders, **settings)


def ids(made):
    return [[token.token for token in tokens] for tokens in made]


def test_more_adapters_than_slots_each_give_pefts_tokens_and_share_kv_only_with_themselves(saved, truth):
    setup = setup_of(saved[0], limits={"max_num_seqs": 8})
    with with_adapters(setup, saved[1], "--max-loras=2") as (setup, stored), worker_with(setup) as worker:
        first = answers(worker, [None, *stored])
        with running_ahead(worker):
            again = answers(worker, [None, *stored])
    assert ids(first) == ids(again) == truth
    assert [{tokens[0].cached for tokens in made} for made in (first, again)] == [{0}, {32}]


def test_slots_are_refilled_after_each_sleep_though_the_adapters_files_are_gone(saved, truth, tmp_path):
    copies = [shutil.copytree(folder, tmp_path / folder.name) for folder in saved[1][:2]]
    with (
        with_adapters(with_host_kv(setup_of(saved[0]), 32), copies) as (setup, stored),
        worker_with(setup) as worker,
    ):
        shutil.rmtree(tmp_path)

        def sleep_and_wake():
            if worker.steps % 2:
                worker.send(Resize(setup.footprint.overhead))
                worker.send(Resize(setup.largest_grant))

        assert ids(answers(worker, [None, *stored], between_steps=sleep_and_wake)) == truth[:3]
    assert worker.copied["adapters"] > 2 * sum(adapter.size for adapter in stored)


def test_a_drafter_without_the_adapter_changes_no_token(saved, truth):
    config = speculation_from({"model": str(saved[0]), "num_speculative_tokens": 2})
    setup = setup_of(saved[0], draft_tokens=2, drafter=str(saved[0]))
    with (
        with_adapters(replace(setup, speculation=config), saved[1][:2]) as (setup, stored),
        worker_with(setup) as worker,
    ):
        assert ids(answers(worker, [None, *stored])) == truth[:3]
    assert {verdict.accepted for verdict in worker.verdicts} >= {0, 2}


def test_replayed_steps_follow_each_tokens_adapter(saved):
    def run(*, replayed):
        setup = setup_of(saved[0], "bfloat16")
        with with_adapters(setup, saved[1][:3]) as (setup, (a, b, c)), worker_with(setup) as worker:
            model = worker.loop.runner.model
            if not replayed:
                model.replays = None
            mixes = [[a, a, a], [None] * 3, [b, None, a], [c, b, b]]
            made = [ids(answers(worker, mix)) for mix in mixes]
            assert not replayed or model.replays._replays[3, True]
            return made

    assert run(replayed=True) == run(replayed=False)


def test_a_prompt_is_scored_with_its_adapters_head(saved):
    with torch.inference_mode():
        logprobs = saved[2][1](torch.tensor([PROMPT])).logits[0, :-1].log_softmax(1)
    with with_adapters(setup_of(saved[0]), saved[1][:1]) as (setup, (stored,)), worker_with(setup) as worker:
        order = worker.order(
            PROMPT, 1, logits_params=LogitsParams(len(PROMPT), logprobs=0, score_prompt=True)
        )
        ((token,),) = worker.answers([replace(order, adapter=stored)])
    wanted = logprobs[range(len(PROMPT) - 1), PROMPT[1:]].tolist()
    assert [score.logprob for score in token.prompt_scores] == pytest.approx(wanted, abs=1e-3)
