"""The order in which requests with grammars reach the scheduler."""

from concurrent.futures import wait

from llguidance import LLMatcher

from hotseat_engine.ipc.messages import Generate, LogitsParams, SamplingParams, Standing
from hotseat_engine.ipc.vocabulary import read_vocabulary
from hotseat_engine.worker.sampling.logits_processor import LogitsProcessors
from tests.engine.front.http.scripted import prepared_model


def test_one_keys_many_grammars_delay_no_other_keys(tiny_model):
    with prepared_model(tiny_model) as prepared:
        processors = LogitsProcessors(read_vocabulary(prepared.setup.vocabulary_fd))
    params = LogitsParams(1, grammar=LLMatcher.grammar_from_regex("a+"))
    for number, key in enumerate(["heavy"] * 100 + ["light"]):
        fields = {"logits_params": params, "standing": Standing(key)}
        processors.add(Generate(number, [1], 9, frozenset(), SamplingParams(), **fields))
    wait([entry.matcher for entry in processors.compiling.values()])
    assert [request.request_id for request in processors.take_compiled()[:3]] == [0, 100, 1]
