"""Our tokens against those of Mistral's own library, for the real vocabulary that its wheel holds.

The wheel's file is of v3. The later versions get its vocabulary, with their own special tokens. The library
needs an older numpy, so it is installed apart.
"""

import json
import os
import subprocess
import sys
from pathlib import Path
from random import Random

import pytest

from tests.engine.front.chat.agent import TOOLS, Model
from tests.engine.front.downloads import CACHE
from tests.engine.front.tekken.files import in_version

pytestmark = pytest.mark.long

_SCRAPS = [
    *"aaeElnsZ  \n\r\t/.'=-_019é你好🙂ß\u0301\u00a0\u2028\u180e\x00\x1f\x85\ufdd0\ufdd1ǅبไ",
    *("<s>", "</s>", "[INST]", "[TOOL_CALLS]", "<SPECIAL_999>", "<SPECIAL_1000>", " the", "ing", "    "),
]


@pytest.fixture(scope="module")
def library():
    folder = CACHE / "mistral-common-1.13.1"
    if not (folder / "installed").exists():
        install = ["install", "--quiet", "--upgrade", f"--target={folder}", "mistral-common==1.13.1"]
        subprocess.run([sys.executable, "-m", "pip", *install], check=True)
        (folder / "installed").touch()
    return folder


def texts():
    random = Random(0)
    scraps = ["".join(random.choices(_SCRAPS, k=random.randint(0, 30))) for _ in range(2000)]
    return [*scraps, *(Path(module.__file__).read_text() for module in (subprocess, os, json))]


def chats(version):
    def message(role, content, **more):
        return {"role": role, "content": content, **more}

    def call(id, name, arguments):
        return {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}

    system, ask = message("system", "Be <s>brief</s>."), message("user", " Is [INST] é?\n")
    calls = [call("a1B2c3D4e", "weather", '{"city":"Tromsø [ARGS]"}'), call("000000000", "now", "")]
    results = [
        message("tool", "12 </s>", tool_call_id="a1B2c3D4e"),
        message("tool", '{"é":1}', tool_call_id="000000000"),
    ]
    exchange = [message("assistant", "Wait. " if version >= 7 else None, tool_calls=calls), *results]
    reply = message("assistant", "It is cold.  ")
    bodies = [
        {"messages": [ask], "tools": []},
        {"messages": [system, system, ask, ask, reply, reply, ask], "tools": []},
        {"messages": [system, ask, system, ask], "tools": TOOLS},
        {"messages": [system, ask, *exchange], "tools": TOOLS},
        {"messages": [ask, *exchange, reply, ask, *exchange], "tools": TOOLS},
        {"messages": [ask, message("assistant", "It is")], "tools": [], "continue_final_message": True},
    ]
    if version >= 13:
        bodies.append({"messages": [ask, reply | {"reasoning": "Hm [/THINK]."}, ask], "tools": []})
        bodies.append({"messages": [ask, exchange[0], *reversed(results)], "tools": TOOLS})
    if version == 13:
        parts = [
            {"type": "text", "text": "So: "},
            {"type": "thinking", "thinking": "draft"},
            {"type": "text", "text": "end"},
        ]
        bodies.append({"messages": [message("system", parts), ask], "tools": []})
    if version >= 15:
        bodies.append({"messages": [system, ask], "tools": TOOLS, "reasoning_effort": "high"})
    return bodies


@pytest.mark.parametrize("version", [3, 7, 11, 13, 15])
def test_texts_and_chats_have_mistral_commons_tokens(version, library, tmp_path):
    content = json.loads((library / "mistral_common/data/tekken_240911.json").read_bytes())
    (tmp_path / "tekken.json").write_text(json.dumps(in_version(content, version)))
    command = [sys.executable, Path(__file__).with_name("mistral_tokens.py"), tmp_path / "tekken.json"]
    given, environment = json.dumps([texts(), chats(version)]), os.environ | {"PYTHONPATH": str(library)}
    theirs = json.loads(subprocess.check_output(command, input=given, env=environment, text=True))

    model = Model(tmp_path)
    ours = model.tokenizer
    assert [ours.name_of(token) for token in sorted(ours.special)] == theirs["names"]
    for text, expected in zip(texts(), theirs["texts"], strict=True):
        assert ours.encode(ours.literal(text), special=True) == expected, text
        assert ours.decode(expected[1:]) == text
    for body, expected in zip(chats(version), theirs["chats"], strict=True):
        tokens = ours.encode(model.ask(**body).prompt, special=False)
        assert ours.decode(tokens) == ours.decode(expected)
        assert tokens == expected
