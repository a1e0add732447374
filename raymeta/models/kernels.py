"""Faster kernels for an encoder's layers, differentiable twice."""

import math
import os
from typing import Any

import torch
from torch import Tensor, nn
from transformers.activations import GELUActivation

# oneDNN compiles about 1 MB of code for each new shape, and by default keeps 1,024 of them.
os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "192")
os.environ.setdefault("LRU_CACHE_CAPACITY", "192")

# torch's default, MKL, leaves AVX-512 unused on AMD processors. Elsewhere it is the faster.
_ONEDNN_IS_FASTER = (
    torch.backends.mkldnn.is_available()
    and torch.backends.cpu.get_cpu_capability() == "AVX512"
    and "AMD" in torch.cpu.get_capabilities()["cpu_name"]
)
_SMALLEST_ONEDNN_WEIGHT = 128 * 128
_DRAWS = 2**16
_GELU_CURVATURE = 2 / math.e / math.sqrt(2 * math.pi)
_layer_norm_backward = torch.ops.aten.native_layer_norm_backward


def _product(left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
    """`left @ right.T + bias` in float32 by oneDNN."""
    if not right.T.is_contiguous():
        right = right.contiguous()  # other strides fall to a very slow reference kernel
    return torch.ops.mkldnn._linear_pointwise.default(left, right, bias, "none", [], "")


def _outer_sum(left: Tensor, right: Tensor) -> Tensor:
    """The outer products of their rows, summed."""
    return _product(left.flatten(0, -2).T, right.flatten(0, -2).T)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(values, weight)
        return _product(values, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        *grads, for_bias = _LinearGradient.apply(grad, *ctx.saved_tensors)
        return *grads, for_bias if ctx.needs_input_grad[2] else None


class _LinearGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, grad: Tensor, values: Tensor, weight: Tensor) -> tuple[Tensor, ...]:
        ctx.save_for_backward(grad, values, weight)
        return _product(grad, weight.T), _outer_sum(grad, values), grad.flatten(0, -2).sum(0)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(
        ctx: Any, outer: Tensor, outer_weight: Tensor, outer_bias: Tensor
    ) -> tuple[Tensor, ...]:
        grad, values, weight = ctx.saved_tensors
        for_grad = _product(outer, weight, outer_bias.contiguous())
        for_grad += _product(values, outer_weight)
        return for_grad, _product(grad, outer_weight.T), _outer_sum(grad, outer)


class FastLinear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        # Decided here, since a worker's processor need not be the driver's.
        suits = _ONEDNN_IS_FASTER and input.is_cpu and input.dtype == torch.float32
        if not suits or torch.is_autocast_enabled("cpu"):
            return super().forward(input)
        return _Linear.apply(input, self.weight, self.bias)


def dropout(values: Tensor, rate: float) -> Tensor:
    """Dropout that cuts four 16-bit draws from each random number, the slow part on a CPU."""
    if not values.is_cpu or not 1 / _DRAWS <= rate <= 0.5:
        return nn.functional.dropout(values, rate)
    words = torch.empty(-(-values.numel() // 4), dtype=torch.int64).random_(-(2**63), None)
    draws = words.view(torch.int16)[: values.numel()].view(values.shape)
    dropped = round(rate * _DRAWS)
    mask = draws.to(values.dtype).ge_(dropped - _DRAWS // 2)
    return values * mask.mul_(_DRAWS / (_DRAWS - dropped))


class FastDropout(nn.Dropout):
    def forward(self, input: Tensor) -> Tensor:
        return dropout(input, self.p) if self.training else input


class _Gelu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor) -> Tensor:
        ctx.save_for_backward(values)
        return nn.functional.gelu(values)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return _GeluGradient.apply(grad, *ctx.saved_tensors)


class _GeluGradient(torch.autograd.Function):
    """torch's own second derivative takes a dozen passes and as many new tensors."""

    @staticmethod
    def forward(ctx: Any, grad: Tensor, values: Tensor) -> Tensor:
        ctx.save_for_backward(grad, values)
        return torch.ops.aten.gelu_backward(grad, values)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, outer: Tensor) -> tuple[Tensor, Tensor]:
        grad, values = ctx.saved_tensors
        # With u = 1 - x^2 / 2, the second derivative is a constant times u e^u.
        u = torch.addcmul(values.new_ones(()), values, values, value=-0.5)
        bend = u.exp().mul_(u).mul_(outer)
        torch.addcmul(values.new_zeros(()), bend, grad, value=_GELU_CURVATURE, out=bend)
        return torch.ops.aten.gelu_backward(outer, values), bend


class _LayerNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
        normed, *moments = torch.native_layer_norm(values, weight.shape, weight, bias, eps)
        ctx.save_for_backward(values, weight, bias, *moments)
        return normed

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return *_LayerNormGradient.apply(grad.contiguous(), *ctx.saved_tensors), None


class _LayerNormGradient(torch.autograd.Function):
    """torch's own second derivative takes some sixty kernels."""

    @staticmethod
    def forward(
        ctx: Any, grad: Tensor, values: Tensor, weight: Tensor, bias: Tensor, *moments: Tensor
    ) -> tuple[Tensor, ...]:
        grads = _layer_norm_backward(grad, values, weight.shape, *moments, weight, bias, [True] * 3)
        ctx.save_for_backward(grad, values, weight, grads[0], *moments)
        return grads

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(
        ctx: Any, outer: Tensor, outer_weight: Tensor, outer_bias: Tensor
    ) -> tuple[Tensor | None, ...]:
        grad, values, weight, pulled, mean, scale = ctx.saved_tensors

        def through_norm(rows: Tensor, factor: Tensor | None) -> Tensor:
            """The Jacobian is symmetric, so this pushes forward as well as it pulls back."""
            wanted = [True, False, False]
            return _layer_norm_backward(
                rows, values, weight.shape, mean, scale, factor, None, wanted
            )[0]

        unit, pushed = (values - mean).mul_(scale), through_norm(outer, None)
        bend = through_norm(grad, outer_weight)
        terms = (
            (unit, outer * pulled),
            (pulled, outer * unit),
            (pushed, (grad * unit).mul_(weight)),
        )
        for rows, products in terms:
            bend.addcmul_(rows, products.mean(-1, keepdim=True).mul_(scale), value=-1)
        for_grad = torch.addcmul(outer_bias, unit, outer_weight).addcmul_(pushed, weight)
        return for_grad, bend, pushed.mul_(grad).sum_to_size(weight.shape), None, None, None


class FastLayerNorm(nn.LayerNorm):
    def forward(self, input: Tensor) -> Tensor:
        if not torch.is_grad_enabled():
            return super().forward(input)
        return _LayerNorm.apply(
            input.to(self.weight.dtype).contiguous(), self.weight, self.bias, self.eps
        )


def use_fast_kernels(model: nn.Module) -> None:
    """Switch kernels in place. Parameters, their names and their ties stay as they are."""
    for module in model.modules():
        if type(module) is nn.Dropout:
            module.__class__ = FastDropout
        elif type(module) is GELUActivation:
            module.act = _Gelu.apply
        elif type(module) is nn.LayerNorm and module.bias is not None and module.bias.ndim == 1:
            module.__class__ = FastLayerNorm
        elif type(module) is nn.Linear and module.weight.numel() >= _SMALLEST_ONEDNN_WEIGHT:
            module.__class__ = FastLinear
