"""Mistral 3's checkpoints as they are published and as transformers saves them again."""

import json

import pytest
import torch
from safetensors.torch import save_file

from hotseat_engine.checkpoint.inspect import inspect
from hotseat_engine.errors import Unservable
from tests.engine.models.test_decoder import logits_at_cuts
from tests.engine.references import save_tiny
from tests.engine.tiny import on_ranks, setup_of


def test_the_old_and_the_new_tensor_names_give_the_same_logits(tmp_path):
    reference, results = save_tiny("ministral 3 with eyes", tmp_path), {}
    for original in (True, False):
        reference.save_pretrained(tmp_path, save_original_format=original)
        setup = setup_of(tmp_path)
        (results[setup.spec.naming.prefix],) = on_ranks(setup, logits_at_cuts)
    assert torch.equal(results["language_model.model."], results["model.language_model."])


@pytest.mark.parametrize("indexed", [True, False])
def test_mistrals_own_copy_of_the_weights_is_neither_fetched_nor_read(indexed, tmp_path):
    save_tiny("mistral small 3", tmp_path, max_shard_size="100KB")
    if not indexed:
        (tmp_path / "model.safetensors.index.json").unlink()
    files = inspect(str(tmp_path), "main", "auto").files
    save_file({"tok_embeddings.weight": torch.zeros(2, 2)}, tmp_path / "consolidated.safetensors")
    (tmp_path / "params.json").write_text(json.dumps({"dim": 48}))
    assert inspect(str(tmp_path), "main", "auto").files == files


def test_a_text_model_of_another_family_is_refused_by_name(tmp_path):
    save_tiny("mistral small 3", tmp_path)
    with pytest.raises(Unservable, match="its text model is a mistral4"):
        inspect(str(tmp_path), "main", "auto", overrides={"text_config": {"model_type": "mistral4"}})
