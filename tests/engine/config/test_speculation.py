import pytest

from hotseat_engine.config.speculation import Speculation, speculation_from

TWO = {"num_speculative_tokens": 2}


@pytest.mark.parametrize(
    ("given", "meant"),
    [
        (TWO | {"method": "qwen3_next_mtp"}, Speculation("mtp", 2)),
        ({"method": "mtp", "model": "org/assistant"}, Speculation("mtp", 1, "org/assistant")),
        (TWO | {"model": "org/small", "method": None}, Speculation("draft_model", 2, "org/small")),
        (TWO | {"model": "[ngram]", "prompt_lookup_max": 1}, Speculation("ngram", 2, None, "main", 1, 1)),
        (TWO | {"method": "ngram", "prompt_lookup_min": 8}, Speculation("ngram", 2, None, "main", 8, 8)),
    ],
)
def test_vllms_forms_of_the_speculative_config_are_understood(given, meant):
    assert speculation_from(given) == meant


@pytest.mark.parametrize(
    ("given", "words"),
    [
        (TWO | {"method": "eagle"}, 'method is "eagle"; it must be ngram, draft_model or mtp'),
        ({"method": "ngram"}, "num_speculative_tokens"),
        ({"method": "ngram", "num_speculative_tokens": 0}, "num_speculative_tokens"),
        (TWO | {"method": "draft_model"}, "needs a model"),
        (TWO | {"method": "ngram", "model": "org/small"}, "leave model out"),
        (TWO | {"method": "ngram", "tree": 1}, "tree is not supported"),
        (TWO | {"method": "ngram", "prompt_lookup_min": 3, "prompt_lookup_max": 2}, "more than"),
    ],
)
def test_an_invalid_speculative_config_is_refused_with_its_fault(given, words):
    with pytest.raises(ValueError, match=words):
        speculation_from(given)
