"""Decides for each call of a text model whether gloam's operations give exactly what transformers would."""

import warnings
from typing import Any

import torch
from torch import Tensor
from transformers import Cache, DynamicCache
from transformers.models.glm_moe_dsa.modeling_glm_moe_dsa import GlmMoeDsaModel

from gloam import caches, releases
from gloam.fallback import FallbackWarning
from gloam.packing import Packing


def forward(
    model: Any,
    input_ids: Tensor | None = None,
    attention_mask: Any = None,
    position_ids: Tensor | None = None,
    cache: Cache | None = None,
    inputs_embeds: Tensor | None = None,
    use_cache: bool | None = None,
    **options: Any,
) -> Any:
    """Runs the model's own forward pass, with a Packing as every layer's mask if gloam can serve the call."""
    cache = options.pop("past_key_values", cache)
    tokens = inputs_embeds if input_ids is None else input_ids
    if tokens is not None:  # or else transformers objects
        real = torch.ones(tokens.shape[:2], dtype=torch.bool, device=tokens.device)
        obstacle = (
            _obstacle_in_cache(cache)
            or _obstacle_in_mask(attention_mask, real.shape)
            or _obstacle_in_precision(model.dtype, tokens.device.type)
            or _obstacle_in_options(model, options)
        )
        if obstacle:
            message = f"gloam leaves this call to transformers' own code, because {obstacle}."
            warnings.warn(message, FallbackWarning, stacklevel=1)
        else:
            if attention_mask is not None:
                packing = Packing.of(attention_mask.to(real))
            elif cache is None and _separates_samples(model, use_cache):
                packing = Packing.of(real, position_ids)
            else:
                packing = Packing.of(real)
            attention_mask = dict.fromkeys(model.config.layer_types, packing)
    return type(model).forward(
        model,
        input_ids=input_ids,
        attention_mask=attention_mask,
        position_ids=position_ids,
        inputs_embeds=inputs_embeds,
        use_cache=use_cache,
        **{caches.keyword(): cache},
        **options,
    )


def _separates_samples(model: Any, use_cache: bool | None) -> bool:
    """Whether transformers takes a jump in the positions for the start of a sample. It does not while it caches."""
    wants_cache = model.config.use_cache if use_cache is None else use_cache
    recomputes = model.gradient_checkpointing and model.training
    return _packs_by_position(model) and (recomputes or not wants_cache)


def _packs_by_position(model: Any) -> bool:
    """Otherwise only cu_seq_lens_q can separate samples, in the layers that heed it."""
    return releases.is_oldest() and isinstance(model, GlmMoeDsaModel)


def _obstacle_in_cache(cache: Cache | None) -> str | None:
    if cache is None:
        return None
    if type(cache) is not DynamicCache:
        return f"it has a {type(cache).__name__}"
    if any(getattr(layer, "record_past", False) for layer in cache.layers):
        return "its cache records the past, to roll it back"
    return "it continues from a cache" if cache.get_seq_length() > 0 else None


def _obstacle_in_mask(mask: object, shape: torch.Size) -> str | None:
    if mask is None:
        return None
    if not isinstance(mask, Tensor) or mask.shape != shape:
        return "its attention mask is not of the shape [batch, length]"
    stretches = (mask.bool().int().diff(prepend=mask.new_zeros(len(mask), 1).int()) == 1).sum(1)
    if (stretches > 1).any():
        return "its attention mask has padding between tokens"
    return None if stretches.any() else "it has nothing but padding"


def _obstacle_in_precision(weights: torch.dtype, device: str) -> str | None:
    autocast = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else weights
    others = [dtype for dtype in (weights, autocast) if dtype not in (torch.float32, torch.bfloat16)]
    return f"it computes in {others[0]}" if others else None


def _obstacle_in_options(model: Any, options: dict[str, Any]) -> str | None:
    def setting(name: str) -> Any:
        return options.get(name, getattr(model.config, name, None))

    if setting("output_attentions"):
        return "it asks for the attention weights"
    if setting("is_causal") is False:
        return "its attention is not causal"
    if model.training and model.config.attention_dropout > 0:
        return "it has attention dropout"
    if options.get("cu_seq_lens_q") is not None and not _packs_by_position(model):
        return "it has cu_seq_lens_q, which only some of transformers' kernels heed"
    return None
