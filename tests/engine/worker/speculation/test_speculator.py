"""A real step loop gives the same tokens with each drafter as without, be its drafts right or wrong."""

import json
import math
import shutil
from collections import Counter
from unittest import mock

import pytest
import torch
from llguidance import LLMatcher
from msgspec.structs import replace
from safetensors.torch import load_file, save_file

from hotseat_engine.ipc.messages import LogitsParams, Resize, SamplingParams
from hotseat_engine.scheduler.batch import ScheduledChunk
from hotseat_engine.worker.runner import Runner
from tests.engine.references import add_mtp, save_assistant, save_tiny
from tests.engine.worker.inprocess import worker_of

END = 256
# Small steps, so that prompts come in chunks beside decodes, and few blocks, so that requests give way.
TIGHT = ["--max-num-batched-tokens=32", "--max-num-seqs=4", "--num-gpu-blocks-override=24"]
DRAFTERS = [
    ("granite", "ngram", None),
    ("granite", "draft_model", "blurred"),
    ("granite 4 hybrid", "ngram", None),
    ("qwen3-next", "ngram", None),
    ("qwen3-next", "mtp", None),
    ("gemma 4", "mtp", "assistant"),
]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    for name in ("granite", "granite 4 hybrid", "qwen3-next", "gemma 4"):
        save_tiny(name, folder / name)
    add_mtp(folder / "qwen3-next")
    save_assistant(folder / "assistant")
    # A drafter that is often right, and not always.
    file = shutil.copytree(folder / "granite", folder / "blurred") / "model.safetensors"
    save_file({name: x * (1 + torch.randn(x.shape) / 5) for name, x in load_file(file).items()}, file)
    return folder


def speculating(models, target, method, drafter, *flags):
    config = {"method": method, "num_speculative_tokens": 3, "model": drafter and str(models / drafter)}
    return worker_of(models / target, f"--speculative-config={json.dumps(config)}", *flags)


def mixed_orders(worker):
    """Each asks for scores, which show a wrong state that the tokens might hide."""
    prompt = [(7 * at * at + 3) % END for at in range(45)]
    two_tokens = {"bias": {70: 30.0, 71: 30.0}}
    kinds = [
        (prompt, SamplingParams(), {}),
        (prompt[:35], SamplingParams(), {"bias": {70: 30.0, 71: 29.0}, "frequency_penalty": 0.3}),
        # So hot that even a drafter with random weights is often right.
        (prompt[:3], SamplingParams(temperature=4.0, seed=1), {}),
        (prompt[:20], SamplingParams(temperature=1.0, top_k=20, seed=2), two_tokens),
        (
            prompt[:9],
            SamplingParams(temperature=4.0, seed=3),
            {"repetition_penalty": 1.5, "score_prompt": True},
        ),
        (
            prompt[:5],
            SamplingParams(1.0, seed=4),
            {"grammar": LLMatcher.grammar_from_regex("((ab){4}[0-9]){3}")},
        ),
    ]
    return [
        worker.order(
            tokens,
            40,
            sampling,
            stop=[END],
            logits_params=LogitsParams(len(tokens), logprobs=0, **logits_params),
        )
        for tokens, sampling, logits_params in kinds
    ]


def tokens_of(answers):
    return [[(token.token, token.finish) for token in answer] for answer in answers]


def scores_of(answers):
    return [token.score.logprob for answer in answers for token in answer]


@pytest.fixture(scope="module")
def undisturbed(models):
    answers = {}
    for target in {target for target, _, _ in DRAFTERS}:
        with worker_of(models / target) as worker:
            answers[target] = worker.answers(mixed_orders(worker))
    return answers


@pytest.mark.parametrize(("target", "method", "drafter"), DRAFTERS)
def test_greedy_sampled_and_constrained_answers_are_the_same_through_sleeps(
    models, undisturbed, target, method, drafter
):
    with speculating(models, target, method, drafter, *TIGHT, "--kv-offloading-size=0.001") as worker:

        def sleep_at_times():
            if worker.steps % 9 == 0:
                worker.send(Resize(worker.footprint.overhead))
                worker.send(Resize(worker.footprint.maximum))

        answers = worker.answers(mixed_orders(worker), sleep_at_times)
    assert tokens_of(answers) == tokens_of(undisturbed[target])
    assert scores_of(answers) == pytest.approx(scores_of(undisturbed[target]), abs=1e-3)
    assert answers[-1][-1].finish == "stop", "the grammar came to its end"
    assert {verdict.accepted for verdict in worker.verdicts if verdict.drafted == 3} == {0, 1, 2, 3}


def test_a_drafter_that_is_the_model_itself_is_always_right_also_after_a_cached_prefix(models):
    with speculating(models, "granite", "draft_model", "granite") as worker:
        prompt, sampling = list(range(20)), SamplingParams(temperature=1.0, top_p=0.9, seed=5)
        (first,) = worker.answers([worker.order(prompt, 29, sampling)])
        assert worker.steps == 1 + 28 // 4
        (second,) = worker.answers([worker.order(prompt + [token.token for token in first], 10)])
    assert (second[0].cached, len(second)) == (48, 10)
    assert all(verdict.accepted == verdict.drafted for verdict in worker.verdicts)


def test_a_stop_token_among_accepted_drafts_ends_the_answer_there(models):
    with speculating(models, "granite", "draft_model", "granite") as worker:
        sampling = SamplingParams(temperature=4.0, seed=6)
        (whole,) = tokens_of(worker.answers([worker.order([1, 2], 9, sampling)]))
        (cut,) = tokens_of(worker.answers([worker.order([1, 2], 9, sampling, stop=[whole[2][0]])]))
    assert cut == [*whole[:2], (whole[2][0], "stop")]


@pytest.mark.parametrize(("target", "method", "drafter"), [each for each in DRAFTERS if each[1] != "ngram"])
def test_drafts_follow_from_the_tokens_and_not_from_the_way_that_they_came(models, target, method, drafter):
    """This shows that the drafter's own KV is right after accepted drafts, and after rejected ones."""
    prompt, sampling, made, draft = list(range(12)), SamplingParams(temperature=1.5, seed=7), [], Runner.draft

    def noting(runner, draft_inputs):
        made.append((draft_inputs[0].end, drafts := draft(runner, draft_inputs)))
        return drafts

    with (
        speculating(models, target, method, drafter, "--no-enable-prefix-caching") as worker,
        mock.patch.object(Runner, "draft", noting),
    ):
        (answer,) = worker.answers([worker.order(prompt, 30, sampling)])
        assert len({verdict.accepted for verdict in worker.verdicts}) > 1
        tokens = prompt + [token.token for token in answer]
        for end, drafts in [each for each in made if each[0] < len(tokens) - 3]:
            made.clear()
            worker.answers([worker.order(tokens[: end - 1], 5, sampling)])
            assert made[0] == (end, drafts)


def test_a_drafter_whose_logits_are_not_numbers_costs_no_token(models, undisturbed, tmp_path):
    file = shutil.copytree(models / "granite", tmp_path / "broken") / "model.safetensors"
    save_file({name: x * math.nan for name, x in load_file(file).items()}, file)
    with speculating(models, "granite", "draft_model", file.parent) as worker:
        assert tokens_of(worker.answers(mixed_orders(worker))) == tokens_of(undisturbed["granite"])


def test_sampled_answers_keep_the_models_distribution(models):
    """Pearson's test of 1,500 answers of three tokens, against probabilities worked out from the logits."""
    prompt, draws, temperature, top_k = [5, 6], 1500, 0.3, 3
    with speculating(models, "granite", "draft_model", "blurred", "--max-num-batched-tokens=1024") as worker:
        orders = [
            worker.order(prompt, 3, SamplingParams(temperature, top_k=top_k, seed=seed))
            for seed in range(draws)
        ]
        seen = Counter(tuple(token.token for token in answer) for answer in worker.answers(orders))
    accepted = sum(verdict.accepted for verdict in worker.verdicts)
    assert draws / 10 < accepted < len(worker.verdicts) - draws / 10

    model, chances = Runner(replace(worker.setup, image_fd=None)).model, {(): 1.0}
    for _ in range(3):
        best = {
            made: model.logits([ScheduledChunk([*prompt, *made], 0, [1], SamplingParams())])[0].topk(top_k)
            for made in chances
        }
        chances = {
            (*made, token): chances[made] * chance
            for made, (values, tokens) in best.items()
            for token, chance in zip(tokens.tolist(), (values / temperature).softmax(0).tolist(), strict=True)
        }
    assert seen.keys() <= chances.keys()
    assert min(chances.values()) * draws > 5
    # With 26 degrees of freedom, chance exceeds this once in a thousand times.
    assert sum((seen[made] - draws * p) ** 2 / (draws * p) for made, p in chances.items()) < 54.1
