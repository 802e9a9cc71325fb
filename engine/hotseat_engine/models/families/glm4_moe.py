"""GLM 4.5 to 4.7: dense layers first, and then experts with sigmoid routing beside a shared MLP."""

from typing import Any

from msgspec.structs import replace

from hotseat_engine.models.families.llama import MLP, NAMING, NORMS, attention, model
from hotseat_engine.models.families.qwen import EXPERTS
from hotseat_engine.models.feed_forward.spec import Experts, Mlp, MlpNames, SigmoidRouting
from hotseat_engine.models.spec import ModelSpec, Mtp
from hotseat_engine.models.stack.spec import PreNorm
from hotseat_engine.models.tensors import DType

_SHARED_EXPERTS = MlpNames(
    gate_up=("mlp.shared_experts.gate_proj", "mlp.shared_experts.up_proj"),
    down="mlp.shared_experts.down_proj",
)


def glm4_moe(config: Any, dtype: DType) -> ModelSpec:
    count = config.num_hidden_layers
    layers = [_layer(config, sparse=index >= config.first_k_dense_replace) for index in range(count)]
    # The layers for multi-token prediction are numbered on from the model's own.
    unread = tuple(rf"model\.layers\.{count + index}\..*" for index in range(config.num_mtp_layers or 0))
    return model(config, dtype, layers, replace(NAMING, unread=unread))


def glm4_moe_mtp(config: Any, dtype: DType) -> ModelSpec:
    """The first layer for multi-token prediction. Its copies of the embedding and the head are not read."""
    index = config.num_hidden_layers
    own = f"layers.{index}"
    naming = replace(
        NAMING,
        first_layer=index,
        norm=f"{own}.shared_head.norm",
        unread=(rf"(?!model\.layers\.{index}\.).*", r".*\.(embed_tokens|shared_head\.head)\..*"),
    )
    link = Mtp(embedding_norm=f"{own}.enorm", state_norm=f"{own}.hnorm", entry=f"{own}.eh_proj")
    return model(config, dtype, [_layer(config, sparse=True)], naming, link=link)


def _layer(config: Any, *, sparse: bool) -> PreNorm:
    mixer = attention(config, qk_norm=config.use_qk_norm, out_bias=False)
    if not sparse:
        return PreNorm(NORMS, mixer, Mlp(MLP, config.intermediate_size))
    experts = Experts(
        names=EXPERTS,
        count=config.n_routed_experts,
        top_k=config.num_experts_per_tok,
        inner=config.moe_intermediate_size,
        normalized=config.norm_topk_prob,
        sigmoid=SigmoidRouting(
            correction="mlp.gate.e_score_correction_bias",
            groups=config.n_group,
            top_groups=config.topk_group,
            scale=float(config.routed_scaling_factor),
        ),
    )
    shared = config.n_shared_experts * config.moe_intermediate_size
    return PreNorm(NORMS, mixer, Mlp(_SHARED_EXPERTS, shared) if shared else None, experts)
