"""Runs on a GPU. Without one they run on the mock, a second kind of device that refuses tensors on the wrong side."""

import json

import pytest
import torch

import checks
import layouts
import product
import quantized
import reference
import tiny
from gpus import CUDA, HAS_GPU, use_mock
from layouts import CP, EP, PP, TP

OFFLOAD = "--offload base,activations,optimizer"
LAYOUTS = {
    "dp2-zero3": "--nproc 2 --zero 3",
    "tp2-ep2": f"--nproc 2 {TP} 2 {EP} 2",
    "cp2-pp2": f"--nproc 4 {CP} 2 {PP} 2 --micro-batch-tokens 50",
}


@pytest.fixture(autouse=True)
def device(monkeypatch):
    if not HAS_GPU:
        use_mock(monkeypatch)


@pytest.fixture(params=["float32", "bfloat16"])
def dtype(request):
    return request.param


def step_is_right(work, dtype, tuner, model, *options, **more):
    """float32 is held against transformers. bfloat16 turns top-k choices, which `verify` replays in float32.

    Its samples are short because it runs the emulated kernels.
    """
    if dtype == "float32":
        return {"full": checks.full_step, "lora": checks.lora_step}[tuner](work, model, CUDA, *options, **more)
    samples = layouts.write_samples(work / "samples.jsonl", [37, 7, 22])
    return layouts.verifies(model, samples, CUDA, "--dtype bfloat16 --tuner", tuner, *options)


def device_peak(model, samples, output, *options) -> int:
    [step] = product.train(model, samples, output, "--max-steps 1", *options)
    return step["peak_device_memory_bytes"]


def on_layouts(**more):
    return pytest.mark.parametrize("layout", [pytest.param(flags, id=name) for name, flags in (more | LAYOUTS).items()])


@pytest.mark.parametrize(
    "family", ["glm_moe_dsa", "glm5_next", "deepseek_v32", "llama", "granitemoehybrid", "glm4_moe", "qwen3_5_moe_text"]
)
def test_a_full_step_has_the_reference_gradients(tmp_path, model, family, dtype):
    step_is_right(tmp_path, dtype, "full", model(family))


def test_a_lora_step_on_fp8_has_the_reference_gradients(tmp_path, glm, dtype):
    fp8 = tiny.write_fp8(glm, tmp_path / "fp8", block=32)
    truth = tiny.write_weights(tmp_path / "truth", tiny.dequantize(tiny.read_weights(fp8), 32), tiny.read_config(glm))
    step_is_right(tmp_path, dtype, "lora", fp8, OFFLOAD, "--micro-batch-tokens 50", truth=truth)


@pytest.mark.parametrize(
    ("layout", "attention", "options"),
    [
        ("modelopt-nvfp4", "modelopt-fp8", OFFLOAD),
        ("nvfp4", "nvfp4", f"--nproc 2 {TP} 2 {EP} 2"),
        ("mxfp4", None, ""),
        ("int4-asymmetric", "fp8-channel", "--nproc 2 --zero 3"),
        ("awq", "awq", OFFLOAD),
        ("awq", None, "--nproc 2"),
        ("gptq-v2-act-order", "gptq-v2-act-order", OFFLOAD),
    ],
)
def test_a_lora_step_on_four_bits_has_the_reference_gradients(tmp_path, dtype, layout, attention, options):
    stored, plain = quantized.write(layout, "glm_moe_dsa", tmp_path, attention)
    step_is_right(tmp_path, dtype, "lora", stored, options, truth=plain)


def test_nested_recomputation_from_the_host_has_the_reference_gradients(tmp_path, model, dtype):
    step_is_right(tmp_path, dtype, "lora", model("glm5_next"), OFFLOAD, "--recompute nested --micro-batch-tokens 50")


def test_logprobs_are_those_of_transformers(tmp_path, glm):
    checks.logprobs_match(tmp_path, glm, reference.load(glm), CUDA, "--offload base --micro-batch-tokens 50")


def test_logprobs_in_bfloat16_stay_close_to_float32(tmp_path, dataset):
    """With no top-k choice to turn. Rounding to 8 bits at each of some 100 operations comes to a few percent."""
    model = tiny.write_model("glm_moe_dsa", tmp_path / "model", **tiny.NO_CHOICE)
    exact = torch.cat(product.logprobs(model, dataset, "--device cpu"))
    found = torch.cat(product.logprobs(model, dataset, CUDA, "--dtype bfloat16 --offload base --micro-batch-tokens 50"))
    assert 0 < (found - exact).norm() < 0.05 * (exact - exact.mean()).norm()


def test_generate_gives_the_tokens_of_the_cpu(chat_model):
    def ids(device):
        return product.report(
            "generate --dtype float32 --prompt Hello --temperature 0 --max-new-tokens 24 --model", chat_model, device
        )["ids"]

    assert ids(CUDA) == ids("--device cpu")


@on_layouts()
def test_each_layout_has_the_reference_gradients(tmp_path, model, layout, dtype):
    step_is_right(tmp_path, dtype, "full", model("glm5_next"), layout)


@on_layouts(alone="")
def test_offloading_changes_no_bit(tmp_path, glm, dataset, layout):
    fp8 = tiny.write_fp8(glm, tmp_path / "fp8", block=32)
    options = CUDA, "--tuner lora --dtype bfloat16 --max-steps 2 --learning-rate 0.01 --micro-batch-tokens 50", layout
    product.train(fp8, dataset, tmp_path / "resident", *options)
    product.train(fp8, dataset, tmp_path / "offloaded", *options, OFFLOAD)
    checks.assert_same_bits(tmp_path / "offloaded/final", tmp_path / "resident/final")


def test_offloading_keeps_the_base_off_the_device(tmp_path, dataset):
    deep = tiny.write_model("llama", tmp_path / "deep", num_hidden_layers=16, hidden_size=512, intermediate_size=4096)
    base_bytes = (deep / "model.safetensors").stat().st_size
    options = CUDA, "--tuner lora --recompute layer --lora-rank 2"
    resident = device_peak(deep, dataset, tmp_path / "resident", *options)
    offloaded = device_peak(deep, dataset, tmp_path / "offloaded", *options, OFFLOAD)
    assert resident - offloaded > 0.8 * base_bytes


def test_adamw_with_its_state_on_the_host_steps_as_in_torch(tmp_path, glm):
    checks.adamw_steps(tmp_path, glm, CUDA, "--offload optimizer,activations")


def test_offloaded_state_is_saved_whole(tmp_path, glm, dataset, dtype):
    options = CUDA, "--tuner lora --max-steps 3 --save-steps 1 --learning-rate 0.01 --dtype", dtype
    product.train(glm, dataset, tmp_path / "whole", *options)
    product.train(glm, dataset, tmp_path / "cut", *options, OFFLOAD)
    checks.assert_same_bits(tmp_path / "cut/checkpoint-2/trainer", tmp_path / "whole/checkpoint-2/trainer")


@pytest.mark.parametrize("family", ["glm_moe_dsa", "glm5_next"])
def test_the_kernels_run_and_pass_verify_at_the_published_head_sizes(tmp_path, family):
    """The emulator is slow, so without a GPU there are few heads and tokens."""
    heads, slots, lengths = (64, 2048, [7000, 2500, 90]) if HAS_GPU else (2, 8, [40, 5])
    sizes = dict(num_attention_heads=heads, num_key_value_heads=heads, kv_lora_rank=512, v_head_dim=256)
    sizes |= dict(index_n_heads=32, index_head_dim=128, index_topk=slots, hidden_size=256, q_lora_rank=128)
    if family == "glm_moe_dsa":
        sizes |= dict(qk_nope_head_dim=192, qk_rope_head_dim=64, num_hidden_layers=3, index_topk_pattern="FSF")
    else:
        sizes |= dict(qk_nope_head_dim=256, linear_num_heads=heads // 2, linear_head_dim=128)
    fp8 = tiny.write_fp8(tiny.write_model(family, tmp_path / "plain", **sizes), tmp_path / "fp8")
    samples = layouts.write_samples(tmp_path / "samples.jsonl", lengths)
    report = layouts.verifies(fp8, samples, CUDA, "--dtype bfloat16 --tuner lora --max-length 8192")
    launched = " ".join(report["gpu_kernels"])
    of_hybrids = ["KDA", "mixing of streams"] if family == "glm5_next" else []
    for kernel in ["sparse attention's weights", "key gradients", "indexer", "FP8", *of_hybrids]:
        assert kernel in launched


@pytest.mark.skipif(HAS_GPU, reason="only the mock counts exact bytes")
def test_offloading_takes_every_layers_input_off_the_card(tmp_path, dtype):
    """The first layer's is also the embedding's output. A large vocabulary puts the peak in the head."""
    tokens = 200
    model = tiny.write_model("llama", tmp_path / "model", vocab_size=16384)
    samples = layouts.write_samples(tmp_path / "samples.jsonl", [tokens])
    config = tiny.read_config(model)
    options = CUDA, "--tuner lora --batch-size 1 --recompute layer --dtype", dtype
    kept = device_peak(model, samples, tmp_path / "kept", *options)
    offloaded = device_peak(model, samples, tmp_path / "offloaded", *options, "--offload activations")
    assert (
        kept - offloaded
        == config["num_hidden_layers"] * tokens * config["hidden_size"] * getattr(torch, dtype).itemsize
    )


@pytest.mark.skipif(HAS_GPU, reason="only the mock counts exact bytes")
def test_plan_counts_what_sinkhorn_iterations_keep(tmp_path):
    """With the peak in the head and the embedding in training, every connection holds its share."""
    samples = layouts.write_samples(tmp_path / "samples.jsonl", [400])
    options = "--dtype float32 --tuner full --batch-size 1 --recompute none"

    def peaks(iterations):
        folder = tmp_path / f"model-{iterations}"
        model = tiny.write_model("glm5_next", folder, vocab_size=32768, hc_sinkhorn_iters=iterations)
        planned = product.report("plan --device-memory 80GB --model", model, "--dataset", samples, options)
        measured = device_peak(model, samples, tmp_path / f"run-{iterations}", CUDA, options)
        return torch.tensor([planned["peak_memory_bytes"], measured])

    planned, measured = (peaks(20) - peaks(5)).tolist()
    assert measured > 0
    assert planned == pytest.approx(measured, rel=0.15)


@pytest.mark.skipif(HAS_GPU, reason="only the mock's memory can be set")
def test_verify_recomputes_on_a_card_too_small_for_the_plain_activations(tmp_path, glm, monkeypatch):
    samples = layouts.write_samples(tmp_path / "samples.jsonl", [400])
    options = CUDA, "--dtype float32 --tuner lora --attention expanded --batch-size 1"
    assert not any("recomputation" in gap for gap in layouts.verifies(glm, samples, *options)["not_exercised"])
    kept, recomputed = (
        device_peak(glm, samples, tmp_path / level, *options, "--recompute", level) for level in ("none", "layer")
    )
    assert kept > 1.2 * recomputed
    monkeypatch.setenv("GLOAM_MOCK_BYTES", str((kept + recomputed) // 2))
    assert any("recomputation" in gap for gap in layouts.verifies(glm, samples, *options)["not_exercised"])


def test_the_run_says_what_runs_on_references(tmp_path, glm, dataset):
    def said(name, *options):
        return product.messages(*product.training(glm, dataset, tmp_path / name, CUDA, *options))

    assert "the CUDA ones need --dtype bfloat16" in said("float32")
    assert "heads of 32 + 8 channels and top-16 has no kernel" in said("bfloat16", "--dtype bfloat16")


@pytest.mark.skipif(HAS_GPU, reason="only the mock's kernels can be broken")
@pytest.mark.parametrize(
    ("broken", "instead", "keeps_its_kernel"),
    [("wgmma", "its version for other cards", True), ("sparse attention", "the slower reference", False)],
)
def test_a_kernel_that_fails_its_proof_steps_down_alone(tmp_path, monkeypatch, broken, instead, keeps_its_kernel):
    sizes = dict(num_attention_heads=2, num_key_value_heads=2, kv_lora_rank=512, qk_rope_head_dim=64, index_topk=8)
    sizes |= dict(index_head_dim=128, num_hidden_layers=2, index_topk_pattern="FS")
    model = tiny.write_model("glm_moe_dsa", tmp_path / "model", **sizes)
    samples = layouts.write_samples(tmp_path / "samples.jsonl", [24])
    monkeypatch.setenv("GLOAM_MOCK_BROKEN", broken)
    result = product.attempt(*layouts.verifying(model, samples, CUDA, "--tuner lora --json"))
    assert result.returncode == 0, result.stderr
    warning = [line for line in result.stderr.splitlines() if "the GPU kernel for" in line][-1]
    assert all(part in warning for part in ("absorbed attention", instead, "scripts/gpu-report"))
    launched = json.loads(result.stdout)["gpu_kernels"]
    assert "RMS norm" in launched
    assert ("sparse attention" in launched) == keeps_its_kernel


@pytest.mark.skipif(HAS_GPU, reason="only the mock counts waits")
def test_the_host_waits_once_in_a_layer_with_experts(tmp_path, glm, dataset, monkeypatch):
    def waits(layers):
        monkeypatch.setenv("GLOAM_MOCK_WAITS", str(file := tmp_path / f"waits-{layers}"))
        counts = []
        for steps in (4, 5):  # The first steps also look for dead gradients.
            file.write_text("")
            options = CUDA, "--dtype bfloat16 --tuner lora --recompute none --layers", layers, "--max-steps", steps
            product.train(glm, dataset, tmp_path / f"out-{layers}-{steps}", *options)
            counts.append(len(file.read_text().splitlines()))
        return counts[1] - counts[0]

    assert waits(5) - waits(2) == 3


def test_offloading_that_cannot_act_is_refused(tmp_path, glm, dataset):
    def refusal(*options):
        return product.error(*product.training(glm, dataset, tmp_path / "out", *options), status=2)

    assert "computes on the CPU" in refusal("--device cpu --offload base")
    assert "freezes no matrix" in refusal(CUDA, "--offload base --tuner full")
    assert "--recompute layer" in refusal(CUDA, "--offload activations --recompute none")
    assert "activations?" in refusal(CUDA, "--offload activation")


def test_a_missing_gpu_is_named(glm, dataset, monkeypatch):
    monkeypatch.delenv("GLOAM_GPU_MODULE", raising=False)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    evaluate = "eval --model", glm, "--dataset", dataset
    assert "--device cpu" in product.error(*evaluate, CUDA)
    product.run(*evaluate)


def test_a_gpu_that_nobody_asked_for_and_that_cannot_be_used_is_a_warning(glm, dataset, monkeypatch):
    monkeypatch.setenv("GLOAM_GPU_MODULE", str(glm / "no-module.so"))
    assert "warning: this run computes on the CPU" in product.messages("eval --model", glm, "--dataset", dataset)
