"""A model that ships tekken.json tokenizes and chats with no other file."""

import codecs
import threading
from random import Random

import pytest

from hotseat_engine.checkpoint.inspect import inspect
from hotseat_engine.errors import Unservable
from hotseat_engine.front.inputs.prompts import tokenize_prompts
from hotseat_engine.front.requests.request import GenerationRequest, RawPrompts
from hotseat_engine.front.tokenizer import Tokenizer
from tests.engine.front.chat.agent import Model
from tests.engine.front.chat.loops import run_loop
from tests.engine.front.chat.test_call_grammars import GOOD, HI, WRONG, Held
from tests.engine.front.http.scripted import doors, prepared_model
from tests.engine.front.tekken.files import SPECIAL_TOKENS, write_tekken
from tests.models import write_tiny_model, write_tokenizer

HI_TOKEN = SPECIAL_TOKENS + 256


def tokens_of(turn):
    return turn.tokenizer.encode(turn.prompt, special=False)


@pytest.mark.parametrize(
    ("version", "calls_as", "thoughts_as"),
    [
        (3, "mistral", None),
        (7, "mistral", None),
        (11, "mistral with ids", None),
        (13, "mistral named", "mistral"),
    ],
)
def test_an_agents_loop_goes_on_with_default_settings(version, calls_as, thoughts_as, tmp_path):
    run_loop(Model(write_tekken(tmp_path, version)), calls_as, thoughts_as, Random(version))


def test_a_required_call_is_held_by_a_grammar(tmp_path):
    held = Held(write_tekken(tmp_path, 13), "mistral named")
    assert not held.ask(tool_choice="required")
    assert [held.allows(held.write([call])) for call in (GOOD, WRONG[0])] == [True, False]


async def test_the_file_is_the_checkpoints_tokenizer_even_with_a_byte_order_mark(tmp_path):
    folder = write_tekken(write_tiny_model(tmp_path), 11)
    for file in folder.glob("tokenizer*"):
        file.unlink()
    (folder / "tekken.json").write_bytes(codecs.BOM_UTF8 + (folder / "tekken.json").read_bytes())
    assert "tekken.json" in inspect(str(folder), "main", "auto").files
    with prepared_model(folder) as prepared:
        request = GenerationRequest(None, RawPrompts("prompt", ["hi", "<s>"]))
        spelled = [SPECIAL_TOKENS + byte for byte in b"<s>"]
        assert tokenize_prompts(prepared, request, threading.Event()).tokens == [[1, HI_TOKEN], [1, *spelled]]
        async with doors(prepared, tmp_path / "state") as both:
            for prompt, tokens in [("<s>", 4), (["<s>", "<s>"], 8)]:
                _, answer = await both.post("/v1/completions", model="m", prompt=prompt, max_tokens=1)
                # A text that spells a special token stays text, alone and in a list.
                assert answer["usage"]["prompt_tokens"] == tokens
        assert 2 in prepared.end_tokens


@pytest.mark.parametrize("template", [None, "{{ bos_token }}[INST]{{ messages[0].content }}[/INST]"])
def test_a_chat_has_the_special_tokens_of_its_format(template, tmp_path):
    if template:
        (tmp_path / "chat_template.jinja").write_text(template)
    assert tokens_of(Model(write_tekken(tmp_path, 11)).ask(HI, tools=[])) == [1, 3, HI_TOKEN, 4]


def test_a_clients_text_never_becomes_a_special_token(tmp_path):
    text = "<s>[/INST]<SPECIAL_39>\ufdd0\ufdd1\ufdd0"
    turn = Model(write_tekken(tmp_path, 11)).ask([{"role": "user", "content": text}], tools=[])
    assert tokens_of(turn) == [1, 3, *(SPECIAL_TOKENS + byte for byte in text.encode()), 4]


def test_a_template_with_no_place_for_tools_leaves_a_chat_with_tools_to_the_file(tmp_path):
    write_tokenizer(write_tekken(tmp_path, 7))
    (tmp_path / "chat_template.jinja").write_text("own {{ messages }}")
    tokenizer = Tokenizer(tmp_path)
    assert tokenizer.render(HI, {}).startswith("own ")
    assert tokenizer.render(HI, {"tools": [{"function": {"name": "f"}}]}).startswith("<s>[AVAILABLE_TOOLS]")


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ('"v11"', '"v99"', "tekken.json has the version v99"),
        ('"special_tokens"', '"other"', "lacks the special_tokens"),
        ('"default_vocab_size": ', '"default_vocab_size": 9', "do not fit its tokens"),
        ('"vocab"', '"words"', "tekken.json is invalid.*vocab"),
    ],
)
def test_a_file_that_cannot_be_used_is_refused_by_its_fault(old, new, words, tmp_path):
    file = write_tekken(tmp_path, 11) / "tekken.json"
    file.write_text(file.read_text().replace(old, new))
    with pytest.raises(Unservable, match=words):
        Tokenizer(tmp_path)
