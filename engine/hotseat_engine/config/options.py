"""The flags of `serve` and `size`. They take vLLM's names where the feature is the same."""

import argparse
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from hotseat_engine.config import flag_values as values
from hotseat_engine.config.adapter_flags import lora_module
from hotseat_engine.config.media_flags import add_media_flags
from hotseat_engine.config.speculation import Speculation
from hotseat_engine.contract import Adapter
from hotseat_shared.tracing import ENDPOINT_VARIABLE

STEP_TIMEOUT, LOAD_TIMEOUT = 20.0, 120.0
TOOL_CALL_PARSERS = (
    "hermes",
    "granite4",
    "granite",
    "llama3_json",
    "mistral",
    "qwen3_coder",
    "qwen3_xml",
    "gemma4",
    "glm45",
    "glm47",
    "openai",
    "phi4_mini_json",
)
REASONING_PARSERS = (
    "deepseek_r1",
    "qwen3",
    "granite",
    "gemma4",
    "mistral",
    "glm45",
    "glm47",
    "openai_gptoss",
)
_DTYPES = {"half": "float16", "float": "float32"}
# The values of `--task`, which is what vLLM called `--runner` before.
_RUNNERS = dict.fromkeys(("embed", "embedding", "score"), "pooling")


@dataclass(frozen=True)
class Options:
    """The parsed flags. `add_flags` says what each one means."""

    model: str
    revision: str
    runner: str
    dtype: str
    quantization: str | None
    kv_cache_dtype: str
    hf_overrides: dict[str, Any]
    max_model_len: int | None
    chat_template: str | None
    default_chat_template_kwargs: dict[str, Any]
    tool_call_parser: str | None
    enable_auto_tool_choice: bool
    reasoning_parser: str | None
    generation_config: str
    override_generation_config: dict[str, Any]
    # The most images in a request. With 0, the model is served as text only, without its vision tower.
    max_images: int
    allowed_media_domains: list[str]
    max_num_seqs: int
    scheduling_policy: str
    max_num_batched_tokens: int | None
    num_gpu_blocks_override: int | None
    enable_prefix_caching: bool
    disable_hybrid_kv_cache_manager: bool
    kv_offloading_size: int | None
    enforce_eager: bool
    kernels: str
    tensor_parallel_size: int
    enable_expert_parallel: bool
    speculative_config: Speculation | None
    enable_lora: bool
    lora_modules: list[Adapter]
    max_loras: int | None
    max_lora_rank: int | None
    max_cpu_loras: int | None
    resident_overhead: int | None
    sleep_level: int
    device: list[str] | None
    gpu_memory_utilization: float | None
    enable_sleep_mode: bool
    wake_timeout: float
    host: str
    port: int
    control_port: int | None
    served_model_name: list[str] | None
    api_key: list[str] | None = field(repr=False)
    state_dir: Path
    step_timeout: float
    load_timeout: float | None
    drain_timeout: float
    max_open_requests: int
    allowed_origins: list[str]
    otlp_traces_endpoint: str | None = field(repr=False)

    @property
    def names(self) -> list[str]:
        return self.served_model_name or [self.model]

    @property
    def load_patience(self) -> float:
        """The seconds for which a load may make no progress. A machine with slow steps loads slowly too."""
        return self.load_timeout or LOAD_TIMEOUT * max(self.step_timeout / STEP_TIMEOUT, 1)


def add_flags(parser: argparse.ArgumentParser) -> None:
    flag = parser.add_argument_group("model").add_argument
    flag("model", metavar="MODEL", nargs="?", help="a hub name (org/name), an s3, gs or az URL, or a folder")
    flag("--model", dest="named_model", metavar="MODEL", help="another way to give it")
    flag("--revision", default="main", help="a branch, tag or commit")
    flag(
        "--runner",
        "--task",
        default="auto",
        type=lambda text: _RUNNERS.get(text, text),
        choices=["auto", "generate", "pooling"],
        help="pooling embeds or reranks (default: as the checkpoint says)",
    )
    dtypes = ["auto", "bfloat16", "float16", "float32"]
    flag("--dtype", default="auto", type=lambda text: _DTYPES.get(text, text), choices=dtypes)
    flag("--quantization", "-q", type=values.quantization, help="fp8 quantizes 16-bit weights as they load")
    flag("--kv-cache-dtype", default="auto", type=values.kv_dtype, help="fp8 halves KV (default: as --dtype)")
    flag(
        "--hf-overrides",
        type=values.json_object,
        default={},
        metavar="JSON",
        help="merged into its config.json",
    )
    flag(
        "--max-model-len",
        type=values.model_length,
        help="default: the model's own, lowered to fit the device",
    )

    flag = parser.add_argument_group("answers").add_argument
    flag("--chat-template", help="a Jinja file, or its text (default: the model's own)")
    flag(
        "--default-chat-template-kwargs",
        type=values.template_variables,
        default={},
        metavar="JSON",
        help="variables for the template, unless a request sets them",
    )
    flag("--tool-call-parser", choices=TOOL_CALL_PARSERS, help="default: told from the model's template")
    flag("--enable-auto-tool-choice", action="store_true", help="always on")
    flag("--reasoning-parser", choices=REASONING_PARSERS, help="default: told likewise")
    flag("--generation-config", choices=["auto", "vllm"], default="auto", help="vllm: ignore the model's own")
    flag(
        "--override-generation-config",
        type=values.sampling_defaults,
        default={},
        metavar="JSON",
        help="defaults for sampling",
    )

    add_media_flags(parser)

    flag = parser.add_argument_group("LoRA adapters").add_argument
    flag(
        "--enable-lora",
        action=argparse.BooleanOptionalAction,
        default=False,
        help="set up the slots even if no adapter is listed",
    )
    flag(
        "--lora-modules",
        nargs="+",
        action="extend",
        type=lora_module,
        default=[],
        metavar="NAME=PATH",
        help="adapters to serve, each from a folder or the hub",
    )
    flag("--max-loras", type=values.slot_count, help="different adapters in a step (default: up to 8)")
    flag("--max-lora-rank", type=values.count, help="the slots' rank (default: the highest that is listed)")
    flag(
        "--max-cpu-loras",
        type=values.count,
        help="adapters in host memory; others wait on disk (default: up to 128)",
    )

    flag = parser.add_argument_group("batching").add_argument
    flag("--max-num-seqs", type=values.count, default=128, help="sequences in a step (default: 128)")
    flag(
        "--max-num-batched-tokens",
        type=values.token_count,
        help="tokens in a step (default: 4096, on the CPU 512)",
    )
    flag(
        "--scheduling-policy",
        choices=["fcfs", "priority"],
        default="priority",
        help="the order of one key's requests; fcfs ignores their priority (default: priority)",
    )
    flag("--num-gpu-blocks-override", type=values.count, help="use at most this many KV blocks, of 16 tokens")
    flag("--enable-prefix-caching", action=argparse.BooleanOptionalAction, default=True)
    flag(
        "--disable-hybrid-kv-cache-manager",
        action=argparse.BooleanOptionalAction,
        default=False,
        help="keep all KV in layers with a sliding window",
    )
    flag(
        "--speculative-config",
        type=values.speculation,
        metavar="JSON",
        help="check several guessed tokens a step",
    )
    flag(
        "--kv-offloading-size",
        type=values.gibibytes,
        metavar="GIB",
        help="host memory to keep KV in; 0 for none (default: up to 64K tokens)",
    )
    flag(
        "--step-timeout",
        type=values.positive,
        default=STEP_TIMEOUT,
        metavar="SECONDS",
        help="when a decode step is stuck",
    )
    flag(
        "--load-timeout",
        type=values.positive,
        metavar="SECONDS",
        help="when a load that gets no further is stuck",
    )

    flag = parser.add_argument_group("device").add_argument
    flag(
        "--device",
        type=values.devices,
        action="extend",
        help="cuda:N, a GPU's UUID or cpu:SIZE, once for each rank (default: the first GPUs, else the CPU)",
    )
    flag(
        "--gpu-memory-utilization",
        type=values.share,
        help="its share when alone (default: 0.9, on the CPU 1)",
    )
    flag(
        "--tensor-parallel-size",
        "-tp",
        type=values.rank_count,
        default=1,
        help="how many devices share the model",
    )
    flag(
        "--enable-expert-parallel",
        "-ep",
        action=argparse.BooleanOptionalAction,
        default=False,
        help="give each of them whole experts",
    )
    flag(
        "--enforce-eager", action=argparse.BooleanOptionalAction, default=False, help="capture no CUDA graphs"
    )
    flag("--kernels", choices=["auto", "reference"], default="auto", help="reference: serve with plain torch")
    flag("--enable-sleep-mode", action="store_true", help="serve /sleep, /wake_up and /is_sleeping")
    flag(
        "--wake-timeout",
        type=values.positive,
        default=30.0,
        metavar="SECONDS",
        help="time to wait for memory",
    )
    flag(
        "--sleep-level", type=int, choices=[1, 2], default=1, help="weights wait in 1: host memory, 2: a file"
    )
    flag(
        "--resident-overhead",
        type=values.size,
        metavar="SIZE",
        help="replaces the estimate of a sleeper's bytes",
    )

    flag = parser.add_argument_group("server").add_argument
    flag("--host", default="127.0.0.1", help="empty for every address, IPv4 and IPv6 (default: 127.0.0.1)")
    flag("--port", type=values.port, default=8000)
    flag("--control-port", type=values.port, help="take grants from an arbiter that dials this port")
    flag("--served-model-name", nargs="+", action="extend", help="default: MODEL")
    flag(
        "--api-key",
        nargs="+",
        action="extend",
        type=values.api_key,
        help="bearer tokens (default: $VLLM_API_KEY)",
    )
    flag(
        "--allowed-origins", type=values.origins, default=[], metavar="JSON", help="for CORS (default: none)"
    )
    flag(
        "--otlp-traces-endpoint",
        type=values.endpoint,
        default=os.environ.get(ENDPOINT_VARIABLE) or None,
        metavar="URL",
        help=f"send each request's spans there, over HTTP (default: ${ENDPOINT_VARIABLE})",
    )
    flag("--max-open-requests", type=values.count, default=4096, help="more get a 429 (default: 4096)")
    state_home = Path(os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state"))  # noqa: PTH111
    flag("--state-dir", type=Path, default=state_home / "hotseat" / "engine", help="for locks and the image")
    flag(
        "--drain-timeout",
        type=values.positive,
        default=300.0,
        metavar="SECONDS",
        help="time to finish on SIGTERM",
    )
