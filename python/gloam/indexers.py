"""The forward passes of the two indexers. Their constant factors are left out, since those change no ranking."""

from typing import Any

import torch
from torch import Tensor
from transformers import Cache
from transformers.models.glm_moe_dsa.modeling_glm_moe_dsa import apply_rotary_pos_emb_interleave

from gloam import caches
from gloam.packing import Packing
from gloam.pools import pool


@torch.no_grad()
def select_tokens(
    indexer: Any,
    *,
    hidden_states: Tensor,
    query_latents: Tensor,
    attention_mask: Packing,
    position_embeddings: tuple[Tensor, Tensor],
    cache: Cache | None,
) -> Tensor:
    queries = indexer.wq_b(query_latents).unflatten(2, (indexer.n_heads, indexer.head_dim))
    keys = indexer.k_norm(indexer.wk(hidden_states)).unsqueeze(2)
    rotary = indexer.qk_rope_head_dim
    turned_queries, turned_keys = apply_rotary_pos_emb_interleave(  # type: ignore[no-untyped-call]
        queries[..., :rotary], keys[..., :rotary], *position_embeddings, unsqueeze_dim=2
    )
    queries = torch.cat([turned_queries, queries[..., rotary:]], 3)
    keys = torch.cat([turned_keys, keys[..., rotary:]], 3).squeeze(2)
    if cache is not None:
        caches.store_token_keys(cache, indexer, keys, attention_mask.real)
    return _select(indexer, hidden_states, queries, attention_mask.pack(keys), attention_mask, pool_size=1)


@torch.no_grad()
def select_pools(
    indexer: Any,
    *,
    hidden_states: Tensor,
    query_latents: Tensor,
    attention_mask: Packing,
    position_embeddings: None,
    cache: Cache | None,
) -> Tensor:
    packing, size = attention_mask, indexer.index_kpool
    queries = indexer.wq_b(query_latents).unflatten(2, (indexer.n_heads, indexer.head_dim))
    keys = indexer.k_norm(indexer.wk(hidden_states))
    gates = hidden_states @ indexer.index_kpool_compress_gate.T
    if cache is not None:
        caches.store_pool_keys(cache, indexer, keys, gates, packing.real)
    keys, gates = (packing.whole_pools(packing.pack(batch), size) for batch in (keys, gates))
    return _select(indexer, hidden_states, queries, pool(indexer, keys, gates), packing, pool_size=size)


def _select(indexer: Any, hidden: Tensor, queries: Tensor, keys: Tensor, packing: Packing, pool_size: int) -> Tensor:
    weights = indexer.weights_proj(hidden.to(indexer.weights_proj.weight.dtype))
    slots = max(min(indexer.index_topk, packing.longest) // pool_size, 1)
    selection: Tensor = torch.ops.gloam.select_keys(
        packing.pack(queries).float(), packing.pack(weights).float(), keys.float(), packing.cu_seqlens, slots, pool_size
    )
    return selection
