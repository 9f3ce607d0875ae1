"""How GLM-5.3-Flash's indexer makes one key of several."""

from typing import Any

from torch import Tensor


def pool(indexer: Any, keys: Tensor, gates: Tensor) -> Tensor:
    """[..., size, width] to [..., width]: a mean of the keys, weighted channel by channel by a softmax of the gates."""
    shares = (gates.float() + indexer.index_kpool_compress_ape.float()).softmax(-2)
    pooled: Tensor = (shares.to(keys.dtype) * keys).sum(-2)
    return pooled
