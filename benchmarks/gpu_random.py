"""Checkpoints at full width with random weights.

Drawing and quantizing 30 GB would take many minutes. So `gloam init` draws as many experts as a token takes, and the
other experts repeat their values.
"""

import json
import re
import tempfile
from pathlib import Path

import torch
from gpu_hollow import WEIGHTS_FILE, write_hollow_model
from gpu_workloads import Model
from jobs import gloam
from safetensors.torch import load_file

EXPERT_NUMBER = re.compile(r"(?<=\.experts\.)\d+")
ROUTER_DEVIATION = 0.02  # as `gloam init` draws a matrix


def initial_tensors(model: Model, work: Path) -> dict[str, torch.Tensor]:
    config = work / "drawn.json"
    config.write_text(json.dumps(model.config))
    gloam("init", "--config", config, "--save-dtype", model.stored_as, "--output-dir", work / "drawn")
    return {name: tensor for file in work.glob("drawn/*.safetensors") for name, tensor in load_file(file).items()}


def write_random_model(model: Model, folder: Path) -> None:
    """The folder must be new. It appears only when it is complete."""
    experts, distinct = model.text.get("n_routed_experts"), model.text.get("num_experts_per_tok", 1)
    generator = torch.Generator().manual_seed(0)
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        drawn = initial_tensors(model.with_text(n_routed_experts=distinct) if experts else model, Path(scratch))
        staged = Path(scratch, "staged")
        starts = write_hollow_model(model, staged)
        with (staged / WEIGHTS_FILE).open("r+b") as file:
            for name, start in starts.items():
                if name.endswith(".e_score_correction_bias"):  # stays zero
                    continue
                tensor = drawn[EXPERT_NUMBER.sub(lambda number: str(int(number[0]) % distinct), name)]
                if experts and name.endswith(".gate.weight"):  # a row of its own for each, or they would tie
                    tensor = tensor.new_empty(experts, tensor.size(1)).normal_(0, ROUTER_DEVIATION, generator=generator)
                file.seek(start)
                file.write(tensor.view(torch.uint8).numpy().data)
        staged.rename(folder)
