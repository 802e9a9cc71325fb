"""Does everything that comes before the first grant: finds the devices, and fetches and sizes the model.

It blocks, so the replica runs it in a thread.
"""

import dataclasses
import hashlib
import json
import logging
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import replace

from hotseat_engine.checkpoint.inspect import Checkpoint
from hotseat_engine.checkpoint.pooling.text_settings import TextSettings
from hotseat_engine.config.options import Options
from hotseat_engine.config.sizing import batch_tokens, checkpoint_of, fitted, model_size
from hotseat_engine.config.text_only import tower_if_room
from hotseat_engine.contract import FAST_CAPABILITY, Problem
from hotseat_engine.errors import Unservable
from hotseat_engine.front.chat.format import ChatFormat
from hotseat_engine.front.device import Device, find_devices, room
from hotseat_engine.front.media.processors import ImageProcessor, image_processor_of, preferred_template
from hotseat_engine.front.model_files import overwritten
from hotseat_engine.front.requests.defaults import Defaults, defaults_of
from hotseat_engine.front.state_dir import kernel_cache
from hotseat_engine.front.tokenizer import Tokenizer
from hotseat_engine.ipc.vocabulary import Vocabulary, write_vocabulary
from hotseat_engine.ipc.worker_setup import WorkerSetup
from hotseat_shared.linux.memory_file import memory_file
from hotseat_shared.sizes import format_size

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Prepared:
    """What the front knows of its model before any worker starts."""

    # There is one setup, and one device, for each rank.
    setups: list[WorkerSetup]
    tokenizer: Tokenizer
    chat_format: ChatFormat
    defaults: Defaults
    end_tokens: frozenset[int]
    # A digest of the weights, which is the same on every replica that has them.
    identity: str
    devices: list[Device]
    # Why the model will be served worse on these devices than the options asked for, or has changed.
    problem: Problem | None
    # How a model that embeds or reranks takes its texts.
    text: TextSettings | None
    # What prepares the model's images, or why it takes none.
    image_processor: ImageProcessor | str

    @property
    def setup(self) -> WorkerSetup:
        """Rank 0's setup, for reading what is the same on every rank."""
        return self.setups[0]

    @property
    def image_fds(self) -> list[int]:
        """The files for every rank's weight image, which workers must inherit."""
        return [descriptor for setup in self.setups for descriptor in setup.image_fds]


def prepare(options: Options, image_fds: list[int], progress: Callable[[str], None]) -> Prepared:
    devices = find_devices(options.device, options.tensor_parallel_size, options.load_patience)
    kind = devices[0].kind
    largest = room(devices, options.gpu_memory_utilization if options.control_port is None else 1.0)
    checkpoint = checkpoint_of(options)
    old_gpu = next((each for each in devices if each.capability and each.capability < FAST_CAPABILITY), None)
    checkpoint, problem = _for_old_gpu(old_gpu, checkpoint, options) if old_gpu else (checkpoint, None)
    checkpoint, text_only = tower_if_room(checkpoint, options, largest, kind)
    problem = problem or text_only
    wanted = model_size(checkpoint, options).on(kind)
    footprint = fitted(wanted, options, largest, kind)
    if footprint.max_model_len < wanted.max_model_len:
        log.warning("lowered the longest request to %d tokens, to fit the device", footprint.max_model_len)
    names = ", ".join(device.name for device in devices)
    log.info("%s in %s on %s (%s)", options.model, checkpoint.spec.dtype, names, format_size(largest))

    folder, weight_files = _download(checkpoint, progress)
    text, defaults = checkpoint.text, defaults_of(checkpoint, options)
    template = text.template if text else options.chat_template or preferred_template(checkpoint, folder)
    tokenizer = Tokenizer(folder, template, text)
    chat_format = ChatFormat.of(
        tokenizer, options.tool_call_parser, options.reasoning_parser, options.default_chat_template_kwargs
    )
    image_processor = image_processor_of(checkpoint, folder, tokenizer)
    if isinstance(image_processor, ImageProcessor):
        chat_format = chat_format.with_images(image_processor.marker)
    ends = checkpoint.end_tokens | chat_format.end_tokens
    size = checkpoint.spec.vocab_size
    vocabulary = Vocabulary(tokenizer.serialized(), size, sorted(token for token in ends if token < size))
    setup = WorkerSetup(
        spec=checkpoint.spec,
        weight_files=weight_files,
        drafter_files=_download(checkpoint.drafter, progress)[1] if checkpoint.drafter else [],
        device=devices[0].name,
        footprint=footprint,
        largest_grant=largest,
        max_batch_tokens=batch_tokens(options, kind),
        max_blocks=options.num_gpu_blocks_override,
        prefix_caching=options.enable_prefix_caching,
        enforce_eager=options.enforce_eager,
        reference_kernels=options.kernels == "reference" or old_gpu is not None,
        sleep_level=options.sleep_level,
        kernel_cache=str(kernel_cache(options.state_dir)),
        spare_kernel_cache=str(options.state_dir.absolute() / "spare-kernels"),
        vocabulary_fd=write_vocabulary(vocabulary),
        speculation=options.speculative_config,
    )
    setups = [
        replace(
            setup,
            spec=setup.spec.for_rank(rank),
            device=device.name,
            image_fd=image_fd,
            memory_fd=memory_file("hotseat-image") if kind == "cuda" else None,
            near_cpus=device.near_cpus,
        )
        for rank, (device, image_fd) in enumerate(zip(devices, image_fds, strict=True))
    ]
    # The operator pins a revision, but a plain folder has none. An engine alone is restarted on purpose.
    if options.control_port is not None and checkpoint.source.revision is None:
        problem = overwritten(options.state_dir, folder, checkpoint.files) or problem
    identifying = [*setup.weight_files, *(str(folder / file) for file in checkpoint.module_files)]
    return Prepared(
        setups,
        tokenizer,
        chat_format,
        defaults,
        ends,
        _identity(identifying, options, checkpoint.quantized_at_load),
        devices,
        problem,
        text,
        image_processor,
    )


def _for_old_gpu(gpu: Device, checkpoint: Checkpoint, options: Options) -> tuple[Checkpoint, Problem | None]:
    """The model as a GPU without bfloat16 serves it, and what is worse about that than was asked for.

    In bfloat16, torch's attention would there hold every score in float32, far beyond the footprint.
    """
    asked, old = checkpoint.spec.dtype, f"{gpu.name} is sm_{gpu.capability}"
    dtype = "float16" if asked == "bfloat16" else asked
    if dtype == "float16" and checkpoint.architecture.startswith("gemma"):
        raise Unservable(
            "UnsupportedGPU",
            f"{old}, which has no bfloat16, and model {options.model} is a Gemma, whose activations overflow "
            f"float16. Set dtype to float32, or use a GPU from sm_{FAST_CAPABILITY} on.",
        )
    if dtype != asked:
        checkpoint = checkpoint_of(dataclasses.replace(options, dtype=dtype))
    elif options.kernels == "reference":
        return checkpoint, None
    problem = Problem(
        "OldGPU",
        f"serving in {dtype} on the reference kernels, since {old}, and bfloat16 and the Triton kernels need "
        f"sm_{FAST_CAPABILITY}. To accept that, set dtype to {dtype} and pass --kernels reference.",
    )
    log.warning("%s", problem.message)
    return checkpoint, problem


def _download(checkpoint: Checkpoint, progress: Callable[[str], None]) -> tuple[Path, list[str]]:
    """Returns the checkpoint's folder and its weight files."""
    folder = checkpoint.download(
        lambda done, total: progress(f"downloading, {format_size(done)} of {format_size(total)}")
    )
    return folder, [str(folder / file) for file in checkpoint.weight_files]


def _identity(files: list[str], options: Options, quantized_at_load: str | None) -> str:
    """Hashes samples of the files, because a folder's name says nothing about what it holds now."""
    digest = hashlib.blake2b()
    # These flags change answers too. Without them, the digest is that of earlier releases.
    if options.hf_overrides:
        digest.update(json.dumps(options.hf_overrides, sort_keys=True).encode())
    if options.kv_cache_dtype == "fp8":
        digest.update(b"fp8 KV")
    if quantized_at_load:
        digest.update(f"{quantized_at_load} weights".encode())
    for path in map(Path, files):
        size = path.stat().st_size
        with path.open("rb", buffering=0) as file:
            for offset in range(0, size, size // 32 + 1):
                digest.update(os.pread(file.fileno(), 256, offset))
    return digest.hexdigest()
