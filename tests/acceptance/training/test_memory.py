"""What must never be in memory at once."""

import json
import subprocess
import sys

import pytest

import layouts
import product
import tiny

# A child's peak starts at its parent's size, so a small process stands between the tests and gloam.
MEASURE = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024)
"""


def peak_bytes(*words: object) -> int:
    command = [sys.executable, "-c", MEASURE, *product.command(*words)]
    return int(subprocess.run(command, stdout=subprocess.PIPE, timeout=product.TIMEOUT, check=True).stdout)


@pytest.fixture
def resized(tmp_path, glm):
    def write(name: str, **sizes):
        config = {key: value for key, value in tiny.read_config(glm).items() if not isinstance(value, list)}
        (tmp_path / "sizes.json").write_text(json.dumps(config | {"index_topk_pattern": None} | sizes))
        product.run("init --config", tmp_path / "sizes.json", "--output-dir", tmp_path / name)
        return tmp_path / name

    return write


def test_a_step_holds_no_square_of_scores_and_no_whole_logits(tmp_path, resized):
    """Both would grow by three quarters of `length` squared floats."""
    length = 2**14
    narrow = dict(hidden_size=16, intermediate_size=16, num_attention_heads=1, num_key_value_heads=1, index_n_heads=2)
    model = resized("model", num_hidden_layers=1, vocab_size=length * 3 // 2, **narrow)
    options = f"--overwrite --tuner full --indexer-loss-coef 1 --max-length {length}"
    half, whole = (
        peak_bytes(
            *product.training(model, layouts.write_samples(tmp_path / "d.jsonl", [n]), tmp_path / "out", options)
        )
        for n in (length // 2, length)
    )
    assert whole - half < 0.2 * 4 * length**2


def test_merging_and_saving_hold_a_few_tensors_and_not_the_model(tmp_path, resized):
    sizes = dict(hidden_size=512, intermediate_size=2048, first_k_dense_replace=100)
    dataset = layouts.write_samples(tmp_path / "d.jsonl", [9])
    peaks, weights = [], []
    for layers in (2, 16):
        model, run = resized(f"model{layers}", num_hidden_layers=layers, **sizes), tmp_path / f"run{layers}"
        product.train(model, dataset, run, "--lora-rank 1 --target-modules up_proj,down_proj")
        export = [
            "export --save-dtype bfloat16 --model",
            model,
            "--adapter",
            run / "final",
            "--output-dir",
            run / "out",
        ]
        peaks.append(peak_bytes(*export))
        weights.append((model / "model.safetensors").stat().st_size)
    assert peaks[1] - peaks[0] < 0.2 * (weights[1] - weights[0])
