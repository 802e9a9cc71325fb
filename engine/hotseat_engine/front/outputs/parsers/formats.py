"""The formats under vLLM's names, and the signs by which a model's template or vocabulary shows its own."""

from hotseat_engine.front.outputs.parsers.gemma4 import GEMMA_4
from hotseat_engine.front.outputs.parsers.glm import GLM_4_5, GLM_4_7
from hotseat_engine.front.outputs.parsers.interface import CallFormat
from hotseat_engine.front.outputs.parsers.json_calls import FUNCTOOLS, GRANITE_3, HERMES, LLAMA_3, PHI_4
from hotseat_engine.front.outputs.parsers.mistral import MISTRAL
from hotseat_engine.front.outputs.parsers.qwen_xml import QWEN_XML
from hotseat_engine.front.outputs.parsers.reasoning import (
    GEMMA_4_THOUGHT,
    GRANITE_3_2,
    GRANITE_3_3,
    MISTRAL_THINK,
    THINK,
    ReasoningFormat,
)

# Harmony is the format of a whole reply, so either flag chooses it for both calls and reasoning.
HARMONY_TOOL_PARSER, HARMONY_REASONING_PARSER = "openai", "openai_gptoss"

# The other values of --tool-call-parser. If several formats can read a template's calls, the first is taken.
CALL_FORMATS: dict[str, CallFormat] = {
    "hermes": HERMES,
    "granite4": HERMES,
    "granite": GRANITE_3,
    "qwen3_coder": QWEN_XML,
    "qwen3_xml": QWEN_XML,
    "gemma4": GEMMA_4,
    "mistral": MISTRAL,
    "llama3_json": LLAMA_3,
    "glm45": GLM_4_5,
    "glm47": GLM_4_7,
    "phi4_mini_json": FUNCTOOLS,
}
# A model that is told of the first format may write the second, since they have one opener or it knows both.
ALSO_READ: dict[CallFormat, CallFormat] = {
    HERMES: QWEN_XML,
    QWEN_XML: HERMES,
    GLM_4_5: HERMES,
    GLM_4_7: HERMES,
    FUNCTOOLS: PHI_4,
    PHI_4: FUNCTOOLS,
}

# The other values of --reasoning-parser.
REASONING_FORMATS: dict[str, tuple[ReasoningFormat, ...]] = {
    "deepseek_r1": (THINK,),
    "qwen3": (THINK,),
    "glm45": (THINK,),
    "glm47": (THINK,),
    "granite": (GRANITE_3_3, GRANITE_3_2),
    "gemma4": (GEMMA_4_THOUGHT,),
    "mistral": (MISTRAL_THINK,),
}
# A model reasons in a format if it knows all of that format's closing markers.
DETECTED_REASONING = (GRANITE_3_2, GRANITE_3_3, GEMMA_4_THOUGHT, MISTRAL_THINK, THINK)

# Markers of the formats that have no parser here, with vLLM's name for each, or else its maker's.
FOREIGN_CALLS = {
    "<\uff5ctool\u2581calls\u2581begin\uff5c>": "deepseek_v3",
    "<\uff5cDSML\uff5c": "deepseek_v32",
    "<|tool_calls_section_begin|>": "kimi_k2",
    "<minimax:tool_call>": "minimax_m2",
    "<seed:tool_call>": "seed_oss",
    "<|START_ACTION|>": "cohere_command3",
    "<|tool_call_start|>": "lfm2",
    "<|python_start|>": "llama4_pythonic",
    "<|tools_prefix|>": "apertus",
    "<|action_start|>": "internlm",
    "<start_function_call>": "functiongemma",
    "<function_call>": "granite-20b-fc",
    "<function_calls>": "olmo3",
    "<tool_calls>": "jamba",
    "<TOOLCALL>": "Nemotron's <TOOLCALL>",
}
