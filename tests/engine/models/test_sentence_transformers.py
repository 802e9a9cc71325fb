"""From text to result against sentence-transformers: on checkpoints that it writes, and on real ones."""

import numpy as np
import pytest
import torch

from hotseat_engine.checkpoint.inspect import inspect
from hotseat_engine.front.inputs.texts import tokenize_texts
from hotseat_engine.front.requests.pooling import PoolingRequest, Truncation
from tests.engine.front.http.scripted import prepared_model
from tests.engine.pooled import pooled
from tests.engine.references import save_tiny
from tests.pooling_models import HIDDEN, write_embedder, write_pair_tokenizer

pytestmark = pytest.mark.long

TEXTS = ["What is a GPU?", "  Wie  viele Köpfe?\n北京 🙂 <pad> ", "", "Many models take turns on it. " * 24]
PAIRS = (
    """{% for m in messages %}{{ m.role }}: {{ m.content }};{% endfor %}{{ "!" * add_generation_prompt }}"""
)


@pytest.fixture(scope="module")
def library():
    # The import takes seconds, which a run without long tests should not pay.
    import sentence_transformers

    return sentence_transformers


async def served(model, texts, queries=()):
    with prepared_model(model) as prepared:
        made = await tokenize_texts(
            prepared, PoolingRequest("input", texts, queries, truncation=Truncation())
        )
    tokens, ends = np.frombuffer(made.tokens, np.int32), np.frombuffer(made.lengths, np.int32).cumsum()[:-1]
    types = np.frombuffer(made.types or bytes(len(tokens)), np.uint8)
    rows, types = ([row.tolist() for row in np.split(each, ends)] for each in (tokens, types))
    checkpoint = inspect(str(model), "main", "float32")
    result = pooled(checkpoint, rows, types, made.unpooled)
    return result.sigmoid() if checkpoint.spec.pooler.activation == "sigmoid" else result


def assert_equal(rows, expected):
    np.testing.assert_allclose(rows.squeeze(1), expected, rtol=1e-4, atol=2e-5)


@pytest.mark.parametrize("name", ["all-mpnet-base-v2", "paraphrase-multilingual-MiniLM-L12-v2"])
async def test_a_real_embedder_gives_the_same_vectors(name, library):
    model = f"sentence-transformers/{name}"
    assert_equal(await served(model, TEXTS), library.SentenceTransformer(model, device="cpu").encode(TEXTS))


async def test_an_embedder_with_every_stage_and_an_unpooled_prompt_gives_the_same_vectors(library, tmp_path):
    modules = library.sentence_transformer.modules
    torch.manual_seed(0)
    stages = [
        modules.Transformer(str(write_embedder(tmp_path / "base")), max_seq_length=64),
        modules.Pooling(HIDDEN, ("mean", "cls"), include_prompt=False),
        modules.Dense(2 * HIDDEN, 12),
        modules.Dropout(),
        modules.LayerNorm(12),
        modules.Normalize(),
    ]
    model = library.SentenceTransformer(
        modules=stages, prompts={"query": "ask: "}, default_prompt_name="query"
    )
    model.save(str(tmp_path / "saved"), create_model_card=False)
    assert_equal(await served(tmp_path / "saved", TEXTS), model.encode(TEXTS))


@pytest.mark.parametrize("template", [None, PAIRS])
async def test_a_decoder_saved_as_an_embedder_gives_the_same_vectors(template, library, tmp_path):
    save_tiny("qwen3", tmp_path / "base", vocab_size=259)
    write_pair_tokenizer(tmp_path / "base")
    if template:
        (tmp_path / "base/chat_template.jinja").write_text(template)
    model = library.SentenceTransformer(str(tmp_path / "base"))
    model.save(str(tmp_path / "saved"), create_model_card=False)
    assert_equal(await served(tmp_path / "saved", TEXTS), model.encode(TEXTS))


async def test_a_decoder_saved_as_a_reranker_with_a_template_gives_the_same_scores(library, tmp_path):
    save_tiny("qwen3", tmp_path / "base", vocab_size=259)
    write_pair_tokenizer(tmp_path / "base")
    (tmp_path / "base/chat_template.jinja").write_text(PAIRS)
    modules = library.cross_encoder.modules
    settings = {"chat_template": {"add_generation_prompt": True}}
    first = modules.Transformer(
        str(tmp_path / "base"), transformer_task="text-generation", processing_kwargs=settings
    )
    model = library.CrossEncoder(
        modules=[first, modules.LogitScore(70, 80)], prompts={"query": "Judge"}, default_prompt_name="query"
    )
    model.save(str(tmp_path / "saved"), create_model_card=False)
    expected = model.predict([("why?", text) for text in TEXTS])
    assert_equal(await served(tmp_path / "saved", TEXTS, ["why?"]), expected)


async def test_a_cross_encoder_whose_head_is_made_of_stages_gives_the_same_scores(library, tmp_path):
    modules = library.sentence_transformer.modules
    torch.manual_seed(0)
    score = modules.Dense(HIDDEN, 1, activation_function=None, module_output_name="scores")
    first = modules.Transformer(str(write_embedder(tmp_path / "base")))
    model = library.CrossEncoder(modules=[first, modules.Pooling(HIDDEN, "cls"), score])
    model.save(str(tmp_path / "saved"), create_model_card=False)
    expected = model.predict([("why?", text) for text in TEXTS])
    assert_equal(await served(tmp_path / "saved", TEXTS, ["why?"]), expected)
