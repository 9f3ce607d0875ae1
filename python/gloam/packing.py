"""Between transformers' padded batches and the packed samples that the operations take."""

from dataclasses import dataclass
from itertools import accumulate, pairwise

import torch
from torch import Tensor


@dataclass(frozen=True)
class Packing:
    """Where a batch's samples lie. It goes through the layers in place of their attention mask."""

    real: Tensor  # [batch, length], boolean: the tokens that are not padding
    lengths: tuple[int, ...]  # of the samples, in the order of their tokens

    @classmethod
    def of(cls, real: Tensor, position_ids: Tensor | None = None) -> "Packing":
        """A sample starts in each row, and also wherever `position_ids` do not rise by one."""
        starts = real & (real.cumsum(1) == 1)
        if position_ids is not None:
            starts[:, 1:] |= position_ids.diff(dim=-1).to(real.device) != 1
        borders = [*starts[real].nonzero().flatten().tolist(), int(real.sum())]
        return cls(real, tuple(end - begin for begin, end in pairwise(borders)))

    @property
    def cu_seqlens(self) -> Tensor:
        return torch.tensor([0, *accumulate(self.lengths)], device="cpu")

    @property
    def longest(self) -> int:
        return max(self.lengths, default=0)

    @property
    def padded(self) -> bool:
        return sum(self.lengths) < self.real.numel()

    def pack(self, batch: Tensor) -> Tensor:
        """[batch, length, ...] to [tokens, ...]"""
        return batch[self.real.to(batch.device)] if self.padded else batch.flatten(0, 1)

    def unpack(self, tokens: Tensor) -> Tensor:
        """The reverse, with zeros for the padding."""
        shape = (*self.real.shape, *tokens.shape[1:])
        if not self.padded:
            return tokens.reshape(shape)
        return tokens.new_zeros(shape).index_put((self.real.to(tokens.device),), tokens)

    def whole_pools(self, tokens: Tensor, size: int) -> Tensor:
        """[tokens, width] to [pools, size, width], without the tokens that follow each sample's last whole pool."""
        samples = [sample[: len(sample) // size * size] for sample in tokens.split_with_sizes(self.lengths)]
        return torch.cat(samples).view(-1, size, tokens.shape[1])
