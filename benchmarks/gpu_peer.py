"""What gloam is measured against on a GPU: LoRA by transformers and PEFT, in bfloat16, on random weights of their own.

The peer gets what makes it fast: fused attention and AdamW, grouped matmuls for the experts, no recomputation, and no
padding, since it takes the samples singly. transformers uses fla-core for KDA if that is installed.
"""

import copy
import time

import peft
import torch
import transformers
from gpu_workloads import Model, Workload

RANK, ALPHA = 16, 32  # gloam's defaults


def new_network(model: Model) -> transformers.PreTrainedModel:
    config = transformers.AutoConfig.for_model(**copy.deepcopy(model.config))
    options = dict(dtype=torch.bfloat16, attn_implementation="sdpa")
    if "n_routed_experts" in model.text:
        options["experts_implementation"] = "grouped_mm"
    if "vision_config" in model.config:
        return transformers.AutoModelForImageTextToText.from_config(config, **options)
    return transformers.AutoModelForCausalLM.from_config(config, **options)


def time_steps(workload: Workload, steps: int, device: str) -> tuple[list[float], int]:
    """The seconds of each step, and the peak of this process's memory on the GPU."""
    with torch.device(device):
        base = new_network(workload.model)
        samples = [torch.randint(2, workload.model.text["vocab_size"], (length,)) for length in workload.lengths]
    attention = rf".+\.self_attn\.(?:{'|'.join(workload.targets)})"
    network = peft.get_peft_model(base, peft.LoraConfig(r=RANK, lora_alpha=ALPHA, target_modules=attention))
    network.train()
    factors = [parameter for parameter in network.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(factors, lr=1e-5, weight_decay=0, fused=True)

    def timed_step() -> float:
        start = time.perf_counter()
        for ids in samples:
            with torch.autocast(device, torch.bfloat16):
                [logits] = network(input_ids=ids[None], use_cache=False).logits
            total = torch.nn.functional.cross_entropy(logits[:-1].float(), ids[1:], reduction="sum")
            total.div(workload.tokens).backward()
        torch.nn.utils.clip_grad_norm_(factors, 1)
        optimizer.step()
        optimizer.zero_grad()
        torch.get_device_module(device).synchronize()
        return time.perf_counter() - start

    seconds = [timed_step() for _ in range(steps)]
    return seconds, torch.cuda.max_memory_allocated() if device == "cuda" else 0
