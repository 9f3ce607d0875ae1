"""Usage: score_with_transformers.py MODEL DATASET

Prints the loss that transformers computes on rows of input_ids that all have one length.
"""

import json
import sys
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM


@torch.no_grad()
def main(folder: Path, dataset: Path) -> None:
    model, report = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    if report["missing_keys"]:
        sys.exit(f"transformers misses {sorted(report['missing_keys'])}")
    samples = torch.tensor([json.loads(line)["input_ids"] for line in dataset.read_text().splitlines()])
    total = sum(len(ids) * model(input_ids=ids, labels=ids, use_cache=False).loss.item() for ids in samples.split(8))
    print(f"in transformers\t{total / len(samples)}")


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]))
