"""The benchmarks of whole steps on a GPU, as far as a CPU can check them."""

import json
import math
import re
import subprocess
import sys
from pathlib import Path

import gpu_hollow
import gpu_random
import gpu_steps
import pytest
import torch
from gpu_workloads import MODELS, WORKLOADS, Model, causal_pairs, needed_flops, prepare_training, shrunk, shrunk_model
from safetensors import safe_open

import product
import tiny

each_model = pytest.mark.parametrize("described", MODELS.values(), ids=MODELS)


def initialize(model: Model, work: Path) -> Path:
    (config := work / "described.json").write_text(json.dumps(model.config))
    product.run("init --config", config, "--save-dtype", model.stored_as, "--output-dir", work / "initial")
    return work / "initial"


def header(folder: Path) -> dict[str, tuple[str, tuple[int, ...]]]:
    with safe_open(folder / "model.safetensors", "pt") as file:
        slices = {name: file.get_slice(name) for name in sorted(file.keys())}
        return {name: (tensor.get_dtype(), tuple(tensor.get_shape())) for name, tensor in slices.items()}


def quantization(folder: Path) -> dict | None:
    return tiny.read_config(folder).get("quantization_config")


def run_benchmark(*words: object) -> subprocess.CompletedProcess[str]:
    command = [sys.executable, gpu_steps.__file__, "--rehearse", *map(str, words)]
    return subprocess.run(command, capture_output=True, text=True, check=False)


@each_model
def test_a_hollow_model_has_the_form_that_init_writes(tmp_path: Path, described: Model) -> None:
    small = shrunk_model(described)
    initial = initialize(small, tmp_path)
    gpu_hollow.write_hollow_model(small, tmp_path / "hollow")
    assert header(tmp_path / "hollow") == header(initial) == gpu_hollow.tensor_shapes(small)
    hollow, written = (tiny.text_config(folder) for folder in (tmp_path / "hollow", initial))
    assert hollow.items() <= written.items()  # `init` adds the keys that servers read.
    assert quantization(tmp_path / "hollow") == quantization(initial)


@each_model
def test_a_hollow_model_at_full_width_fits_its_config_and_takes_no_room(tmp_path: Path, described: Model) -> None:
    gpu_hollow.write_hollow_model(described, tmp_path)
    found = product.report("inspect --model", tmp_path)
    assert (found["from"], found["missing"], found["misshapen"], found["unknown"]) == ("files", [], [], [])
    assert (tmp_path / "model.safetensors").stat().st_blocks * 512 < found["bytes"] / 1000


def test_a_hollow_model_trains(tmp_path: Path) -> None:
    workload = shrunk(WORKLOADS["glm52-experts"])
    gpu_hollow.write_hollow_model(workload.model, tmp_path / "hollow")
    product.run(*map(product.Word, prepare_training(workload, tmp_path / "hollow", tmp_path)), "--max-steps 1")
    [step] = product.steps(tmp_path / "run")
    assert step["loss"] == pytest.approx(math.log(workload.model.text["vocab_size"]))  # Every logit is zero.


def test_a_random_model_repeats_its_experts_but_not_their_routers(tmp_path: Path) -> None:
    small = shrunk_model(MODELS["flash"])
    distinct, experts = small.text["num_experts_per_tok"], small.text["n_routed_experts"]
    gpu_random.write_random_model(small, tmp_path / "random")
    written = tiny.read_weights(tmp_path / "random")
    for name, drawn in tiny.read_weights(initialize(small.with_text(n_routed_experts=distinct), tmp_path)).items():
        if name.endswith(".gate.weight"):
            assert len(written[name].float().unique(dim=0)) == experts
        elif name.endswith(".e_score_correction_bias"):
            assert written[name].equal(torch.zeros(experts))
        else:
            for copy in (name, name.replace(".experts.1.", f".experts.{distinct + 1}.")):
                assert written[copy].float().equal(drawn.float()), copy


@pytest.mark.parametrize("most_keys", [1, 4, 9, 100])
def test_pairs_are_those_of_a_mask(most_keys: int) -> None:
    masks = [torch.ones(length, length).tril().triu(1 - most_keys) for length in (9, 3)]
    assert causal_pairs((9, 3), most_keys) == sum(mask.sum() for mask in masks)


def test_the_limits_stay_comparable_with_recorded_figures() -> None:
    assert {name: round(needed_flops(workload) / 1e9) for name, workload in WORKLOADS.items()} == {
        "llama-4k": 68068,
        "glm47-4k": 28125,
        "glm47-full": 38064,
        "glm52-chat": 73435,
        "glm52-8k": 40089,
        "glm52-32k": 166074,
        "glm52-experts": 40089,
        "flash-4k": 52247,
        "flash-32k": 212803,
    }


def test_kernels_are_added_up_by_name(tmp_path: Path) -> None:
    events = [
        dict(cat="kernel", name="void at::native::(anonymous namespace)::fill<float>()", dur=1500),
        dict(cat="gpu_memcpy", name="Memcpy HtoD", dur=2000),
        dict(cat="kernel", name="void at::native::(anonymous namespace)::fill<float>()", dur=1000),
        dict(cat="cpu_op", name="aten::mm", dur=9000),
        dict(name="process_name"),
    ]
    (profile := tmp_path / "profile.json").write_text(json.dumps({"traceEvents": events}))
    assert [" ".join(line.split()) for line in gpu_steps.kernel_table(profile, 1)] == [
        "4.5 ms in 3 launches: all kernels and copies",
        "2.5 ms in 2 launches: fill<float>()",
    ]


def test_a_failure_or_a_missed_threshold_fails_the_benchmark_at_its_end() -> None:
    result = run_benchmark(
        "glm52-8k", "llama-4k", "--only", "gloam", "--limit", 1e9, "--options=--target-modules v_proj"
    )
    assert result.returncode == 1
    assert re.search(r"glm52-8k failed\nllama-4k is below \d+% of the limit\n$", result.stderr), result.stderr
    assert "gloam: error: " in result.stdout


@pytest.mark.slow
def test_a_rehearsal_gives_figures_for_every_workload() -> None:
    result = run_benchmark()
    assert result.returncode == 0, result.stdout + result.stderr
    sections = dict(re.findall(r"^(\S+): .*\n((?:  .*\n)+)", result.stdout, re.MULTILINE))
    assert sections.keys() == WORKLOADS.keys()
    for name, workload in WORKLOADS.items():
        sides = re.findall(r"(\w+) +\d+ ms a step, +\d+% of the limit", sections[name])
        assert sides == (["gloam", "peer"] if workload.has_peer else ["gloam"])
