"""Reads the files in which sentence-transformers describes a model: its stages, its prompts and its length.

Each file is decoded into a struct, so a value of the wrong type is refused by name. A stage or a setting that
would change the result, and that the engine lacks, is refused too.
"""

from typing import Annotated, Any, TypeVar

import msgspec

from hotseat_engine.checkpoint.files import read_json
from hotseat_engine.checkpoint.sources.interface import Source
from hotseat_engine.errors import Unservable
from hotseat_engine.models.heads.spec import Function, LayerNorm, Mode, Normalize, Projection, Stage

MODULES = "modules.json"
_MODEL = "config_sentence_transformers.json"
_TRANSFORMER = tuple(
    f"sentence_{name}_config.json" for name in ("bert", "roberta", "distilbert", "camembert", "xlm-roberta")
)
_TYPES = ("SentenceTransformer", "CrossEncoder")
# The old spelling has a flag for each mode. Their results are joined in this order.
_FLAGS: dict[str, Mode] = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
# The classes of torch.nn.
_FUNCTIONS: dict[str, Function] = {
    "Identity": "identity",
    "Tanh": "tanh",
    "Sigmoid": "sigmoid",
    "ReLU": "relu",
    "GELU": "exact_gelu",
    "SiLU": "silu",
}
_Count = Annotated[int, msgspec.Meta(gt=0)]
_Struct = TypeVar("_Struct")


class _Module(msgspec.Struct):
    path: str
    type: str


class ModelSettings(msgspec.Struct, frozen=True):
    """config_sentence_transformers.json"""

    model_type: str = "SentenceTransformer"
    prompts: dict[str, str | None] | None = None
    default_prompt_name: str | None = None
    activation_fn: str | None = None
    truncate_dim: _Count | None = None


class TransformerSettings(msgspec.Struct, frozen=True):
    """sentence_bert_config.json"""

    max_seq_length: _Count | None = None
    do_lower_case: bool | None = None
    # An entry `message` means that inputs go through the chat template. Older files have no entries.
    modality_config: dict[str, dict[str, Any]] | None = None
    processing_kwargs: dict[str, dict[str, Any]] = {}


class _Pooling(msgspec.Struct):
    pooling_mode: Mode | Annotated[tuple[Mode, ...], msgspec.Meta(min_length=1)] | None = None
    include_prompt: bool = True


class _Dense(msgspec.Struct):
    in_features: _Count
    out_features: _Count
    bias: bool = True
    activation_function: str = "Tanh"
    use_residual: bool = False
    module_input_name: str = "sentence_embedding"


class _LayerNorm(msgspec.Struct):
    dimension: _Count


class LogitScore(msgspec.Struct, frozen=True):
    true_token_id: int
    false_token_id: int | None = None


class Modules(msgspec.Struct, frozen=True):
    """What those files say. A checkpoint without them has the defaults."""

    model: ModelSettings = ModelSettings()
    transformer: TransformerSettings = TransformerSettings()
    # It is empty if there is no Pooling stage.
    modes: tuple[Mode, ...] = ()
    include_prompt: bool = True
    stages: tuple[Stage, ...] = ()
    logit_score: LogitScore | None = None
    # The files that were read, and those that hold the stages' weights.
    files: tuple[str, ...] = ()
    weight_files: tuple[str, ...] = ()


def modules_of(source: Source) -> Modules:
    if MODULES not in source.files:
        return Modules()
    files, weight_files = [MODULES], []

    def read(file: str, kind: type[_Struct]) -> _Struct:
        files.append(file)
        return _decoded(source, file, kind)

    model = read(_MODEL, ModelSettings) if _MODEL in source.files else ModelSettings()
    own = next(filter(source.files.__contains__, _TRANSFORMER), None)
    transformer = read(own, TransformerSettings) if own else TransformerSettings()
    modes: tuple[Mode, ...] = ()
    include_prompt, logit_score = True, None
    stages: list[Stage] = []
    for index, module in enumerate(_decoded(source, MODULES, list[_Module])):
        # The classes' import paths have moved between versions, and their names have not.
        kind, config = module.type.rpartition(".")[2], f"{module.path}/config.json"
        if (index, kind, module.path.strip("./")) == (0, "Transformer", "") or kind == "Dropout":
            continue
        if (index, kind) == (1, "Pooling"):
            pooling = read(config, _Pooling)
            modes, include_prompt = _modes(pooling, read_json(source, config)), pooling.include_prompt
        elif (index, kind) == (1, "LogitScore"):
            logit_score = read(config, LogitScore)
        elif modes and kind == "Normalize":
            stages.append(Normalize())
        elif modes and kind == "Dense":
            stages.append(_projection(source, module.path, read(config, _Dense)))
            weight_files.append(_weights(source, module.path))
        elif modes and kind == "LayerNorm":
            stages.append(LayerNorm(f"{module.path}/norm", read(config, _LayerNorm).dimension, 1e-5))
            weight_files.append(_weights(source, module.path))
        else:
            raise _unsupported(
                source,
                f"the stage {module.type:.100} at place {index} of {MODULES}. Supported: a Transformer in "
                "the model's own folder, followed by LogitScore, or by Pooling and any of Dense, LayerNorm "
                "and Normalize",
            )
    if model.model_type not in _TYPES:
        raise _unsupported(
            source,
            f"the model_type {model.model_type:.100} in {_MODEL}. Supported: {', '.join(_TYPES)}",
        )
    return Modules(
        model,
        transformer,
        modes,
        include_prompt,
        tuple(stages),
        logit_score,
        tuple(files),
        tuple(weight_files),
    )


def function_of(source: Source, name: str) -> Function:
    """The activation that a file names by its class, such as `torch.nn.modules.linear.Identity`."""
    if (function := _FUNCTIONS.get(name.rpartition(".")[2])) is None:
        raise _unsupported(source, f"the activation {name:.100}. Supported: {', '.join(_FUNCTIONS)}")
    return function


def _modes(pooling: _Pooling, fields: dict[str, Any]) -> tuple[Mode, ...]:
    if pooling.pooling_mode is None:
        return tuple(mode for flag, mode in _FLAGS.items() if fields.get(flag)) or ("mean",)
    return pooling.pooling_mode if isinstance(pooling.pooling_mode, tuple) else (pooling.pooling_mode,)


def _projection(source: Source, folder: str, dense: _Dense) -> Projection:
    if dense.use_residual:
        raise _unsupported(source, f"use_residual in {folder}/config.json")
    if dense.module_input_name != "sentence_embedding":
        raise _unsupported(source, f"a stage in {folder} that reads {dense.module_input_name:.100}")
    activation = function_of(source, dense.activation_function)
    return Projection(f"{folder}/linear", dense.in_features, dense.out_features, dense.bias, activation)


def _weights(source: Source, folder: str) -> str:
    if (file := f"{folder}/model.safetensors") not in source.files:
        raise Unservable(
            "InvalidModel",
            f"model {source.name} has no {file}, and safetensors is the only format read. Save the model "
            "again with a recent sentence-transformers.",
        )
    return file


def _decoded(source: Source, file: str, kind: type[_Struct]) -> _Struct:
    if file not in source.files:
        raise Unservable("InvalidModel", f"model {source.name} has no {file}, which its {MODULES} calls for")
    try:
        return msgspec.json.decode(source.path(file).read_bytes(), type=kind)
    except ValueError as error:
        raise Unservable("InvalidModel", f"{file} of model {source.name} is invalid: {error}") from error


def _unsupported(source: Source, what: str) -> Unservable:
    return Unservable("UnsupportedArchitecture", f"model {source.name} has {what}.")
