"""Loads `torch.ops.gloam` (src/bindings/library.cpp), and gives each operation its gradient and its shapes."""

from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor

from gloam_native import compiled_file, matching_torch

matching_torch()
torch.ops.load_library(compiled_file("libgloam_ops.so"))  # type: ignore[no-untyped-call]


def _sparse_attention_shape(queries: Tensor, *_: object) -> Tensor:
    return queries.new_empty(queries.shape)


def _expanded_attention_shape(queries: Tensor, keys: Tensor, values: Tensor, *_: object) -> Tensor:
    return queries.new_empty(*queries.shape[:2], values.shape[2])


def _selection_shape(
    queries: Tensor, weights: Tensor, keys: Tensor, cu_seqlens: Tensor, slots: int, pool_size: int = 1
) -> Tensor:
    return queries.new_empty(queries.shape[0], (slots + 1) * pool_size - 1, dtype=torch.int32)


def _kda_shapes(
    queries: Tensor, keys: Tensor, values: Tensor, log_decays: Tensor, strengths: Tensor, cu_seqlens: Tensor
) -> tuple[Tensor, Tensor]:
    states = (cu_seqlens.shape[0] - 1, values.shape[1], keys.shape[2], values.shape[2])
    return values.new_empty(values.shape, dtype=torch.float32), values.new_empty(states, dtype=torch.float32)


def _register_gradient(name: str, *, outputs: int, differentiable: int, tensors: int) -> None:
    """Joins an operation to NAME_backward, which takes the gradients of the outputs and then all arguments.

    The first `tensors` arguments are tensors or None, and the first `differentiable` of those have gradients.
    """
    backward_operation: Callable[..., list[Tensor]] = getattr(torch.ops.gloam, f"{name}_backward")

    def save(ctx: Any, inputs: tuple[object, ...], output: object) -> None:
        ctx.save_for_backward(*inputs[:tensors])
        ctx.numbers = inputs[tensors:]

    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        arguments = (*ctx.saved_tensors, *ctx.numbers)
        return *backward_operation(*gradients, *arguments), *[None] * (len(arguments) - differentiable)

    def gradient_shapes(*arguments: Tensor) -> list[Tensor]:
        return [tensor.new_empty(tensor.shape) for tensor in arguments[outputs : outputs + differentiable]]

    def refuse(ctx: Any, gradients: object) -> NoReturn:
        raise NotImplementedError(f"torch.ops.gloam.{name} has no second derivative")

    torch.library.register_autograd(f"gloam::{name}", backward, setup_context=save)
    torch.library.register_fake(f"gloam::{name}_backward", gradient_shapes)
    torch.library.register_autograd(f"gloam::{name}_backward", refuse)


torch.library.register_fake("gloam::sparse_attention", _sparse_attention_shape)
torch.library.register_fake("gloam::expanded_attention", _expanded_attention_shape)
torch.library.register_fake("gloam::select_keys", _selection_shape)
torch.library.register_fake("gloam::kda", _kda_shapes)
_register_gradient("sparse_attention", outputs=1, differentiable=3, tensors=5)
_register_gradient("expanded_attention", outputs=1, differentiable=3, tensors=5)
_register_gradient("kda", outputs=2, differentiable=5, tensors=6)
