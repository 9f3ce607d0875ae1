"""How vLLM, SGLang and transformers decide from a config which of a checkpoint's matrices are FP8.

The servers' rules are restated from their `is_layer_skipped` and their models' tables of stacked weights.
"""

import re
from collections import defaultdict
from pathlib import Path

import torch
from transformers.quantizers.quantizers_utils import should_convert_module

import tiny

STACKS = [
    {"gate_proj", "up_proj"},
    {"q_a_proj", "kv_a_proj_with_mqa"},
    {"q_proj", "k_proj", "v_proj", "b_proj", "f_a_proj", "g_a_proj"},
    {"f_b_proj", "g_b_proj"},
]


def vllm_skips(module: str, listed: list[str]) -> bool:
    return any(module in entry for entry in listed) if module.endswith(".experts") else module in listed


def sglang_skips(module: str, listed: list[str]) -> bool:
    path = "." + module.replace("language_model.", "") + "."
    return any(f".{entry}." in path for entry in listed)


def transformers_skips(module: str, listed: list[str]) -> bool:
    return not should_convert_module(module, listed)


def assert_loadable(folder: Path) -> None:
    """Each loader expects every linear layer in the precision that it has, and stacks only matrices of one."""
    weights, scheme = tiny.read_weights(folder), tiny.read_config(folder)["quantization_config"]
    listed = scheme.get("ignored_layers", scheme.get("modules_to_not_convert", []))
    stacks = defaultdict(set)
    for name, tensor in weights.items():
        is_fp8 = tensor.dtype == torch.float8_e4m3fn
        assert (name + "_scale_inv" in weights) == is_fp8, name
        if tensor.ndim != 2 or not name.endswith(".weight") or "visual" in name:
            continue
        module = re.sub(r"(?<=\.experts)\..*|\.weight$", "", name)
        parent, _, last = module.rpartition(".")
        stacks[parent, next((min(stack) for stack in STACKS if last in stack), last)].add(is_fp8)
        for skips in (vllm_skips, sglang_skips, transformers_skips):
            assert skips(module, listed) != is_fp8, f"{skips.__name__} is wrong about {name}"
    assert not [stack for stack, precisions in stacks.items() if len(precisions) > 1]
