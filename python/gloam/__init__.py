"""gloam's kernels for PyTorch. Importing this package registers them as `torch.ops.gloam`."""

from typing import TypeVar

import torch

from gloam import ops
from gloam.fallback import FallbackWarning

__all__ = ["FallbackWarning", "accelerate", "ops"]

_Model = TypeVar("_Model", bound=torch.nn.Module)


def accelerate(model: _Model) -> _Model:
    """Makes a transformers GLM-5 model run its attention, indexers and KDA on `torch.ops.gloam`, and returns it.

    Parameters, their names and the config stay as they are, and PEFT may be applied before or after. A call that the
    operations cannot serve exactly runs transformers' own code, with a `FallbackWarning`. Raises `ValueError`, and
    changes nothing, if the model is of another kind.
    """
    from gloam.patching import patch_model  # Importing transformers' models takes seconds.

    patch_model(model)
    return model
