"""A model's tokenizer and template are found wherever transformers finds them, and are used as they are."""

import json
from pathlib import Path

import pytest
import sentencepiece
import tokenizers
from huggingface_hub import hf_hub_download

from hotseat_engine.front.tokenizer import Tokenizer
from tests.models import SMOL_135M, write_tokenizer

HI = [{"role": "user", "content": "hi"}]
TOOLS = [{"type": "function", "function": {"name": "f"}}]


def settle(folder, **settings):
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def test_tokens_are_those_of_the_models_own_file_whatever_class_it_names():
    hf_hub_download(SMOL_135M, "tokenizer_config.json")
    file = hf_hub_download(SMOL_135M, "tokenizer.json")
    ours, own = Tokenizer(Path(file).parent), tokenizers.Tokenizer.from_file(file)
    for text in ["\n\n1.", "\n    1", "x =  12345\n\t7", "<|im_start|>é 你"]:
        assert ours.encode(text, special=True) == own.encode(text).ids
    assert ours.name_of(ours.end_token) == "<|im_end|>"


def test_special_tokens_that_only_the_named_class_knows_are_kept(tmp_path):
    write_tokenizer(tmp_path)
    file = tmp_path / "tokenizer.json"
    file.write_text(file.read_text().replace("<end>", "<|endoftext|>"))
    settle(tmp_path, tokenizer_class="GPT2Tokenizer")
    tokenizer = Tokenizer(tmp_path, "{{ bos_token }}")
    assert (tokenizer.end_token, tokenizer.render(HI, {})) == (256, "<|endoftext|>")


def test_a_vocabulary_with_merges_does_in_the_place_of_tokenizer_json(tmp_path):
    write_tokenizer(tmp_path)
    expected = Tokenizer(tmp_path).encode("aé", special=False)
    tokenizers.Tokenizer.from_file(str(tmp_path / "tokenizer.json")).model.save(str(tmp_path))
    (tmp_path / "tokenizer.json").unlink()
    settle(tmp_path, tokenizer_class="GPT2Tokenizer")
    assert Tokenizer(tmp_path).encode("aé", special=False) == expected


def test_a_sentencepiece_model_does_in_the_place_of_tokenizer_json(tmp_path):
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(["the weather in Oslo is fine", "what is the time there"] * 9),
        model_prefix=tmp_path / "tokenizer",
        model_type="bpe",
        vocab_size=300,
        byte_fallback=True,
        minloglevel=2,
    )
    settle(tmp_path, tokenizer_class="LlamaTokenizer", add_bos_token=True)
    own = sentencepiece.SentencePieceProcessor(model_file=str(tmp_path / "tokenizer.model"))
    tokenizer, text = Tokenizer(tmp_path), "the time in Troms\u00f8"
    assert tokenizer.encode(text, special=True) == own.encode(text, add_bos=True)
    assert tokenizer.decode(own.encode(text)) == text


NAMED = [{"name": "default", "template": "plain"}, {"name": "tool_use", "template": "tools"}]
PLACES = [
    ({"chat_template.jinja": "plain"}, "plain"),
    ({"chat_template.jinja": "\ufeffplain\r\n"}, "plain"),
    ({"chat_template.json": '{"chat_template": "plain"}'}, "plain"),
    ({"chat_template.json": '\ufeff{"chat_template": "plain"}'}, "plain"),
    ({"processor_config.json": '{"chat_template": "plain"}'}, "plain"),
    ({"chat_template.jinja": "plain", "additional_chat_templates/tool_use.jinja": "tools"}, "tools"),
    ({"tokenizer_config.json": json.dumps({"eos_token": "<end>", "chat_template": NAMED})}, "tools"),
]


@pytest.mark.parametrize(("files", "with_tools"), PLACES)
def test_a_template_is_found_in_each_of_its_places(tmp_path, files, with_tools):
    write_tokenizer(tmp_path)
    settle(tmp_path, eos_token="<end>")
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    tokenizer = Tokenizer(tmp_path)
    assert (tokenizer.render(HI, {}), tokenizer.render(HI, {"tools": TOOLS})) == ("plain", with_tools)
