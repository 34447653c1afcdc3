"""One forward for the layers of every family. A part that is not fused calls the layer's own modules."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from flashnorm.attention.interface import attend
from flashnorm.gemm.branches import close_branch, join_branches, open_branch
from flashnorm.gemm.call import Layer
from flashnorm.integrations.transformers import masks, plan
from flashnorm.integrations.transformers.families import Branch
from flashnorm.integrations.transformers.modules import find, layer_of, norm_of
from flashnorm.rowwise.interface import norm_rope
from flashnorm.spec import AttentionOptions, Norm, Rope

_CONSUMED = (
    "hidden_states",
    "attention_mask",
    "position_embeddings",
    "cache",
    "encoder_hidden_states",
    "encoder_attention_mask",
    masks.KEYWORD,
)


class LayerCall:
    def __init__(self, layer: nn.Module, recipe: plan.Recipe, inputs: dict[str, Any]) -> None:
        self.layer, self.family, self.source, self.inputs = layer, recipe.family, recipe.source, inputs
        self.plan = plan.make_plan(layer, recipe, inputs)
        self.attention = find(layer, self.family.attention_module)

    def run(self) -> Tensor:
        family = self.family
        projections, residual = self.open(family.attention, self.inputs["hidden_states"], self.plan.attention_input)
        attended = self.attend(*(projections if len(projections) == 3 else projections[0].chunk(3, -1)))
        del projections
        projections, residual = self.join(attended.flatten(2), residual)
        del attended
        hidden = find(self.layer, family.activation)(projections[0])
        if len(projections) == 2:
            hidden = hidden * projections[1]
        del projections
        return self.close(family.mlp, hidden, residual, self.plan.mlp_output)

    def through(self, path: str | None, x: Tensor) -> Tensor:
        result: Tensor = x if path is None else find(self.layer, path)(x)
        return result

    def norm(self, path: str | None, across_heads: bool = False) -> Norm | None:
        return None if path is None else norm_of(find(self.layer, path), self.family, across_heads)

    def open(self, branch: Branch, x: Tensor, obstacle: str | None) -> tuple[Sequence[Tensor], Tensor]:
        if obstacle is not None:
            normalised = self.through(branch.norm_before, x)
            return [self.through(path, normalised) for path in branch.projections], x
        return open_branch(x, self.linears(branch.projections), self.norm(branch.norm_before))

    def linears(self, paths: Sequence[str]) -> list[Layer]:
        return [layer_of(find(self.layer, path)) for path in paths]

    def join(self, x: Tensor, residual: Tensor) -> tuple[Sequence[Tensor], Tensor]:
        """From the attention's result to the MLP's projections."""
        first, second, obstacles = (
            self.family.attention,
            self.family.mlp,
            (self.plan.attention_output, self.plan.mlp_input),
        )
        between = None if self.family.norm_before_residual or second.norm_before else first.norm_after
        if obstacles == (None, None) and (norm := self.norm(between)) is not None:
            return self.join_at_norm(x, residual, norm)
        return self.open(second, self.close(first, x, residual, obstacles[0]), obstacles[1])

    def join_at_norm(self, x: Tensor, residual: Tensor, norm: Norm) -> tuple[Sequence[Tensor], Tensor]:
        closing = layer_of(find(self.layer, self.family.attention.output))
        return join_branches(x, closing, residual, norm, self.linears(self.family.mlp.projections))

    def close(self, branch: Branch, x: Tensor, residual: Tensor, obstacle: str | None) -> Tensor:
        norm_first = self.family.norm_before_residual
        if obstacle is None:
            linear = layer_of(find(self.layer, branch.output))
            return close_branch(x, linear, residual, self.norm(branch.norm_after), norm_first=norm_first)
        x = self.through(branch.dropout, self.through(branch.output, x))
        if norm_first:
            return residual + self.through(branch.norm_after, x)
        return self.through(branch.norm_after, x + residual)

    def rope(self, like: Tensor) -> Rope | None:
        """transformers repeats each angle in both halves of a table, and may have one table for the whole batch."""
        if (tables := self.inputs.get("position_embeddings")) is None:
            return None
        halves = [table[..., : table.shape[-1] // 2] for table in tables]
        if halves[0].dtype not in (like.dtype, torch.float32):
            halves = [half.float() for half in halves]
        cos, sin = [half[0] if half.shape[0] == 1 else half for half in halves]
        return Rope(cos, sin)

    def attend(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """From [B, S, H·D] to [B, S, H, D]."""
        family, heads = self.family, (-1, find(self.layer, self.family.head_dim))
        q, k, v = q.unflatten(-1, heads), k.unflatten(-1, heads), v.unflatten(-1, heads)
        q_norm = k_norm = None
        if family.qk_norms and self.plan.qk_norm_and_rope is None:
            q_norm, k_norm = [self.norm(path, family.qk_across_heads) for path in family.qk_norms]
        elif family.qk_norms:
            q, k = [
                self.through(path, x.flatten(2) if family.qk_across_heads else x).view(x.shape).to(x.dtype)
                for path, x in zip(family.qk_norms, (q, k), strict=True)
            ]
        q_rope = k_rope = self.rope(q)
        cache, own = self.inputs.get("cache"), self.plan.attention is not None
        if k_rope is not None and (own or cache is not None):
            k, k_norm, k_rope = norm_rope(k, k_norm, k_rope), None, None
        keys, values = k.transpose(1, 2), v.transpose(1, 2)
        if cache is not None:
            keys, values = cache.update(keys, values, self.attention.layer_idx)
        if own:
            return self.own_attention(q if q_rope is None else norm_rope(q, q_norm, q_rope), keys, values)
        options = AttentionOptions(self.attention.scaling, q_norm=q_norm, k_norm=k_norm, q_rope=q_rope, k_rope=k_rope)
        return self.fused_attention(q, k, v, options)

    def own_attention(self, q: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        attention, source = self.attention, self.source
        function = source.ALL_ATTENTION_FUNCTIONS.get_interface(
            attention.config._attn_implementation, source.eager_attention_forward
        )
        rest = {name: value for name, value in self.inputs.items() if name not in _CONSUMED}
        if hasattr(attention, "sliding_window"):
            rest["sliding_window"] = attention.sliding_window
        # A compiled model makes a mask even where it would hide nothing, and that is slow.
        mask = None if self.plan.attention == plan.NOTHING_TO_FUSE else self.inputs.get("attention_mask")
        arguments = attention, q.transpose(1, 2), keys, values, mask
        dropout = plan.attention_dropout(self.layer, self.family)
        attended: Tensor = function(*arguments, dropout=dropout, scaling=attention.scaling, **rest)[0]
        return attended

    def fused_attention(self, q: Tensor, k: Tensor, v: Tensor, options: AttentionOptions) -> Tensor:
        attention, sequences = self.attention, plan.sequences_of(self.inputs)
        if self.inputs.get("attention_mask") is None:
            # With no mask, "sdpa" is causal where the module is, "eager" never, and neither has a window.
            causal, window = attention.is_causal and attention.config._attn_implementation == "sdpa", None
        else:
            causal, window = attention.is_causal, getattr(attention, "sliding_window", None)
        options = options._replace(causal=causal, window_size=(None if window is None else window - 1, None))
        if sequences.packing is None:
            return attend(q, k, v, options, None)
        if (rope := options.q_rope) is not None:
            cos, sin = [table.expand(q.shape[0], -1, -1).flatten(0, 1) for table in (rope.cos, rope.sin)]
            options = options._replace(q_rope=Rope(cos, sin), k_rope=None if options.k_rope is None else Rope(cos, sin))
        options = options._replace(top_left=causal and sequences.padded)
        return attend(q.flatten(0, 1), k.flatten(0, 1), v.flatten(0, 1), options, sequences.packing).view(q.shape)
