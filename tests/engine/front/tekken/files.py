"""A small tekken.json of any version."""

import base64
import json

_FIRST = """<unk> <s> </s> [INST] [/INST] [AVAILABLE_TOOLS] [/AVAILABLE_TOOLS] [TOOL_RESULTS] [/TOOL_RESULTS]
[TOOL_CALLS] [IMG] <pad> [IMG_BREAK] [IMG_END] [PREFIX] [MIDDLE] [SUFFIX] [SYSTEM_PROMPT] [/SYSTEM_PROMPT]
[TOOL_CONTENT]""".split()  # noqa: SIM905
_LATER = {
    11: ["[ARGS]", "[CALL_ID]"],
    13: ["[THINK]", "[/THINK]"],
    15: ["[MODEL_SETTINGS]", "[/MODEL_SETTINGS]"],
}
SPECIAL_TOKENS = 40


def in_version(content, version):
    """The content of a v3 file, with the special tokens and the settings of a later version."""
    content = content | {"config": content["config"] | {"version": f"v{version}"}}
    if version >= 11:
        names = [*_FIRST, *(f"<SPECIAL_{at}>" for at in range(20, 32))]
        names += [name for since, added in _LATER.items() if since <= version for name in added]
        content["special_tokens"] = [
            {"rank": at, "token_str": name, "is_control": True} for at, name in enumerate(names)
        ]
    if version >= 15:
        efforts = {"type": "enum", "accepts_none": True, "default": "none", "values": ["none", "high"]}
        content["model_settings_builder"] = {"reasoning_effort": efforts}
    return content


def write_tekken(folder, version):
    tokens = [bytes([byte]) for byte in range(256)] + [b"hi", b"er", b'":', b"her", b"unused"]
    config = {
        "pattern": r" ?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+|\s+",
        "default_vocab_size": SPECIAL_TOKENS + len(tokens) - 1,
        "default_num_special_tokens": SPECIAL_TOKENS,
    }
    vocab = [{"rank": at, "token_bytes": base64.b64encode(each).decode()} for at, each in enumerate(tokens)]
    (folder / "tekken.json").write_text(json.dumps(in_version({"config": config, "vocab": vocab}, version)))
    return folder
