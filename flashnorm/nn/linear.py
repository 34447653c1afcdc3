"""Linear layers with a learned norm.

`norm` is "rms", "layer", or a `Norm`, whose weight and bias are copied as initial values. With `elementwise_affine`
it has a weight, and a LayerNorm a bias too unless `norm_bias` is False. There are no torch.nn.Linear children: a hook
or an adapter on one would be skipped without a word. `dropout_p` applies only in `train()` mode.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter, ParameterList

from flashnorm.functional.arguments import check_has_no_heads
from flashnorm.functional.linear import linear_norm, linear_norm_linear, norm_linear
from flashnorm.functional.mlp import check_activation, norm_mlp
from flashnorm.nn.norms import NormParameters, as_template
from flashnorm.spec import Fp8, Norm, as_bool, as_fp8, require_integer, require_rate


def _layer(inputs: int, outputs: int, bias: bool, factory: dict[str, Any]) -> tuple[Parameter, Parameter | None]:
    bias = as_bool("bias", bias)
    weight = Parameter(torch.empty(outputs, inputs, **factory))
    return weight, Parameter(torch.empty(outputs, **factory)) if bias else None


def _norm(norm: Norm | str, width: int, affine: bool, bias: bool, factory: dict[str, Any]) -> NormParameters:
    affine = as_bool("elementwise_affine", affine)
    bias = as_bool("norm_bias", bias)
    template = as_template("norm", norm)
    check_has_no_heads(template)
    return NormParameters("norm", template, [(width,)], affine=affine, bias=bias, factory=factory)


class _WithLayers(torch.nn.Module):
    norm: Any  # NormParameters, or in an MLP perhaps None
    fp8: Fp8 = False  # of a pickled module that has none

    def __init__(self, fp8: Fp8) -> None:
        super().__init__()
        self.fp8 = as_fp8(fp8)

    def _layers(self) -> Iterator[tuple[Tensor, Tensor | None]]:
        raise NotImplementedError

    def _reset_layers(self) -> None:
        """The distribution of torch.nn.Linear."""
        for weight, bias in self._layers():
            for parameter in (weight, bias):
                if parameter is not None:
                    torch.nn.init.uniform_(parameter, -(weight.shape[1] ** -0.5), weight.shape[1] ** -0.5)

    def reset_parameters(self) -> None:
        self._reset_layers()
        if self.norm is not None:
            self.norm.reset_parameters()

    def extra_repr(self) -> str:
        layers = [f"{w.shape[1]} -> {w.shape[0]}{'' if b is None else ' + bias'}" for w, b in self._layers()]
        return ", ".join(layers + [f"fp8={self.fp8!r}"] * bool(self.fp8))


class NormLinear(_WithLayers):
    """`norm_linear`. With a sequence of `out_features`, those layers share the norm, and the result is a tuple."""

    def __init__(
        self,
        in_features: int,
        out_features: int | Sequence[int],
        bias: bool = True,
        *,
        norm: Norm | str,
        elementwise_affine: bool = True,
        norm_bias: bool = True,
        fp8: Fp8 = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(fp8)
        several, factory = isinstance(out_features, Sequence), {"device": device, "dtype": dtype}
        widths = list(out_features) if isinstance(out_features, Sequence) else [out_features]
        if not widths:
            raise ValueError("out_features must hold at least one size, got an empty sequence")
        for name, size in (("in_features", in_features), *(("out_features", width) for width in widths)):
            require_integer(name, size, 1)
        self.in_features, self.out_features = in_features, tuple(widths) if several else out_features
        weights, biases = zip(*(_layer(in_features, width, bias, factory) for width in widths), strict=True)
        self.weight: Any = ParameterList(weights) if several else weights[0]
        self.bias: Any = ParameterList(biases) if several and bias else biases[0]
        self.norm = _norm(norm, in_features, elementwise_affine, norm_bias, factory)
        self._reset_layers()

    def _layers(self) -> Iterator[tuple[Tensor, Tensor | None]]:
        if isinstance(self.weight, Tensor):
            return iter([(self.weight, self.bias)])
        return zip(self.weight, self.bias or [None] * len(self.weight), strict=True)

    def forward(self, x: Tensor) -> Tensor | tuple[Tensor, ...]:
        return norm_linear(x, self.weight, self.bias, norm=self.norm(), fp8=self.fp8)


class _WithDropout(_WithLayers):
    dropout_p = 0.0  # of a pickled module that has none

    def __init__(self, dropout_p: float, fp8: Fp8) -> None:
        super().__init__(fp8)
        require_rate("dropout_p", dropout_p)
        self.dropout_p = float(dropout_p)

    def _options(self) -> dict[str, Any]:
        return {"dropout_p": self.dropout_p if self.training else 0.0, "fp8": self.fp8}

    def extra_repr(self) -> str:
        return super().extra_repr() + (f", dropout_p={self.dropout_p}" if self.dropout_p else "")


class LinearNorm(_WithDropout):
    """`linear_norm`."""

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        *,
        norm: Norm | str,
        elementwise_affine: bool = True,
        norm_bias: bool = True,
        residual_after_norm: bool = False,
        dropout_p: float = 0.0,
        fp8: Fp8 = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(dropout_p, fp8)
        require_integer("in_features", in_features, 1)
        require_integer("out_features", out_features, 1)
        residual_after_norm = as_bool("residual_after_norm", residual_after_norm)
        self.in_features, self.out_features, self.residual_after_norm = in_features, out_features, residual_after_norm
        factory = {"device": device, "dtype": dtype}
        self.weight, self.bias = _layer(in_features, out_features, bias, factory)
        self.norm = _norm(norm, out_features, elementwise_affine, norm_bias, factory)
        self._reset_layers()

    def _layers(self) -> Iterator[tuple[Tensor, Tensor | None]]:
        yield self.weight, self.bias

    def forward(
        self, x: Tensor, residual: Tensor | None = None, *, return_prenorm: bool = False
    ) -> Tensor | tuple[Tensor, Tensor]:
        options: dict[str, Any] = {"residual_after_norm": self.residual_after_norm, "return_prenorm": return_prenorm}
        return linear_norm(x, self.weight, self.bias, norm=self.norm(), residual=residual, **options, **self._options())


class LinearNormLinear(_WithDropout):
    """`linear_norm_linear`."""

    def __init__(
        self,
        in_features: int,
        hidden_features: int,
        out_features: int,
        bias: bool = True,
        *,
        norm: Norm | str,
        elementwise_affine: bool = True,
        norm_bias: bool = True,
        dropout_p: float = 0.0,
        fp8: Fp8 = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(dropout_p, fp8)
        require_integer("in_features", in_features, 1)
        require_integer("hidden_features", hidden_features, 1)
        require_integer("out_features", out_features, 1)
        self.in_features, self.hidden_features, self.out_features = in_features, hidden_features, out_features
        factory = {"device": device, "dtype": dtype}
        self.weight1, self.bias1 = _layer(in_features, hidden_features, bias, factory)
        self.weight2, self.bias2 = _layer(hidden_features, out_features, bias, factory)
        self.norm = _norm(norm, hidden_features, elementwise_affine, norm_bias, factory)
        self._reset_layers()

    def _layers(self) -> Iterator[tuple[Tensor, Tensor | None]]:
        yield self.weight1, self.bias1
        yield self.weight2, self.bias2

    def forward(
        self, x: Tensor, residual: Tensor | None = None, *, return_prenorm: bool = False
    ) -> Tensor | tuple[Tensor, Tensor]:
        layers = self.weight1, self.weight2, self.bias1, self.bias2
        return linear_norm_linear(
            x, *layers, norm=self.norm(), residual=residual, return_prenorm=return_prenorm, **self._options()
        )


class NormMLP(_WithDropout):
    """`norm_mlp`. Its result is as wide as its input, unless `out_features` says otherwise. `norm` may be None."""

    def __init__(
        self,
        in_features: int,
        hidden_features: int,
        out_features: int | None = None,
        bias: bool = True,
        *,
        norm: Norm | str | None,
        activation: str,
        gated: bool = False,
        elementwise_affine: bool = True,
        norm_bias: bool = True,
        dropout_p: float = 0.0,
        fp8: Fp8 = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(dropout_p, fp8)
        out_features = in_features if out_features is None else out_features
        require_integer("in_features", in_features, 1)
        require_integer("hidden_features", hidden_features, 1)
        require_integer("out_features", out_features, 1)
        check_activation(activation)
        self.in_features, self.hidden_features, self.out_features = in_features, hidden_features, out_features
        self.activation, self.gated, factory = activation, as_bool("gated", gated), {"device": device, "dtype": dtype}
        gate: tuple[Any, Any] = _layer(in_features, hidden_features, bias, factory) if self.gated else (None, None)
        self.gate_weight, self.gate_bias = gate
        self.up_weight, self.up_bias = _layer(in_features, hidden_features, bias, factory)
        self.down_weight, self.down_bias = _layer(hidden_features, out_features, bias, factory)
        self.norm = None if norm is None else _norm(norm, in_features, elementwise_affine, norm_bias, factory)
        self._reset_layers()

    def _layers(self) -> Iterator[tuple[Tensor, Tensor | None]]:
        if self.gate_weight is not None:
            yield self.gate_weight, self.gate_bias
        yield self.up_weight, self.up_bias
        yield self.down_weight, self.down_bias

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, activation={self.activation!r}"

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        return norm_mlp(
            x,
            self.up_weight,
            self.down_weight,
            norm=None if self.norm is None else self.norm(),
            activation=self.activation,
            gate_weight=self.gate_weight,
            up_bias=self.up_bias,
            gate_bias=self.gate_bias,
            down_bias=self.down_bias,
            residual=residual,
            **self._options(),
        )
