"""The encoders: BERT, those that differ from it in names and positions, and ModernBERT.

Each spec comes with the head of the family's sequence classifier. An embedder has its own in that place.
"""

from collections.abc import Callable
from typing import Any

from msgspec.structs import replace

from hotseat_engine.errors import Unservable
from hotseat_engine.models.activations import nonlinearity
from hotseat_engine.models.encoders.spec import Encoder, EncoderLayer, EncoderNames
from hotseat_engine.models.heads.spec import LayerNorm, Mode, Pooler, Projection, Stage
from hotseat_engine.models.rope import rope_from
from hotseat_engine.models.scope import Naming
from hotseat_engine.models.spec import ModelSpec
from hotseat_engine.models.tensors import DType

# These are old checkpoints' counters, and the heads of other tasks.
_UNREAD = (
    r".*\.(position|token_type)_ids",
    r"(\w+\.)?pooler\..*",
    r"(cls|lm_head|head|decoder|vocab_\w+|(pre_)?classifier|qa_outputs)\..*",
)
_BERT = EncoderNames(
    embedding_norm="embeddings.LayerNorm",
    positions="embeddings.position_embeddings",
    token_types="embeddings.token_type_embeddings",
    qkv=("attention.self.query", "attention.self.key", "attention.self.value"),
    out="attention.output.dense",
    attention_norm="attention.output.LayerNorm",
    up="intermediate.dense",
    down="output.dense",
    mlp_norm="output.LayerNorm",
)
_MPNET = replace(
    _BERT,
    distance_biases="encoder.relative_attention_bias",
    qkv=("attention.attn.q", "attention.attn.k", "attention.attn.v"),
    out="attention.attn.o",
    attention_norm="attention.LayerNorm",
)
# From this distance on, MPNet's bias no longer changes.
_MPNET_REACH = 91
_DISTILBERT = replace(
    _BERT,
    qkv=("attention.q_lin", "attention.k_lin", "attention.v_lin"),
    out="attention.out_lin",
    attention_norm="sa_layer_norm",
    up="ffn.lin1",
    down="ffn.lin2",
    mlp_norm="output_layer_norm",
)
_MODERNBERT = EncoderNames(
    embedding_norm="embeddings.norm",
    qkv=("attn.Wqkv",),
    out="attn.Wo",
    attention_norm="attn_norm",
    up="mlp.Wi",
    down="mlp.Wo",
    mlp_norm="mlp_norm",
)


def bert(config: Any, dtype: DType) -> ModelSpec:
    head = _classifier(config, "bert.pooler.dense", "classifier")
    return _model(config, dtype, _encoder(config), _naming("bert."), config.layer_norm_eps, head)


def roberta(config: Any, dtype: DType) -> ModelSpec:
    encoder = replace(_encoder(config), padding=int(config.pad_token_id))
    head = _classifier(config, "classifier.dense", "classifier.out_proj")
    return _model(config, dtype, encoder, _naming("roberta."), config.layer_norm_eps, head)


def mpnet(config: Any, dtype: DType) -> ModelSpec:
    encoder = replace(
        _encoder(config),
        names=_MPNET,
        token_types=0,
        padding=1,
        buckets=config.relative_attention_num_buckets,
        distance_buckets=tuple(map(_bucket, range(-_MPNET_REACH, _MPNET_REACH + 1))),
    )
    if encoder.buckets < 32:
        raise ValueError(f"relative_attention_num_buckets is {encoder.buckets}, and MPNet uses 32")
    head = _classifier(config, "classifier.dense", "classifier.out_proj")
    return _model(config, dtype, encoder, _naming("mpnet."), config.layer_norm_eps, head)


def distilbert(config: Any, dtype: DType) -> ModelSpec:
    encoder = Encoder(
        names=_DISTILBERT,
        layers=(EncoderLayer(),) * config.n_layers,
        heads=config.n_heads,
        inner=config.hidden_dim,
        activation=nonlinearity(config.activation),
        positions=config.max_position_embeddings,
    )
    dense, last = _classifier(config, "pre_classifier", "classifier")
    naming = replace(_naming("distilbert."), layers="transformer.layer")
    return _model(config, dtype, encoder, naming, 1e-12, (replace(dense, activation="relu"), last))


def modernbert(config: Any, dtype: DType) -> ModelSpec:
    hidden = config.hidden_size
    layers = (
        EncoderLayer(
            rope_from(config.rope_parameters[kind], hidden // config.num_attention_heads),
            window=config.local_attention // 2 + 1 if kind == "sliding_attention" else 0,
        )
        for kind in config.layer_types
    )
    encoder = Encoder(
        names=_MODERNBERT,
        layers=tuple(layers),
        heads=config.num_attention_heads,
        inner=config.intermediate_size,
        activation=nonlinearity(config.hidden_activation),
        pre_norm=True,
        gated=True,
        attention_bias=config.attention_bias,
        mlp_bias=config.mlp_bias,
        norm_bias=config.norm_bias,
    )
    head = (
        Projection(
            "head.dense", hidden, hidden, config.classifier_bias, nonlinearity(config.classifier_activation)
        ),
        LayerNorm("head.norm", hidden, config.norm_eps, config.norm_bias),
        Projection("classifier", hidden, 1),
    )
    naming = replace(
        _naming("model."),
        layers="layers",
        norm="final_norm",
        embedding="model.embeddings.tok_embeddings.weight",
    )
    return _model(config, dtype, encoder, naming, config.norm_eps, head, config.classifier_pooling)


ENCODERS: dict[str, Callable[[Any, DType], ModelSpec]] = {
    "bert": bert,
    "roberta": roberta,
    "xlm-roberta": roberta,
    "camembert": roberta,
    "mpnet": mpnet,
    "distilbert": distilbert,
    "modernbert": modernbert,
}


def _encoder(config: Any) -> Encoder:
    if (kind := getattr(config, "position_embedding_type", None)) not in (None, "absolute"):
        raise Unservable(
            "UnsupportedArchitecture", f"position_embedding_type {kind} is not supported; absolute is"
        )
    if getattr(config, "is_decoder", False):
        raise Unservable(
            "UnsupportedArchitecture", "is_decoder is set, and this family runs only as an encoder"
        )
    return Encoder(
        names=_BERT,
        layers=(EncoderLayer(),) * config.num_hidden_layers,
        heads=config.num_attention_heads,
        inner=config.intermediate_size,
        activation=nonlinearity(config.hidden_act),
        positions=config.max_position_embeddings,
        token_types=getattr(config, "type_vocab_size", 0),
    )


def _bucket(distance: int) -> int:
    """Each side has 16 buckets: one for each of the 8 nearest distances, and then two for each doubling."""
    bucket = abs(distance) if abs(distance) < 8 else 7 + (distance**2 // 64).bit_length()
    return bucket + 16 * (distance > 0)


def _classifier(config: Any, dense: str, last: str) -> tuple[Projection, Projection]:
    hidden = config.hidden_size
    return Projection(dense, hidden, hidden, activation="tanh"), Projection(last, hidden, 1)


def _naming(prefix: str) -> Naming:
    embedding = f"{prefix}embeddings.word_embeddings.weight"
    return Naming(
        prefix=prefix, layers="encoder.layer", norm="", embedding=embedding, head="", unread=_UNREAD
    )


def _model(
    config: Any,
    dtype: DType,
    encoder: Encoder,
    naming: Naming,
    norm_eps: float,
    head: tuple[Stage, ...],
    mode: Mode = "cls",
) -> ModelSpec:
    if config.hidden_size % encoder.heads:
        raise ValueError(f"{encoder.heads} heads do not divide a hidden size of {config.hidden_size}")
    return ModelSpec(
        dtype=dtype,
        vocab_size=config.vocab_size,
        hidden_size=config.hidden_size,
        norm_eps=norm_eps,
        tied_embeddings=False,
        naming=naming,
        layers=(),
        max_positions=config.max_position_embeddings
        - (0 if encoder.padding is None else encoder.padding + 1),
        encoder=encoder,
        pooler=Pooler(task="rerank", modes=(mode,), stages=head),
    )
