"""The tokens of a pooling model's inputs are those that its own tokenizer would give."""

import dataclasses
import itertools
import random

import numpy as np
import pytest
import transformers

from hotseat_engine.front.inputs.texts import tokenize_texts
from hotseat_engine.front.requests.pooling import PoolingRequest, Truncation
from hotseat_engine.front.tokenizer import Tokenizer
from hotseat_shared.http.refusal import Refusal
from tests.engine.front.http.scripted import prepared_model
from tests.pooling_models import GRANITE_EMBEDDING, MS_MARCO, write_reranker

TEMPLATE = "<{% for m in messages %}{{ m.role[0] }}={{ m.content }};{% endfor %}{{ end }}"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_reranker(tmp_path_factory.mktemp("reranker"))


@pytest.fixture(scope="module")
def prepared(folder):
    with prepared_model(folder) as prepared:
        yield prepared


@pytest.fixture
def changed(prepared, folder):
    """The same model, with other settings for its texts."""

    def change(**settings):
        text = dataclasses.replace(prepared.text, **settings)
        return dataclasses.replace(prepared, text=text, tokenizer=Tokenizer(folder, text.template, text))

    return change


async def tokenized(prepared, inputs, queries=(), **fields):
    """Each input's tokens, and its token types."""
    texts = await tokenize_texts(prepared, PoolingRequest("input", inputs, queries, **fields))
    ends = np.frombuffer(texts.lengths, np.int32).cumsum()[:-1]
    tokens = np.frombuffer(texts.tokens, np.int32)
    types = np.frombuffer(texts.types or bytes(len(tokens)), np.uint8)
    return [[each.tolist() for each in np.split(array, ends)] for array in (tokens, types)]


async def spelled(prepared, *args, **fields):
    return list(map(prepared.tokenizer.decode, (await tokenized(prepared, *args, **fields))[0]))


@pytest.mark.parametrize("side", ["right", "left"])
async def test_texts_and_pairs_are_cut_as_transformers_cuts_them(prepared, folder, side):
    reference = transformers.AutoTokenizer.from_pretrained(folder, truncation_side=side)
    queries, documents = zip(
        *itertools.product(["abcdefghijkl"[:n] for n in range(1, 13)], repeat=2), strict=True
    )
    for limit in (11, 12):
        truncation = Truncation(limit, side == "left")
        pairs = reference(queries, documents, truncation=True, max_length=limit)
        found = await tokenized(prepared, documents, queries, truncation=truncation)
        assert found == [pairs["input_ids"], pairs["token_type_ids"]]
        singles = reference(documents, truncation=True, max_length=limit)
        assert (await tokenized(prepared, documents, truncation=truncation))[0] == singles["input_ids"]


async def test_only_one_end_of_a_huge_text_is_tokenized(prepared, monkeypatch):
    sizes, encode = [], prepared.tokenizer.encode_all
    monkeypatch.setattr(
        prepared.tokenizer, "encode_all", lambda texts: sizes.extend(map(len, texts)) or encode(texts)
    )
    text = "start" + "." * 2**24 + "end"
    assert await spelled(prepared, [text], truncation=Truncation(7)) == ["[CLS]start[SEP]"]
    assert await spelled(prepared, [text], truncation=Truncation(5, left=True)) == ["[CLS]end[SEP]"]
    assert max(sizes) < 2**16


async def test_a_prompt_goes_before_the_text_or_the_query(changed):
    model = changed(prompts={"query": "Q: ", "none": ""}, default_prompt="D: ", lowercase=True)
    assert await spelled(model, [" Ab "]) == ["[CLS]d:  ab [SEP]"]
    assert await spelled(model, ["a"], prompt_name="none", add_special_tokens=False) == ["a"]
    assert await spelled(model, ["a"], ["b"], prompt_name="query") == ["[CLS]q: b[SEP]a[SEP]"]


async def test_a_prompt_stays_out_of_the_pool_if_the_model_says_so(changed):
    for include, prompt, unpooled in [(True, "Q: ", 0), (False, "Q: ", 4), (False, "", 0)]:
        model = changed(include_prompt=include, default_prompt=prompt)
        assert (await tokenize_texts(model, PoolingRequest("input", ["a"]))).unpooled == unpooled


async def test_a_template_writes_the_input_and_keeps_its_end_when_that_is_cut(changed):
    model = changed(templated=True, template=TEMPLATE, template_variables={"end": "?"})
    assert await spelled(model, ["a"]) == ["<u=a;?"]
    assert await spelled(model, ["a", "b"], ["q"], prompt="do") == ["<s=do;q=q;d=a;?", "<s=do;q=q;d=b;?"]
    for truncation, text in [
        (Truncation(13), "<q=xy;d=abc;?"),
        (Truncation(query_tokens=1, document_tokens=2), "<q=x;d=ab;?"),
        (Truncation(15, left=True), "<q=;d=abcdefg;?"),
    ]:
        assert await spelled(model, ["abcdefg"], ["xy"], truncation=truncation) == [text]
    with pytest.raises(Refusal, match=r"input\.1: with its query, it has 513 tokens"):
        await spelled(model, ["a", "x" * 504], ["q"])


async def test_the_chat_template_flag_writes_a_rerankers_pairs(folder):
    with prepared_model(folder, f"--chat-template={TEMPLATE}") as model:
        assert await spelled(model, ["a"], ["b"]) == ["<q=b;d=a;"]


@pytest.mark.long
@pytest.mark.parametrize("name", [GRANITE_EMBEDDING, MS_MARCO, "FacebookAI/xlm-roberta-base"])
async def test_real_models_get_the_tokens_that_sentence_transformers_gives_them(name):
    from sentence_transformers.base.modules import Transformer

    words, pick = (
        f"Hello,naïve,WORLD, ,\n,\t,東京,🙂,[SEP],</s>,\0,{'x' * 120},ﬁ,3.14".split(","),
        random.Random(0),
    )
    texts = [" ".join(pick.choices(words, k=count)) for count in [*range(30), 300, 700, 3000]]
    with prepared_model(name, "--dtype=bfloat16", "--max-model-len=256") as model:
        reference = Transformer(name, max_seq_length=256)
        for queries in ([], [" Which city? "], [*texts[-2::-1], "a"]):
            pairs = list(zip(itertools.cycle(queries), texts))
            batch = reference.preprocess(pairs or texts)
            mask = batch["attention_mask"].bool()
            arrays = batch["input_ids"], batch.get("token_type_ids", 0 * batch["input_ids"])
            wanted = [[row[kept].tolist() for row, kept in zip(each, mask, strict=True)] for each in arrays]
            assert await tokenized(model, texts, queries, truncation=Truncation()) == wanted
