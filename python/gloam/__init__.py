"""gloam from Python: `train` and `Engine`, and its kernels, which importing this registers as `torch.ops.gloam`."""

import warnings
from typing import TypeVar

import torch

from gloam import ops
from gloam.engine import Answer, Engine
from gloam.errors import Error, UsageError
from gloam.fallback import FallbackWarning
from gloam.training import Summary, train

__all__ = ["Answer", "Engine", "Error", "FallbackWarning", "Summary", "UsageError", "accelerate", "ops", "train"]

_Model = TypeVar("_Model", bound=torch.nn.Module)


def accelerate(model: _Model) -> _Model:
    """Makes a transformers GLM-5 model run its attention, indexers and KDA on `torch.ops.gloam`, and returns it.

    Parameters, their names and the config stay as they are, and PEFT may be applied before or after. A call that the
    operations cannot serve exactly runs transformers' own code, with a `FallbackWarning`. Raises `ValueError`, and
    changes nothing, if the model is of another kind. Under a release of transformers that gloam has not been tested
    with, it leaves the model as it is, with a `FallbackWarning`.
    """
    from gloam import releases  # Importing transformers takes seconds.

    if releases.installed() not in releases.TESTED:
        message = (
            f"gloam.accelerate leaves the model as it is. It is tested with transformers "
            f"{' and '.join(releases.TESTED)}, and this is {releases.installed()}."
        )
        warnings.warn(message, FallbackWarning, stacklevel=2)
        return model

    from gloam.patching import patch_model  # Another release may lack what this imports.

    patch_model(model)
    return model
