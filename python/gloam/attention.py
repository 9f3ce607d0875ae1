"""The forward pass of both families' sparse latent attention."""

import functools
import warnings
from typing import Any

import torch
from torch import Tensor
from transformers.models.glm_moe_dsa.modeling_glm_moe_dsa import apply_rotary_pos_emb_interleave

from gloam import caches
from gloam.fallback import FallbackWarning
from gloam.packing import Packing
from gloam.up_projection import UpProjection


def forward(
    layer: Any,
    *,
    hidden_states: Tensor,
    attention_mask: Packing,
    position_embeddings: tuple[Tensor, Tensor] | None,
    prev_topk_indices: Tensor | None,
    **options: Any,
) -> tuple[Tensor, None, Tensor]:
    """Returns the output, no attention weights, and the selection for the layers that share it."""
    packing, cache = attention_mask, options.get(caches.keyword())
    query_latents = layer.q_a_layernorm(layer.q_a_proj(hidden_states))
    queries = layer.q_b_proj(query_latents).unflatten(2, (layer.num_heads, layer.qk_head_dim))
    queries, rope_queries = queries.split([layer.qk_nope_head_dim, layer.qk_rope_head_dim], 3)
    latents, rope_keys = layer.kv_a_proj_with_mqa(hidden_states).split([layer.kv_lora_rank, layer.qk_rope_head_dim], 2)
    latents, rope_keys = layer.kv_a_layernorm(latents).unsqueeze(2), rope_keys.unsqueeze(2)  # one head for all
    if position_embeddings is not None:
        rope_queries, rope_keys = apply_rotary_pos_emb_interleave(  # type: ignore[no-untyped-call]
            rope_queries, rope_keys, *position_embeddings, unsqueeze_dim=2
        )

    if layer.indexer is not None:
        selection = layer.indexer(
            hidden_states=hidden_states,
            query_latents=query_latents,
            attention_mask=packing,
            position_embeddings=position_embeddings,
            cache=cache,
        )
    elif prev_topk_indices is not None:
        selection = prev_topk_indices
    else:
        raise ValueError(f"layer {layer.layer_idx} shares a selection, but the layer before it has none")

    up_projection = _absorbable(layer) if _absorbing_is_cheaper(layer, packing.lengths, selection.shape[1]) else None
    by_head = (latents.transpose(1, 2), rope_keys.transpose(1, 2))
    expanded = functools.cache(lambda: layer.expand_kv(*by_head))  # At most once, as it may draw a dropout mask.
    if cache is not None:
        caches.store_keys_and_values(cache, layer, by_head, expanded)

    def packed(batch: Tensor) -> Tensor:
        return packing.pack(batch).to(queries.dtype)  # Under autocast, norms and rotations give float32.

    shared = (selection, packing.cu_seqlens, layer.scaling)
    if up_projection is None:
        keys, values = expanded()
        operands = (torch.cat([queries, rope_queries], 3), keys.transpose(1, 2), values.transpose(1, 2))
        mixed = torch.ops.gloam.expanded_attention(*map(packed, operands), *shared)
    else:
        latent_keys = packed(torch.cat([latents, rope_keys], 3)).squeeze(1)
        absorbed = up_projection.absorb(packed(queries))
        mixed = torch.ops.gloam.sparse_attention(absorbed, packed(rope_queries), latent_keys, *shared)
        mixed = up_projection.expand(mixed, layer.v_head_dim)
    return layer.o_proj(packing.unpack(mixed.flatten(1))), None, selection


def _absorbing_is_cheaper(layer: Any, lengths: tuple[int, ...], slots: int) -> bool:
    """The expanded form pays for every earlier key. The absorbed form pays more, but only for selected keys."""

    def pairs(length: int) -> int:
        return length * (length + 1) // 2

    earlier = sum(map(pairs, lengths))
    selected = earlier - sum(pairs(length - slots) for length in lengths if length > slots)
    expanded_cost: int = layer.qk_head_dim + layer.v_head_dim
    absorbed_cost: int = 2 * layer.kv_lora_rank + layer.qk_rope_head_dim
    return selected * absorbed_cost < earlier * expanded_cost


def _absorbable(layer: Any) -> UpProjection | None:
    up_projection = UpProjection.read(layer.kv_b_proj)
    if up_projection is None:
        warnings.warn(
            "gloam computes attention in its expanded form, which is slower at this length. It can absorb kv_b_proj "
            "only as a plain Linear or with plain LoRA: no dropout, DoRA, bias, hooks or quantisation.",
            FallbackWarning,
            stacklevel=1,
        )
    return up_projection
