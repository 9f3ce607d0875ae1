"""The forward pass of GLM-5's linear attention."""

from typing import Any

import torch
from torch import Tensor
from transformers.integrations.accelerate import force_accelerate_hooks
from transformers.models.glm5_next.modeling_glm5_next import causal_conv1d_fn, l2norm

from gloam import caches
from gloam.packing import Packing


@force_accelerate_hooks("conv1d")  # It fetches the weights if they are offloaded.
def forward(layer: Any, *, hidden_states: Tensor, attention_mask: Packing, **options: Any) -> Tensor:
    """As in transformers, a whole row is one sample, whose padding enters as zeros."""
    cache = options.get(caches.keyword(in_kda=True))
    batch, length = hidden_states.shape[:2]
    heads = (layer.num_heads, layer.head_dim)
    x = hidden_states * attention_mask.real.to(hidden_states)[..., None]

    channels = torch.cat([project(x) for project in (layer.q_proj, layer.k_proj, layer.v_proj)], 2).mT
    if cache is not None:
        cache.update_conv_state(channels, layer.layer_idx, conv_kernel_size=layer.conv_kernel_size)
    channels = causal_conv1d_fn(channels, layer.conv1d.weight[:, 0], layer.conv1d.bias, activation=layer.activation)
    queries, keys, values = channels.mT.reshape(batch * length, 3, *heads).float().unbind(1)

    mixed, states = torch.ops.gloam.kda(
        l2norm(queries) * layer.head_dim**-0.5,
        l2norm(keys),
        values,
        layer.forget_gate(x).flatten(0, 1).float(),
        layer.b_proj(x).sigmoid().flatten(0, 1).float(),
        torch.arange(batch + 1, device="cpu") * length,
    )
    if cache is not None:
        cache.update_recurrent_state(states, layer.layer_idx)

    gates = layer.g_b_proj(layer.g_a_proj(x)).unflatten(2, heads)
    output: Tensor = layer.o_proj(layer.o_norm(mixed.view_as(gates).to(channels.dtype), gates).flatten(2))
    return output
