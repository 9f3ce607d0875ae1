"""On a GPU a layer's experts are stacked. Here the stacks meet adapters, ranks, offloading and the optimizers."""

import shutil
from pathlib import Path

import pytest
import torch
from pytest import approx

import checks
import layouts
import product
import reference
import tiny
from files import RELEASED
from gpus import CUDA, HAS_GPU, use_mock
from layouts import EP

ADAPTED = "--tuner lora --target-modules all-linear,experts --lora-rank 5"

# Three replicas share eight experts, so some of their borders cut through a matrix.
LAYOUTS = {
    "alone": "",
    "zero1-muon": "--nproc 3 --zero 1 --optimizer muon",
    "zero3-nora": "--nproc 3 --zero 3 --nora on --recompute layer",
    "ep2-partial-offloaded": f"--nproc 2 {EP} 2 --recompute partial --offload base,optimizer --micro-batch-tokens 30",
}


@pytest.fixture(autouse=True)
def device(monkeypatch):
    if not HAS_GPU:
        use_mock(monkeypatch)


@pytest.fixture(scope="module")
def fp8(model, tmp_path_factory):
    return tiny.write_fp8(model("glm_moe_dsa"), tmp_path_factory.mktemp("fp8") / "model", block=32)


@pytest.fixture
def few(tmp_path):
    """So few tokens that some experts get none."""
    return layouts.write_samples(tmp_path / "few.jsonl", [21, 3, 4])


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_adapters_on_experts_train_as_on_the_cpu(tmp_path, fp8, few, layout):
    options = ADAPTED, "--threads 1 --max-steps 3 --learning-rate 0.01 --adam-epsilon 1e-2", layout
    on_cpu = product.train(
        fp8, few, tmp_path / "cpu", *(o.replace("--offload base,optimizer", "") for o in options), "--device cpu"
    )
    on_gpu = product.train(fp8, few, tmp_path / "gpu", *options, CUDA)
    for key in ("loss", "grad_norm"):
        assert [step[key] for step in on_gpu] == approx([step[key] for step in on_cpu], rel=1e-4)
    found, right = (tiny.read_weights(tmp_path / run / "final") for run in ("gpu", "cpu"))
    torch.testing.assert_close(found, right, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_grouped_matmuls_pass_verify(fp8, few, layout):
    layouts.verifies(fp8, few, CUDA, "--dtype bfloat16", ADAPTED, layout)


def test_muon_takes_each_expert_by_itself(tmp_path, glm):
    checks.muon_steps(tmp_path, glm, CUDA, "--nproc 3 --threads 1", split=True)


def test_muon_in_bfloat16_stays_close_to_float32(tmp_path):
    """With no choice to turn, the two differ by the rounding of the gradients and of the five iterations."""
    model = tiny.write_model("glm_moe_dsa", tmp_path / "model", **tiny.NO_CHOICE)
    samples = layouts.write_samples(tmp_path / "samples.jsonl", [90, 80, 70])
    before = checks.flat(tiny.read_weights(model))

    def update(dtype):
        options = CUDA, "--tuner full --train-only *_proj --optimizer muon --learning-rate 0.1 --dtype", dtype
        product.train(model, samples, tmp_path / dtype, *options)
        return checks.flat(tiny.read_weights(tmp_path / dtype / "final")) - before

    exact, rounded = update("float32"), update("bfloat16")
    assert rounded.norm() == approx(exact.norm(), rel=0.03)
    assert torch.cosine_similarity(rounded, exact, dim=0) > 0.95


def test_recomputation_changes_no_bit(tmp_path, model, few):
    options = (
        CUDA,
        ADAPTED,
        f"--dtype bfloat16 --max-steps 2 --learning-rate 0.01 --threads 1 --nproc 2 {EP} 2 --recompute",
    )
    for level in ("none", "partial", "layer"):
        product.train(model("glm5_next"), few, tmp_path / level, *options, level)
    checks.assert_same_bits(tmp_path / "partial/final", tmp_path / "none/final")
    checks.assert_same_bits(tmp_path / "layer/final", tmp_path / "none/final")


def test_a_run_resumes_to_the_same_bits(tmp_path, fp8, few):
    options = CUDA, ADAPTED, "--dtype bfloat16 --max-steps 3 --save-steps 1 --learning-rate 0.01", LAYOUTS["zero3-nora"]
    product.train(fp8, few, tmp_path / "whole", *options)
    cut = shutil.copytree(tmp_path / "whole", tmp_path / "cut")
    for later in ("final", "checkpoint-2", "checkpoint-3"):
        shutil.rmtree(cut / later)
    product.train(fp8, few, cut, *options, "--resume")
    checks.assert_same_bits(cut / "final", tmp_path / "whole/final")


def test_released_experts_resume_in_stacks(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(RELEASED, tmp_path / "released"))
    product.run("train full.yaml --resume", CUDA)
    found, recorded = ([step["loss"] for step in product.steps(folder / "full")] for folder in (Path.cwd(), RELEASED))
    assert found == approx(recorded, rel=1e-4)


def test_experts_that_differ_go_one_by_one_and_say_so(tmp_path, glm, few):
    options = CUDA, "--tuner full --freeze experts.3"
    assert "experts one by one" in product.messages(*product.training(glm, few, tmp_path / "out", *options))
    layouts.verifies(glm, few, *options, "--dtype bfloat16")


def test_a_stacked_adapter_gives_pefts_logprobs(tmp_path, glm):
    both = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
    adapter = tiny.write_peft_adapter(
        reference.load(glm), tmp_path / "adapter", target_modules=[], target_parameters=both
    )
    truth = reference.adapted(glm, adapter).merge_and_unload()
    checks.logprobs_match(tmp_path, glm, truth, CUDA, "--offload base --adapter", adapter)
