"""Gives a transformers model's modules gloam's forward passes, and leaves their classes and parameters alone."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import nn
from transformers.models.glm5_next import modeling_glm5_next as glm5_next
from transformers.models.glm_moe_dsa import modeling_glm_moe_dsa as glm_moe_dsa

from gloam import attention, calls, indexers, kda
from gloam.packing import Packing

Forward = Callable[..., Any]


def _route(forward: Forward, module: nn.Module, *arguments: Any, **options: Any) -> Any:
    """The model has decided for all its layers, and its mask says how."""
    if isinstance(options.get("attention_mask"), Packing):
        return forward(module, *arguments, **options)
    return type(module).forward(module, *arguments, **options)


TEXT_MODELS = (glm_moe_dsa.GlmMoeDsaModel, glm5_next.Glm5NextTextModel)
FORWARDS: dict[type, Forward] = {
    **dict.fromkeys(TEXT_MODELS, calls.forward),
    glm_moe_dsa.GlmMoeDsaAttention: partial(_route, attention.forward),
    glm_moe_dsa.GlmMoeDsaIndexer: partial(_route, indexers.select_tokens),
    glm5_next.Glm5NextTextAttention: partial(_route, attention.forward),
    glm5_next.Glm5NextTextIndexer: partial(_route, indexers.select_pools),
    glm5_next.Glm5NextTextLinearAttention: partial(_route, kda.forward),
}


def patch_model(model: nn.Module) -> None:
    if not any(isinstance(module, TEXT_MODELS) for module in model.modules()):
        raise ValueError(
            f"gloam.accelerate takes glm_moe_dsa and glm5_next models, and {type(model).__name__} is neither."
        )
    modules = {name: module for name, module in model.named_modules() if issubclass(type(module), tuple(FORWARDS))}
    for name, module in modules.items():
        if obstacle := _obstacle(module):
            raise ValueError(f"gloam cannot accelerate {name or 'the model'}: {obstacle}.")
    for module in modules.values():
        # Unlike a closure, a partial is bound to the copy when the model is copied or pickled.
        setattr(module, _forward_attribute(module), partial(FORWARDS[type(module)], module))


def _forward_attribute(module: nn.Module) -> str:
    """The hooks of a `device_map` have taken `forward`, and call what they found there."""
    return "_old_forward" if hasattr(module, "_hf_hook") else "forward"


def _obstacle(module: nn.Module) -> str | None:
    if type(module) not in FORWARDS:
        return f"it is of the subclass {type(module).__name__}. Call gloam.accelerate before sharding the model"
    forward = getattr(module, _forward_attribute(module))
    is_original = getattr(forward, "__func__", None) is type(module).forward
    is_patched = isinstance(forward, partial) and forward.func in (_route, calls.forward)
    if not (is_original or is_patched):
        return "something else has replaced its forward pass"
    if isinstance(module, glm5_next.Glm5NextTextIndexer) and not module.index_kpool_always_select_tail:
        return "index_kpool_always_select_tail is false"
    return None
