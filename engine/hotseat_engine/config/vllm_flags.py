"""vLLM's flags that the engine lacks: those that it can ignore, and what to use in place of the rest."""

import argparse
import difflib
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

_ONE_WAY = "use --tensor-parallel-size over the GPUs of one machine, or run more engines"
_OWN_TOKENIZER = "put the tokenizer's files in the model's folder"
_LOGS = "the log has one line for each request, with its id, status and time, and never its text"

# Advice for a refused flag, by a pattern for the start of its name.
_INSTEAD = {
    "--download-dir": "set HF_HOME",
    "--hf-token": "set HF_TOKEN, or hfTokenSecretRef in a ModelDeployment",
    "--kv-transfer-config": "use --kv-offloading-size GIB, which keeps KV in host memory",
    "--kv-offloading-backend": "leave it out; --kv-offloading-size is enough",
    "--kv-cache-memory": "use --gpu-memory-utilization or --num-gpu-blocks-override",
    "--cpu-offload": "leave it out; the weights of a model that is awake must fit its device",
    "--enable-eplb|--eplb-|--all2all-": "leave it out; experts stay on the rank that loads them",
    "--speculative-|--num-speculative-|--ngram-": "give --speculative-config one JSON object",
    "--no-enable-chunked-prefill": "raise --max-num-batched-tokens to the longest prompt",
    "--lora-extra-vocab|--default-mm-loras": "merge the adapter into the model, and serve that",
    "--rope-": """use --hf-overrides, as in '{"rope_scaling": {"rope_type": "yarn", "factor": 4}}'""",
    "--calculate-kv-scales": "leave it out; KV in fp8 takes the checkpoint's scales, or else none",
    "--tokenizer|--skip-tokenizer-init": _OWN_TOKENIZER,
    "--compilation-config|-cc|-O|--(max-)?cuda-?graph": "leave it out; --enforce-eager turns CUDA graphs off",
    "--allowed-local-media": "leave it out, and send files as data: URLs; local paths are never read",
    "--mm-|--media-io-": "leave it out; images are prepared as the model's preprocessor_config.json says",
    "--convert": "leave it out; the task comes from the checkpoint, or from --runner pooling",
    "--allowed-(methods|headers)|--allow-credentials": "leave it out; --allowed-origins is enough for CORS",
    "--ssl-|--root-path|--allow(ed)?-|--middleware|--uds": "put a reverse proxy in front of the engine",
    "--data-parallel-|--distributed-|--nnodes": _ONE_WAY,
    "--config$": "give its settings as flags, or write a ModelDeployment",
}


@dataclass(frozen=True)
class _Ignored:
    """A flag that changes nothing here, and why."""

    why: str
    # A pattern for the values that change nothing. It is None for a flag that takes no value.
    values: str | None = None
    # What to do about any other value.
    otherwise: str = ""


_IGNORED = {
    "--disable-log-requests --no-enable-log-requests --enable-log-requests": _Ignored(_LOGS),
    "--disable-uvicorn-access-log": _Ignored(_LOGS),
    "--uvicorn-log-level --max-log-len": _Ignored(_LOGS, ".*"),
    "--disable-log-stats": _Ignored("counts are on /metrics, and never in the log"),
    "--trust-remote-code --no-trust-remote-code": _Ignored("a model's own code never runs"),
    "--enable-chunked-prefill": _Ignored("prefill is always chunked, by --max-num-batched-tokens"),
    "--enable-prompt-tokens-details": _Ignored("usage always has them"),
    "--disable-custom-all-reduce": _Ignored("ranks always use NCCL's"),
    "--disable-frontend-multiprocessing --async-scheduling --no-async-scheduling": _Ignored(
        "it tunes a part of vLLM that the engine does not have"
    ),
    "--fully-sharded-loras --no-fully-sharded-loras": _Ignored(
        "ranks divide an adapter as they do its layer"
    ),
    "--lora-dtype": _Ignored(
        "adapters have the model's dtype", "auto", "leave it out; adapters have the model's dtype"
    ),
    "--seed": _Ignored("each request has its own seed; send one for an answer that repeats", r"-?\d+"),
    "--swap-space": _Ignored("--kv-offloading-size GIB sizes the host memory for KV", r"\d*\.?\d+"),
    "--max-seq-len-to-capture": _Ignored("CUDA graphs serve every length", r"\d+"),
    "--block-size": _Ignored("blocks hold 16 tokens", "16", "leave it out; blocks hold 16 tokens"),
    "--pipeline-parallel-size -pp --data-parallel-size -dp": _Ignored("it is 1", "1", _ONE_WAY),
    "--distributed-executor-backend": _Ignored("ranks are the engine's children", "mp|uni", _ONE_WAY),
    "--load-format": _Ignored("weights are safetensors", "auto|safetensors", "use the safetensors release"),
    "--tokenizer-mode": _Ignored("the model's own tokenizer is used", "auto|hf|mistral", _OWN_TOKENIZER),
    "--limit-mm-per-prompt.video --limit-mm-per-prompt.audio": _Ignored(
        "video and sound are refused", r"\d+"
    ),
    "--cpu-offload-gb": _Ignored("it is 0", r"0+(\.0*)?", _INSTEAD["--cpu-offload"]),
    "--guided-decoding-backend": _Ignored("grammars are always llguidance's", ".*"),
}


class _Ignore(argparse.Action):
    def __call__(
        self, parser: argparse.ArgumentParser, parsed: argparse.Namespace, value: Any, flag: str | None = None
    ) -> None:
        ignored: _Ignored = self.const
        if ignored.values and not re.fullmatch(ignored.values, value):
            parser.error(f"{flag} {value} is not supported: {ignored.otherwise or 'it is not a number'}")
        parsed.notes = [*parsed.notes, f"{flag} has no effect: {ignored.why}"]


def add_ignored_flags(parser: argparse.ArgumentParser) -> None:
    """Adds the flags that the engine ignores. Each one that is given adds a line to `notes`."""
    for flags, ignored in _IGNORED.items():
        settings: dict[str, Any] = {"nargs": None if ignored.values else 0, "const": ignored, "default": []}
        parser.add_argument(*flags.split(), action=_Ignore, dest="notes", help=argparse.SUPPRESS, **settings)


def refusal(flag: str, known: Iterable[str]) -> str:
    """Says what to do about a flag that is not among the known ones."""
    advice = [advice for start, advice in _INSTEAD.items() if re.match(start, flag)][:1]
    names = {each.lstrip("-"): each for each in known}
    # A flag that vLLM has was probably meant, unless one of ours is very like it.
    close = difflib.get_close_matches(flag.lstrip("-").lower(), names, n=1, cutoff=0.85 if advice else 0.6)
    advice += [f"did you mean {names[name]}?" for name in close]
    return f"{flag} is not supported: {'; or '.join(advice) or 'leave it out, or see --help for the flags'}"
