"""Drafters, which share their target's image and blocks, against transformers."""

import pytest
import torch

from hotseat_engine.checkpoint.inspect import inspect
from hotseat_engine.errors import Unservable
from hotseat_engine.scheduler.batch import ScheduledChunk
from hotseat_kernels.checks.trials import distance
from tests.engine.references import add_mtp, save_assistant, save_tiny
from tests.engine.tiny import GREEDY, on_ranks, prompts, setup_of

(PROMPT,) = prompts(41)
TABLE = [3, 1, 2]
on_one_and_two_ranks = pytest.mark.parametrize("ranks", [1, 2])


@on_one_and_two_ranks
@torch.inference_mode()
def test_mtp_goes_on_from_each_final_state_and_the_next_token(ranks, tmp_path):
    target = save_tiny("qwen3-next", tmp_path)
    outside, layer = add_mtp(tmp_path)

    def mtp(tokens, states):
        pair = {"embedding": target.model.embed_tokens(torch.tensor(tokens)), "hidden": states}
        normed = [
            torch.rms_norm(x, (48,), 1 + outside[f"pre_fc_norm_{name}"], 1e-6) for name, x in pair.items()
        ]
        return layer(inputs_embeds=(torch.cat(normed, 1) @ outside["fc"].T)[None], use_cache=False)[0][0]

    states = target.model(torch.tensor([PROMPT[:-1]]), use_cache=False)[0][0]
    first = mtp(PROMPT[1:], states)[-1:]
    second = mtp([*PROMPT[1:], 9], torch.cat((states, first)))[-1:]
    short = mtp(PROMPT[1:2], states[:1])

    def draft(model):
        blocks = model.decoder.plan.state_blocks
        # A step puts the shorter one first.
        model.logits(
            [
                ScheduledChunk(PROMPT[:-1], 0, TABLE, GREEDY, state=list(range(5, 5 + blocks))),
                ScheduledChunk(PROMPT[:1], 0, [4], GREEDY, state=list(range(5 + blocks, 5 + 2 * blocks))),
            ]
        )
        chunks = [ScheduledChunk(PROMPT[1:], 0, TABLE, GREEDY), ScheduledChunk(PROMPT[1:2], 0, [4], GREEDY)]
        logits, onward = model.draft(chunks, torch.cat((model.states(0), model.states(1))))
        return torch.cat((logits, model.draft([ScheduledChunk([9], 40, TABLE, GREEDY)], onward[:1])[0]))

    results = on_ranks(setup_of(tmp_path, ranks=ranks, draft_tokens=2, mtp=True), draft)
    assert distance(results, [target.lm_head(torch.cat((first, short, second)))] * ranks) < 1e-4


@pytest.mark.parametrize(("ranks", "family"), [(1, "gemma4"), (2, "gemma4"), (1, "gemma4_unified")])
@torch.inference_mode()
def test_an_assistant_attends_to_its_targets_kv(ranks, family, tmp_path):
    target, assistant = save_tiny("gemma 4", tmp_path), save_assistant(tmp_path / "assistant", family=family)
    output = target.model(torch.tensor([PROMPT[:-1]]), use_cache=False, return_shared_kv_states=True)
    state, expected = output.last_hidden_state[:, -1:], []
    for token in (PROMPT[-1], 9):
        guess = assistant(
            inputs_embeds=torch.cat((target.model.embed_tokens(torch.tensor([[token]])), state), 2),
            position_ids=torch.tensor([[40]]),
            shared_kv_states=output.shared_kv_states,
        )
        state = guess.last_hidden_state
        expected.append(guess.logits[0])

    def draft(model):
        model.logits([ScheduledChunk([*PROMPT[:-1], 255], 0, TABLE, GREEDY, drafts=1)])
        first, state = model.draft([ScheduledChunk(PROMPT[-1:], 39, TABLE, GREEDY)], model.states(0)[39:40])
        return torch.cat((first, model.draft([ScheduledChunk([9], 39, TABLE, GREEDY)], state)[0]))

    setup = setup_of(tmp_path, ranks=ranks, draft_tokens=2, drafter=str(tmp_path / "assistant"))
    results = on_ranks(setup, draft, [str(tmp_path / "assistant" / "model.safetensors")])
    assert distance(results, [torch.cat(expected)] * ranks) < 1e-4


@on_one_and_two_ranks
@torch.inference_mode()
def test_a_draft_model_keeps_its_own_kv_in_its_targets_blocks(ranks, tmp_path):
    references = save_tiny("qwen2", tmp_path), save_tiny("qwen3", tmp_path / "small", hidden_size=20)

    def in_turns(model):
        for chunk in (
            ScheduledChunk(PROMPT[:-1], 0, TABLE, None),
            ScheduledChunk(PROMPT[-1:], 40, TABLE, GREEDY),
        ):
            results = [model.logits([chunk]), model.draft([chunk])[0]]
        return results

    setup = setup_of(tmp_path, ranks=ranks, draft_tokens=2, drafter=str(tmp_path / "small"))
    results = on_ranks(setup, in_turns, [str(tmp_path / "small" / "model.safetensors")])
    assert distance(results[-1], [each(torch.tensor([PROMPT])).logits[:, -1] for each in references]) < 1e-4


@pytest.mark.parametrize(
    ("save_drafter", "words"),
    [
        (None, "no layer for multi-token prediction"),
        (lambda folder: save_assistant(folder), "the assistant of another model"),
        (lambda folder: save_tiny("qwen3", folder, vocab_size=300), "has 300 tokens and the model 257"),
        (lambda folder: save_tiny("qwen3-next", folder), "has a recurrent state"),
        (lambda folder: save_tiny("qwen3", folder, intermediate_size=7), "the drafter's 7 MLP columns"),
    ],
)
def test_a_drafter_that_does_not_suit_its_target_is_refused(save_drafter, words, tiny_model, tmp_path):
    if save_drafter:
        save_drafter(tmp_path)
    with pytest.raises(Unservable, match=words):
        inspect(str(tiny_model), "main", "auto", ranks=2, mtp=True, drafter=save_drafter and str(tmp_path))
