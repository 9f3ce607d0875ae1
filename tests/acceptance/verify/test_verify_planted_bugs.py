"""`verify` finds the bugs that other trainers have shipped, and names the tensors that they touch."""

import json

import pytest

import layouts
import mutants
import product
import tiny
from layouts import CP, TP, problems
from mutants import Patch

LAYERS = range(5)
DTYPES = ["float32", "bfloat16"]

GRADIENTS_TO_SEND = "const Tensors gradients = take_gradients(bucket);"


def before_sending(suffix: str, change: str) -> Patch:
    """`change` is C++, and acts on the `gradient` of each parameter whose name ends so."""
    return Patch(
        "engine/replicas.cpp",
        GRADIENTS_TO_SEND,
        f"""Tensors gradients = take_gradients(bucket);
            for (size_t member = 0; member < bucket.size(); ++member) {{
              Tensor& gradient = gradients[member];
              if (bucket[member]->name.ends_with("{suffix}")) {change};
            }}""",
    )


REDUCED_TWICE = before_sending("q_b_proj.lora_A.weight", "gradient = replicas.all_reduce(gradient)")
NEVER_REDUCED = Patch(
    "engine/replicas.cpp",
    "const Tensor part = sum.narrow(",
    """const Tensor own = transfer.received[parameter->placement.replicas->rank()];
       const Tensor part = (parameter->name.ends_with("o_proj.lora_B.weight") ? own : sum).narrow(""",
)
NORMS_TIMES_RANKS = before_sending("norm.weight", "gradient = gradient * replicas.size()")
OFF_BY_A_THOUSANDTH = before_sending("o_proj.lora_B.weight", "gradient = gradient * 1.001")
MASK_OFF_BY_A_RANK = Patch(
    "model/layers/indexer.cpp",
    "const ops::Runs runs = runs_within(layout.runs(), own);",
    """ops::Runs runs = runs_within(layout.runs(), own);
       const int64_t rank = std::atoi(std::getenv("RANK"));
       for (auto& run : runs) run.position = std::max<int64_t>(0, run.position - rank * run.rows.size());""",
)
MASK_IGNORES_PACKING = Patch(
    "model/layers/indexer.cpp",
    "const ops::Runs runs = runs_within(layout.runs(), own);",
    """ops::Runs runs = runs_within(layout.runs(), own);
       for (auto& run : runs) run.first_key *= std::atoi(std::getenv("RANK")) == 0;""",
)
ROUTED_WITHOUT_BIAS = Patch(
    "model/layers/sigmoid_router.cpp",
    ": steered, taken, choices)",
    ": scores.detach(), taken, choices)",
)
ABSORBED_WITHOUT_ADAPTER = Patch(
    "model/projection.cpp",
    "ops::absorb(scope_.backend(), x, weight(), rows)",
    "ops::absorb(scope_.backend(), x, {weight_->working}, rows)",
)


@pytest.fixture
def plant(tmp_path, monkeypatch):
    """From plant(patch) on, the test runs the patched program."""
    return lambda patch: monkeypatch.setenv("GLOAM", str(mutants.build_with(patch, tmp_path)))


@pytest.fixture
def packed(tmp_path):
    return layouts.write_samples(tmp_path / "packed.jsonl", [22, 7, 90, 41])


def failed_report(model, dataset, *options):
    result = product.attempt(*layouts.verifying(model, dataset, "--json", *options))
    assert result.returncode == 1 and result.stdout, result.stderr
    report = json.loads(result.stdout)
    assert not report["passed"]
    return report


def in_every_layer(factor):
    return {f"base_model.model.model.layers.{layer}.self_attn.{factor}" for layer in LAYERS}


def test_a_factor_reduced_twice_is_called_twice_too_large(plant, glm, packed):
    plant(REDUCED_TWICE)
    layout = f"--nproc 2 {TP} 2"
    wrong = in_every_layer("q_b_proj.lora_A.weight")
    assert problems(failed_report(glm, packed, layout), "gradients") == dict.fromkeys(wrong, "2.00 times too large")
    assert problems(failed_report(glm, packed, layout, "--dtype bfloat16"), "gradients").keys() == wrong

    as_text = product.attempt(*layouts.verifying(glm, packed, layout))
    [row] = [line for line in as_text.stdout.splitlines() if "WRONG" in line]
    assert "layers.*.self_attn.q_b_proj.lora_A.weight" in row and row.endswith("5 WRONG: 2.00 times too large")
    assert all(name in as_text.stdout for name in wrong)
    assert "Passed" not in as_text.stdout


def test_a_factor_never_reduced_is_named(plant, glm, packed):
    plant(NEVER_REDUCED)
    for dtype in DTYPES:
        report = failed_report(glm, packed, f"--nproc 2 {TP} 2 --dtype", dtype)
        assert problems(report, "gradients").keys() == in_every_layer("o_proj.lora_B.weight"), dtype


def test_a_fault_that_bfloat16_hides_is_found_by_the_step_in_float32(plant, glm, packed):
    plant(OFF_BY_A_THOUSANDTH)
    report = failed_report(glm, packed, "--nproc 2 --dtype bfloat16")
    assert problems(report, "gradients") == {}
    assert problems(report, "gradients in float32").keys() == in_every_layer("o_proj.lora_B.weight")


def test_norm_gradients_times_the_tensor_ranks_are_named_with_that_factor(plant, glm, packed):
    plant(NORMS_TIMES_RANKS)
    norms = [name for name in tiny.read_weights(glm) if name.endswith("norm.weight") and ".indexer." not in name]
    report = failed_report(glm, packed, f"--tuner full --nproc 4 {TP} 4")
    assert problems(report, "gradients") == dict.fromkeys(norms, "4.00 times too large")


@pytest.mark.parametrize("bug", [MASK_OFF_BY_A_RANK, MASK_IGNORES_PACKING], ids=["positions", "sample-borders"])
def test_a_misaligned_indexer_mask_is_named_by_its_layers(plant, glm, packed, bug):
    plant(bug)
    with_indexers = {f"the top-k choices of layer {layer}" for layer in (0, 1, 4)}
    for dtype in DTYPES:
        report = failed_report(glm, packed, f"--nproc 2 {CP} 2 --dtype", dtype)
        # Routers further on may be named too, since the wrong keys change what they see.
        assert problems(report, "choices").keys() >= with_indexers, dtype


def test_a_router_that_ignores_its_biases_is_named_even_if_they_sit_near_34(tmp_path, plant, glm, packed):
    """Published biases do. What they have in common must not hide the tenths by which they differ."""
    weights = {name: tensor + 34 * name.endswith("correction_bias") for name, tensor in tiny.read_weights(glm).items()}
    model = tiny.write_weights(tmp_path / "model", weights, tiny.read_config(glm))
    layouts.verifies(model, packed, "--dtype bfloat16")
    plant(ROUTED_WITHOUT_BIAS)
    for dtype in DTYPES:
        assert "the top-k choices of layer 2" in problems(failed_report(model, packed, "--dtype", dtype), "choices")


def test_an_adapter_bypassed_by_absorption_has_no_gradient(plant, glm, packed):
    plant(ABSORBED_WITHOUT_ADAPTER)
    for dtype in DTYPES:
        found = problems(failed_report(glm, packed, "--attention absorbed --dtype", dtype), "gradients")
        dead = {name for name, problem in found.items() if problem == "no gradient"}
        assert dead == in_every_layer("kv_b_proj.lora_B.weight (key rows)"), dtype
    layouts.verifies(glm, packed, "--attention expanded")
