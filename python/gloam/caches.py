"""Fills an empty cache with what transformers would have put there, so that generation can go on from it."""

from collections.abc import Callable
from typing import Any, TypeAlias

import torch
from torch import Tensor
from transformers.models.glm5_next import modeling_glm5_next as glm5_next
from transformers.models.glm_moe_dsa import modeling_glm_moe_dsa as glm_moe_dsa

from gloam import releases
from gloam.pools import pool

Pair: TypeAlias = tuple[Tensor, Tensor]


def keyword(*, in_kda: bool = False) -> str:
    """The name under which a module takes the cache."""
    if releases.is_oldest():
        return "cache_params" if in_kda else "past_key_values"
    return "cache"


def store_keys_and_values(cache: Any, layer: Any, latents: Pair, expanded: Callable[[], Pair]) -> None:
    """`latents` has the latents and the keys' RoPE parts, each [batch, 1, length, width]."""
    cache.update(*(expanded() if releases.is_oldest() else latents), layer.layer_idx)


def store_token_keys(cache: Any, indexer: Any, keys: Tensor, real: Tensor) -> None:
    if releases.is_oldest():
        cache.update_indexer(keys, indexer.layer_idx)
        return
    counts = _counts(real.to(keys.device))
    compacted = glm_moe_dsa.prepare_indexer_keys(keys, counts)
    cache.update_compressed_states(compacted, indexer.layer_idx, counts, keys.shape[1])


def store_pool_keys(cache: Any, indexer: Any, keys: Tensor, gates: Tensor, real: Tensor) -> None:
    if releases.is_oldest():
        cache.update_indexer(torch.cat([keys, gates, real.to(keys)[..., None]], 2), indexer.layer_idx)
        return
    counts, size = _counts(real.to(keys.device)), indexer.index_kpool
    pools, tail = glm5_next.prepare_compression_groups(torch.cat([keys, gates], 2), counts, size)
    pooled = pool(indexer, *pools.chunk(2, -1))
    cache.update_compressed_states(pooled, indexer.layer_idx, counts, keys.shape[1], group_size=size, tail=tail)


def _counts(real: Tensor) -> Tensor:
    """[batch, 1 + length]: how many real tokens lie before each border between two positions."""
    return torch.nn.functional.pad(real.cumsum(1), (1, 0))
