"""What differs between the families of transformers models. A name is a path from the layer."""

from typing import NamedTuple


class Branch(NamedTuple):
    """norm_before, projections, (attention or activation), output, dropout, then norm_after and the residual."""

    projections: tuple[str, ...]
    output: str
    norm_before: str | None = None
    norm_after: str | None = None
    dropout: str | None = None


class Family(NamedTuple):
    model: str  # the class that makes the masks
    layer: str
    attention: Branch  # with one projection, it yields q, k and v side by side
    mlp: Branch  # with two, the first is a gate
    attention_module: str = "self_attn"
    activation: str = "mlp.act_fn"
    attention_dropout: str = "self_attn.attention_dropout"  # a probability or a module
    head_dim: str = "self_attn.head_dim"
    qk_norms: tuple[str, ...] = ()
    qk_across_heads: bool = False
    rms_norm: str | None = None  # the family's own class, if it does not use torch.nn.LayerNorm
    rms_eps: str = "variance_epsilon"
    weight_offset: float = 0.0
    norm_before_residual: bool = False  # for norm_after
    unsupported: tuple[str, ...] = ()  # settings of the config


_ATTENTION = Branch(("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"), "self_attn.o_proj")
_MLP = Branch(("mlp.gate_proj", "mlp.up_proj"), "mlp.down_proj")
_QK_NORMS = ("self_attn.q_norm", "self_attn.k_norm")
_LLAMA = Family(
    "LlamaModel",
    "LlamaDecoderLayer",
    _ATTENTION._replace(norm_before="input_layernorm"),
    _MLP._replace(norm_before="post_attention_layernorm"),
    rms_norm="LlamaRMSNorm",
)

FAMILIES = {
    "Qwen3": _LLAMA._replace(
        model="Qwen3Model", layer="Qwen3DecoderLayer", qk_norms=_QK_NORMS, rms_norm="Qwen3RMSNorm"
    ),
    "Gemma 3": Family(
        "Gemma3TextModel",
        "Gemma3DecoderLayer",
        _ATTENTION._replace(norm_before="input_layernorm", norm_after="post_attention_layernorm"),
        _MLP._replace(norm_before="pre_feedforward_layernorm", norm_after="post_feedforward_layernorm"),
        qk_norms=_QK_NORMS,
        rms_norm="Gemma3RMSNorm",
        rms_eps="eps",
        weight_offset=1.0,
        norm_before_residual=True,
        unsupported=("use_bidirectional_attention",),
    ),
    "OLMo 2": Family(
        "Olmo2Model",
        "Olmo2DecoderLayer",
        _ATTENTION._replace(norm_after="post_attention_layernorm"),
        _MLP._replace(norm_after="post_feedforward_layernorm"),
        qk_norms=_QK_NORMS,
        qk_across_heads=True,
        rms_norm="Olmo2RMSNorm",
        norm_before_residual=True,
    ),
    "Llama": _LLAMA,
    "BERT": Family(
        "BertModel",
        "BertLayer",
        Branch(
            ("attention.self.query", "attention.self.key", "attention.self.value"),
            "attention.output.dense",
            norm_after="attention.output.LayerNorm",
            dropout="attention.output.dropout",
        ),
        Branch(("intermediate.dense",), "output.dense", norm_after="output.LayerNorm", dropout="output.dropout"),
        attention_module="attention.self",
        activation="intermediate.intermediate_act_fn",
        attention_dropout="attention.self.dropout",
        head_dim="attention.self.attention_head_size",
        unsupported=("chunk_size_feed_forward", "add_cross_attention"),
    ),
    "ViT": Family(
        "ViTModel",
        "ViTLayer",
        Branch(
            ("attention.q_proj", "attention.k_proj", "attention.v_proj"),
            "attention.o_proj",
            norm_before="layernorm_before",
            dropout="dropout",
        ),
        Branch(("mlp.fc1",), "mlp.fc2", norm_before="layernorm_after", dropout="dropout"),
        attention_module="attention",
        activation="mlp.activation_fn",
        attention_dropout="attention.attention_dropout",
        head_dim="attention.head_dim",
    ),
    "GPT-2": Family(
        "GPT2Model",
        "GPT2Block",
        Branch(("attn.c_attn",), "attn.c_proj", norm_before="ln_1", dropout="attn.resid_dropout"),
        Branch(("mlp.c_fc",), "mlp.c_proj", norm_before="ln_2", dropout="mlp.dropout"),
        attention_module="attn",
        activation="mlp.act",
        attention_dropout="attn.attn_dropout",
        head_dim="attn.head_dim",
        unsupported=("reorder_and_upcast_attn", "add_cross_attention"),
    ),
}
