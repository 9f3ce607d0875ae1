"""`kv_b_proj` as absorbed attention needs it: applied to the queries and to the result, and never to the keys.

That means reading its matrices without calling it, which is how adapters get bypassed. So only modules whose every
effect is known are read. Any other is called, by the expanded form of attention.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn


@dataclass(frozen=True)
class LowRank:
    a: Tensor  # [rank, latent]
    b: Tensor  # [heads * (key width + value width), rank]
    scale: float


@dataclass(frozen=True)
class UpProjection:
    """W + the sum of scale * B A. The sum is never formed, since bfloat16 would round a young adapter away."""

    weight: Tensor  # [heads * (key width + value width), latent]
    adapters: list[LowRank]

    @classmethod
    def read(cls, module: Any) -> "UpProjection | None":
        """What calling the module would compute now, or None if that is not certain."""
        if any(map(_is_intercepted, module.modules())):
            return None
        if _is_bare_linear(module):
            return cls(module.weight, [])
        if not _is_peft_lora(module) or not _is_bare_linear(module.base_layer):
            return None
        if module.disable_adapters and module.merged:  # PEFT takes the adapter out again in the next call.
            return None
        applied = not (module.disable_adapters or module.merged)
        names = [name for name in module.active_adapters if applied and name in module.lora_A]
        if not all(_is_low_rank(module, name) for name in names):
            return None
        adapters = [LowRank(module.lora_A[n].weight, module.lora_B[n].weight, module.scaling[n]) for n in names]
        return cls(module.base_layer.weight, adapters)

    def absorb(self, queries: Tensor) -> Tensor:
        """[tokens, heads, key width] to [tokens, heads, latent], through each head's first rows."""
        _, heads, width = queries.shape

        def through(matrix: Tensor) -> Tensor:
            rows = matrix.view(heads, -1, matrix.shape[1])[:, :width]
            return torch.einsum("thk,hkc->thc", queries.to(matrix.dtype), rows)

        result = through(self.weight)
        for adapter in self.adapters:
            result = result + through(adapter.b) @ adapter.a * adapter.scale
        return result.to(queries.dtype)

    def expand(self, latents: Tensor, width: int) -> Tensor:
        """[tokens, heads, latent] to [tokens, heads, width], through each head's last rows."""

        def through(matrix: Tensor, x: Tensor) -> Tensor:
            rows = matrix.view(x.shape[1], -1, matrix.shape[1])[:, -width:]
            return torch.einsum("thc,hvc->thv", x.to(matrix.dtype), rows)

        result = through(self.weight, latents)
        for adapter in self.adapters:
            result = result + through(adapter.b, latents.to(adapter.a.dtype) @ adapter.a.T) * adapter.scale
        return result.to(latents.dtype)


def _is_intercepted(module: nn.Module) -> bool:
    """Sharding, offloading and PEFT's mixed batches all work through hooks, or through a forward of the instance."""
    hooks = (module._forward_pre_hooks, module._forward_hooks, module._backward_pre_hooks, module._backward_hooks)
    return any(hooks) or "forward" in vars(module)


def _is_bare_linear(module: nn.Module) -> bool:
    """Quantisers use subclasses, of the module or of its weight."""
    return type(module) is nn.Linear and type(module.weight) is nn.Parameter and module.bias is None


def _is_peft_lora(module: nn.Module) -> bool:
    """By name, because PEFT need not be installed."""
    return (type(module).__module__, type(module).__name__) == ("peft.tuners.lora.layer", "Linear")


def _is_low_rank(lora: Any, name: str) -> bool:
    dropout = lora.lora_dropout[name]
    drops = dropout.training and not isinstance(dropout, nn.Identity)
    bare = _is_bare_linear(lora.lora_A[name]) and _is_bare_linear(lora.lora_B[name])
    return bare and not drops and name not in lora.lora_variant
