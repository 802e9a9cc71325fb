"""One key's flood of requests, beside another key's one."""

import openai
import pytest

from tests.asking import ask


def assert_passes_a_flood(light, heavy, *, model="m"):
    """The light key is answered, while the flood still keeps its own key's next request waiting."""
    flood = {"prompt": ["a", "b", "c"], "n": 128, "max_tokens": 900, "extra_body": {"ignore_eos": True}}
    with heavy.completions.create(model=model, stream=True, **flood) as chunks:
        next(chunks)
        assert ask(light, 0, model=model, tokens=2).completion_tokens == 2
        with pytest.raises(openai.APITimeoutError):
            ask(heavy.with_options(timeout=0.3, max_retries=0), 0, model=model, tokens=2)
