"""With LongRoPE every token is the one that transformers gives for the whole sequence before it."""

import pytest

from hotseat_engine.ipc.messages import Resize
from tests.engine.adapted import greedy
from tests.engine.references import PHI_4_MINI, save_tiny
from tests.engine.tiny import prompts
from tests.engine.worker.inprocess import worker_of
from tests.standins.graphs import running_ahead

SWITCH = 40
# They share a prefix. One stays short, two outgrow the switch, and two start beyond it.
LENGTHS = (20, 33, SWITCH, SWITCH + 1, 70)
NEW = 12


@pytest.fixture(scope="module")
def phi(tmp_path_factory):
    folder = tmp_path_factory.mktemp("phi")
    # The rotated numbers outweigh the others, so that wrong factors change the tokens.
    scaling = PHI_4_MINI["rope_scaling"] | {"attention_factor": 3.0}
    reference = save_tiny(
        "phi-4-mini",
        folder,
        original_max_position_embeddings=SWITCH,
        tie_word_embeddings=False,
        rope_scaling=scaling,
    )
    starts = [prompts(length)[0] for length in LENGTHS]
    return folder, starts, [greedy(reference, start, NEW) for start in starts]


def answers(worker, starts, between_steps=lambda: None):
    made = worker.answers([worker.order(start, NEW) for start in starts], between_steps)
    return [[token.token for token in answer] for answer in made], [answer[0].cached for answer in made]


def test_a_batch_and_the_prefix_cache_change_no_token(phi):
    folder, starts, expected = phi
    with worker_of(folder, "--max-num-batched-tokens=24") as worker:
        assert answers(worker, starts)[0] == expected
        # The fourth also takes half a block from a fork.
        assert answers(worker, starts) == (expected, [16, 32, 32, 40, 64])
        with running_ahead(worker):
            assert answers(worker, starts)[0] == expected


def test_a_pause_after_every_step_changes_no_token(phi):
    folder, starts, expected = phi
    with worker_of(folder) as worker:

        def pause():
            worker.send(Resize(worker.footprint.overhead))
            worker.send(Resize(worker.setup.largest_grant))

        assert answers(worker, starts, pause)[0] == expected


def test_right_drafts_do_not_carry_a_sequence_across_the_switch(phi):
    folder, starts, expected = phi
    with worker_of(
        folder, f'--speculative-config={{"model": "{folder}", "num_speculative_tokens": 4}}'
    ) as worker:
        assert answers(worker, starts)[0] == expected
    assert {verdict.drafted - verdict.accepted for verdict in worker.verdicts} == {0}
