import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st

from hotseat_engine.front.outputs.detokenizer import Detokenizer
from hotseat_engine.front.tokenizer import Tokenizer


@pytest.fixture(scope="module")
def tokenizer(tiny_model):
    return Tokenizer(tiny_model)


@given(
    st.text("ab é你🙂", min_size=1, max_size=20),
    st.lists(st.text("ab你", min_size=1, max_size=3), max_size=2),
)
def test_a_stream_splits_no_character_and_leaks_no_part_of_a_stop_string(tokenizer, text, stops):
    stream, pieces = Detokenizer(tokenizer, tokenizer.encode("before 🙂x", special=False), stops), []
    tokens = tokenizer.encode(text, special=False)
    while tokens and not stream.stopped:
        pieces.append(stream.push(tokens.pop(0), last=not tokens))
    seen = next(
        (text[:end] for end in range(len(text) + 1) if any(stop in text[:end] for stop in stops)), None
    )
    assert "".join(pieces) == (
        text if seen is None else seen[: min(seen.find(stop) for stop in stops if stop in seen)]
    )
    assert (stream.stopped is None) == (seen is None)


def test_a_tokens_bytes_are_its_part_of_the_text(tokenizer):
    text = "a é你🙂\n\x00<end>"
    assert b"".join(map(tokenizer.bytes_of, tokenizer.encode(text, special=False))) == text.encode()


def test_a_prompt_that_ends_in_byte_tokens_does_not_spoil_the_answer(tmp_path):
    vocabulary = {f"<0x{byte:02X}>": byte for byte in range(256)}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [], byte_fallback=True))
    backend.decoder = tokenizers.decoders.ByteFallback()
    backend.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "tokenizer_config.json").write_text('{"tokenizer_class": "PreTrainedTokenizerFast"}')
    stream = Detokenizer(Tokenizer(tmp_path), list("Hi 鑫淼".encode()), [])
    assert "".join(stream.push(byte, last=False) for byte in "焱\n".encode()) == "焱\n"
