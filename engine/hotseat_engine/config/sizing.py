"""A model's footprint under the engine's flags: for `size`, and for `serve` on the device at hand."""

import dataclasses
from functools import partial

from msgspec.structs import replace

from hotseat_engine.checkpoint.inspect import Checkpoint, inspect
from hotseat_engine.checkpoint.pooling.text_settings import TextSettings
from hotseat_engine.checkpoint.tensors import MERGE_ADVICE
from hotseat_engine.config.options import Options
from hotseat_engine.contract import DeviceKind, Footprint, ModelSize, default_host_kv, rank_memory
from hotseat_engine.errors import Unservable
from hotseat_engine.models.footprint import estimate
from hotseat_shared.linux.host_memory import available_memory, physical_memory
from hotseat_shared.sizes import format_size

# A step is not interrupted, so its length bounds how late a sleep begins.
_BATCH_TOKENS: dict[DeviceKind, int] = {"cpu": 512, "cuda": 4096}


def checkpoint_of(options: Options) -> Checkpoint:
    """Inspects the model that the flags name, divided among the ranks and with its drafter."""
    checkpoint = _inspected(options)
    if checkpoint.text:
        return _pooling(checkpoint, checkpoint.text, options)
    tower = checkpoint.spec.tower if options.max_images else None
    spec = replace(checkpoint.spec, tower=tower, trims_windows=not options.disable_hybrid_kv_cache_manager)
    return dataclasses.replace(checkpoint, spec=spec)


def _pooling(checkpoint: Checkpoint, text: TextSettings, options: Options) -> Checkpoint:
    if options.enable_lora or options.lora_modules:
        raise Unservable(
            "InvalidArguments",
            f"model {checkpoint.source.name} embeds or reranks, and adapters (--enable-lora, --lora-modules) "
            f"are only for models that generate. {MERGE_ADVICE}",
        )
    # As in vLLM, --chat-template gives a reranker the text of its pairs.
    if options.chat_template and checkpoint.spec.task == "rerank":
        text = dataclasses.replace(text, templated=True, template=options.chat_template)
    return dataclasses.replace(checkpoint, text=text)


def _inspected(options: Options) -> Checkpoint:
    read = partial(
        inspect,
        options.model,
        options.revision,
        options.dtype,
        runner=options.runner,
        ranks=options.tensor_parallel_size,
        experts=options.enable_expert_parallel,
        quantization=options.quantization,
        kv_dtype=options.kv_cache_dtype,
        overrides=options.hf_overrides,
    )
    if (speculation := options.speculative_config) is None:
        return read()
    return read(
        draft_tokens=speculation.num_speculative_tokens,
        mtp=speculation.method == "mtp",
        # vLLM also takes the model's own name here, for a prediction layer that is among its weights.
        drafter=None
        if (speculation.method, speculation.model) == ("mtp", options.model)
        else speculation.model,
        drafter_revision=speculation.revision,
    )


def model_size(checkpoint: Checkpoint, options: Options) -> ModelSize:
    cuda = _footprint(checkpoint, options, "cuda")
    return ModelSize(
        architecture=checkpoint.architecture,
        dtype=checkpoint.spec.dtype,
        revision=checkpoint.source.revision,
        cpu=_footprint(checkpoint, options, "cpu"),
        cuda=cuda,
        download_bytes=checkpoint.download_bytes,
        converted=checkpoint.converted,
        host_kv_yields=options.kv_offloading_size is None,
        kv_per_request=cuda.request_blocks(cuda.max_model_len) * cuda.block_bytes,
        task=checkpoint.spec.task,
    )


def batch_tokens(options: Options, kind: DeviceKind) -> int:
    return options.max_num_batched_tokens or max(_BATCH_TOKENS[kind], options.max_num_seqs)


def fitted(footprint: Footprint, options: Options, room: int, kind: DeviceKind) -> Footprint:
    """Lowers what the user left to its default, until the model fits this machine.

    One longest request has to fit in `room` bytes of the device, and the pool for KV in host memory.
    """
    _check_host_memory(options.kv_offloading_size or 0)
    fitting = footprint.shortened(room) if options.max_model_len is None else footprint
    if fitting.minimum > room or not fitting.max_model_len:
        raise Unservable(
            "DoesNotFit",
            f"model {options.model} needs {format_size(fitting.minimum)} on its device, and has "
            f"{format_size(room)}. Lower --max-model-len, or give it more memory.",
        )
    if options.kv_offloading_size is not None:
        return fitting
    arena = min(room, fitting.maximum)
    own = rank_memory(kind, options.sleep_level, weights=fitting.weights, arena=arena)
    # Half of what is left stays free, since other programs count on it, and so may an engine that starts now.
    left = max(available_memory() // options.tensor_parallel_size - own, 0) // 2
    return fitting.with_host_kv(min(fitting.host_kv, left))


def _check_host_memory(offloaded: int) -> None:
    """Refuses more offloaded KV than the machine has memory. The worker would meet the OOM killer instead."""
    total = physical_memory()
    if offloaded > total:
        raise Unservable(
            "InvalidArguments",
            f"--kv-offloading-size is {format_size(offloaded)}, and this machine has {format_size(total)} of "
            "memory. Lower it; its unit is GiB.",
        )


def _footprint(checkpoint: Checkpoint, options: Options, kind: DeviceKind) -> Footprint:
    footprint = estimate(
        checkpoint.spec,
        kind,
        max_model_len=_max_model_len(checkpoint, options),
        max_num_seqs=min(options.max_num_seqs, batch_tokens(options, kind)),
        max_batch_tokens=batch_tokens(options, kind),
    )
    given, ranks = options.kv_offloading_size, checkpoint.spec.shard.ranks
    pool = default_host_kv(footprint, ranks) if given is None else given // ranks
    return replace(footprint, overhead=options.resident_overhead or footprint.overhead).with_host_kv(pool)


def _max_model_len(checkpoint: Checkpoint, options: Options) -> int:
    longest, bound = checkpoint.spec.max_positions, f"that model {checkpoint.source.name} was made for"
    if (blocks := options.num_gpu_blocks_override) and not checkpoint.text:
        whole = estimate(checkpoint.spec, "cpu", max_model_len=longest, max_num_seqs=1, max_batch_tokens=1)
        if not (fitting := whole.longest_in(blocks)):
            state, least = whole.request_blocks(0), whole.request_blocks(1)
            need = f"recurrent state takes {state}" if state else f"first token takes {least}"
            raise Unservable(
                "InvalidArguments",
                f"--num-gpu-blocks-override is {blocks}, and one request's {need}. Raise it.",
            )
        if fitting < longest:
            longest, bound = fitting, "that --num-gpu-blocks-override holds"
    if options.max_model_len is not None and options.max_model_len > longest:
        raise Unservable(
            "InvalidArguments",
            f"maxModelLen (--max-model-len) is {options.max_model_len}, "
            f"more than the {longest} tokens {bound}",
        )
    return options.max_model_len or (checkpoint.text.max_length if checkpoint.text else longest)
