"""Seeded agent loops over every template and parser, cut at every token, with streamed equal to whole."""

from random import Random

import pytest

from hotseat_engine.config.options import REASONING_PARSERS, TOOL_CALL_PARSERS
from hotseat_engine.front.outputs.parsers.formats import (
    CALL_FORMATS,
    HARMONY_REASONING_PARSER,
    HARMONY_TOOL_PARSER,
    REASONING_FORMATS,
)
from tests.engine.front.chat.agent import MARKERS, TEMPLATES, Model, template, write_vocabulary_with
from tests.engine.front.chat.loops import run_loop

# How each template's model writes calls and thoughts, which the engine must tell without a flag.
DETECTED = {
    "gemma3-style": ("hermes", None),
    "gemma4-style": ("gemma", "gemma"),
    "glm-style": ("glm 4.5", "glm 4.5"),
    "harmony-style": ("harmony", "harmony"),
    "phi-style": ("phi", None),
    "granite33-style": ("granite", "granite 3.3"),
    "hermes-style": ("hermes", "think"),
    "llama-style": ("llama", None),
    "mistral-named-style": ("mistral with ids", "mistral"),
    "mistral-style": ("mistral", None),
    "no-system": ("hermes", None),
    "processor-style": ("hermes", None),
    "qwen-coder-style": ("xml", None),
    "qwen35-style": ("xml", "think"),
}
# The two flags, and what the model then writes.
FLAGGED = [
    ("hermes", "deepseek_r1", "hermes", "think"),
    ("granite4", "granite", "hermes", "granite 3.2"),
    ("granite", "granite", "granite", "granite 3.3"),
    ("llama3_json", "qwen3", "llama", "think"),
    ("mistral", "mistral", "mistral named", "mistral"),
    ("qwen3_coder", "qwen3", "xml", "think"),
    ("qwen3_xml", None, "xml", None),
    ("gemma4", "gemma4", "gemma", "gemma"),
    ("glm45", "glm45", "glm 4.5", "think"),
    ("glm47", "glm47", "glm 4.7", "think"),
    ("phi4_mini_json", None, "functools", None),
    ("openai", "openai_gptoss", "harmony, recipient first", "harmony"),
]


def test_every_template_and_every_parser_has_a_loop():
    assert set(DETECTED) == {file.stem for file in TEMPLATES.iterdir()}
    assert {row[0] for row in FLAGGED} == {*CALL_FORMATS, HARMONY_TOOL_PARSER} == set(TOOL_CALL_PARSERS)
    assert (
        {row[1] for row in FLAGGED} - {None}
        == {*REASONING_FORMATS, HARMONY_REASONING_PARSER}
        == set(REASONING_PARSERS)
    )


@pytest.mark.parametrize("markers_are_tokens", [False, True])
@pytest.mark.parametrize("name", DETECTED)
def test_a_loop_goes_on_under_each_template(name, markers_are_tokens, plain, marked, tmp_path):
    folder = plain
    if markers_are_tokens:
        # A vocabulary with other formats' openers would suggest those, where the template shows no format.
        hermes = DETECTED[name][0] == "hermes"
        folder = write_vocabulary_with(tmp_path, MARKERS[:4]) if hermes else marked
    run_loop(Model(folder, template(name)), *DETECTED[name], Random(f"{name} {markers_are_tokens}"))


@pytest.mark.parametrize(("tool_parser", "reasoning_parser", "calls_as", "thoughts_as"), FLAGGED)
def test_a_loop_goes_on_under_each_parser(tool_parser, reasoning_parser, calls_as, thoughts_as, plain):
    model = Model(plain, template("no-system"), tool_parser, reasoning_parser)
    run_loop(model, calls_as, thoughts_as, Random(tool_parser))
