"""A quantised checkpoint trains as it is, and computes exactly the weights that its codes and scales mean."""

import fnmatch
import functools
import json
import re

import pytest
import torch
from pytest import approx

import checks
import layouts
import product
import quantized
import reference
import tiny
from layouts import EP, PP, TP

each_layout = pytest.mark.parametrize("layout", quantized.LAYOUTS)


@pytest.fixture(scope="module")
def write(tmp_path_factory):
    """write(layout) is a quantised checkpoint and its plain twin. Tests must not write into them."""
    return functools.cache(
        lambda layout, attention=None, family="glm_moe_dsa": quantized.write(
            layout, family, tmp_path_factory.mktemp("quantized"), attention
        )
    )


@each_layout
def test_a_lora_step_has_the_gradients_of_the_plain_twin(tmp_path, write, layout):
    stored, plain = write(layout)
    checks.lora_step(tmp_path, stored, truth=plain)


# Three ranks cut through words and groups.
@pytest.mark.parametrize(
    ("layout", "attention", "ranks"),
    [
        ("modelopt-nvfp4", "modelopt-fp8", f"--nproc 2 {TP} 2"),
        ("modelopt-nvfp4", "modelopt-nvfp4", f"--nproc 2 {EP} 2 --zero 3"),
        ("nvfp4", "fp8-block", f"--nproc 2 {PP} 2 --attention absorbed"),
        ("int4-asymmetric", "int4-asymmetric", f"--nproc 3 {TP} 3"),
        ("int4-asymmetric", None, f"--nproc 2 {EP} 2 --zero 3"),
        ("awq", "awq", f"--nproc 3 {TP} 3 --attention absorbed"),
        ("awq", "awq", "--nproc 3 --zero 3"),
        ("gptq-v2-act-order", "gptq-v2-act-order", f"--nproc 4 {TP} 2 --zero 3"),
        ("mxfp4", "mxfp4", "--kernels reference"),
    ],
)
def test_so_it_has_on_ranks_and_in_mixtures(tmp_path, write, layout, attention, ranks):
    stored, plain = write(layout, attention)
    checks.lora_step(tmp_path, stored, ranks, "--recompute layer", truth=plain)


def test_the_hybrid_scores_as_its_twin(tmp_path, write):
    stored, plain = write("modelopt-nvfp4", family="glm5_next")
    checks.logprobs_match(tmp_path, stored, reference.load(plain))


@pytest.mark.parametrize("layout", ["nvfp4", "awq", "gptq"])
def test_answers_are_those_of_the_twin_and_bfloat16_is_verified(tmp_path, write, dataset, layout):
    stored, plain = write(layout, layout, "llama")
    found, right = (
        [
            json.loads(line)["ids"]
            for line in product.run("generate --max-new-tokens 5 --dataset", dataset, "--model", model).splitlines()
        ]
        for model in (stored, plain)
    )
    assert found == right
    layouts.verifies(stored, dataset, "--dtype bfloat16")


def test_full_tuning_starts_from_the_decoded_weights_and_resumes(tmp_path, write, dataset):
    stored, plain = write("int4")
    options = "--tuner full --train-only layers.2 --learning-rate 0.01 --lr-scheduler constant --save-steps 1"
    right = product.train(plain, dataset, tmp_path / "plain", options, "--max-steps 2")
    product.train(stored, dataset, tmp_path / "run", options, "--max-steps 1")
    found = product.train(stored, dataset, tmp_path / "run", options, "--max-steps 2 --resume")
    assert [step["loss"] for step in found] == approx([step["loss"] for step in right], rel=1e-5)
    assert "model.layers.3.mlp.experts.0.up_proj.weight_packed" in tiny.read_weights(tmp_path / "run/checkpoint-2")


@each_layout
def test_export_widens_it(tmp_path, write, layout):
    stored, plain = write(layout)
    product.run("export --save-dtype float32 --model", stored, "--output-dir", tmp_path / "out")
    torch.testing.assert_close(tiny.read_weights(tmp_path / "out"), tiny.read_weights(plain), rtol=1e-6, atol=0)
    assert "quantization_config" not in tiny.read_config(tmp_path / "out")


def merge(work, stored, plain, targets):
    adapter = tiny.write_adapter(reference.load(plain), work / "adapter", targets=targets)
    report = product.report("export --model", stored, "--adapter", adapter, "--output-dir", work / "out")
    return adapter, report, tiny.read_weights(stored), tiny.read_weights(work / "out")


def have_same_bytes(one, other):
    return torch.equal(one.flatten().view(torch.uint8), other.flatten().view(torch.uint8))


@each_layout
def test_merging_an_attention_adapter_keeps_the_experts_bytes(tmp_path, write, layout):
    stored, plain = write(layout)
    adapter, _, before, after = merge(tmp_path, stored, plain, ("q_b_proj", "kv_b_proj"))
    assert after.keys() == before.keys()
    assert all(have_same_bytes(after[name], before[name]) for name in before if ".mlp." in name)
    assert tiny.read_config(tmp_path / "out")["quantization_config"] == tiny.read_config(stored)["quantization_config"]
    truth = reference.attach(reference.load(plain), tiny.read_weights(adapter))
    checks.logprobs_match(tmp_path, tmp_path / "out", truth)


def is_left_as_it_is(scheme, module):
    """As each method's loaders read their list."""
    match scheme.get("quant_method", "modelopt"):
        case "awq":
            return any(entry in module for entry in scheme["modules_to_not_convert"])
        case "gptq":
            return any(re.match(pattern.removeprefix("-:"), module) for pattern in scheme["dynamic"])
        case "modelopt":
            return any(fnmatch.fnmatch(module, pattern) for pattern in scheme["ignore"])
    return any(entry == module or re.match(entry.removeprefix("re:"), module) for entry in scheme["ignore"])


@pytest.mark.parametrize("layout", ["modelopt-nvfp4", "int4", "fp8-channel", "awq", "gptq"])
def test_a_changed_matrix_is_widened_with_its_stack_and_listed(tmp_path, write, layout):
    stored, plain = write(layout)
    _, report, _, after = merge(tmp_path, stored, plain, ("shared_experts.up_proj",))
    assert report["change_lost"] < 0.02
    scheme = tiny.read_config(tmp_path / "out")["quantization_config"]
    for module in (
        "shared_experts.up_proj",
        "shared_experts.gate_proj",
        "shared_experts.down_proj",
        "experts.0.up_proj",
    ):
        name, is_widened = (
            f"model.layers.1.mlp.{module}",
            module in ("shared_experts.up_proj", "shared_experts.gate_proj"),
        )
        assert (f"{name}.weight" in after and after[f"{name}.weight"].dtype == torch.bfloat16) == is_widened, name
        assert bool(is_left_as_it_is(scheme, name)) == is_widened, name
    assert product.report("inspect --model", tmp_path / "out")["unknown"] == []


def decompressed(folder):
    """By compressed-tensors itself, whose config must also say which modules are quantised."""
    pytest.importorskip("compressed_tensors")
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import QuantizationConfig
    from compressed_tensors.utils.match import match_name

    config = QuantizationConfig.model_validate(tiny.read_config(folder)["quantization_config"])
    compressor, [scheme] = BaseCompressor.get_value_from_registry(config.format), config.config_groups.values()
    stored, found = tiny.read_weights(folder), {}
    for name, tensor in stored.items():
        module, _, part = name.rpartition(".")
        if part in ("weight", "weight_packed") and tensor.ndim == 2:
            assert any(match_name(module, entry) for entry in config.ignore) == (part == "weight"), name
        if part == "weight_packed":
            own = {key.rpartition(".")[2]: value for key, value in stored.items() if key.startswith(module + ".")}
            found[f"{module}.weight"] = compressor.decompress(own, scheme)["weight"]
    return found


@pytest.mark.parametrize("kind", ["nvfp4", "int4"])
@pytest.mark.parametrize("family", ["glm_moe_dsa", "llama"])
def test_compressed_tensors_reads_a_4_bit_export_to_the_same_weights(tmp_path, write, kind, family):
    source = write("fp8-channel", family=family)[1]
    report = product.report("export --save-dtype", kind, "--model", source, "--output-dir", tmp_path / "small")
    product.run("export --save-dtype float32 --model", tmp_path / "small", "--output-dir", tmp_path / "wide")
    before, ours, theirs = (
        tiny.read_weights(source),
        tiny.read_weights(tmp_path / "wide"),
        decompressed(tmp_path / "small"),
    )
    mark = "_proj." if family == "llama" else ".experts."
    assert theirs.keys() == {name for name in before if mark in name}
    for name, weight in theirs.items():
        torch.testing.assert_close(weight.float(), ours[name], rtol=2**-7, atol=0)  # It rounds to bfloat16.
    assert all(ours[name].equal(before[name]) for name in before.keys() - theirs.keys())
    errors, values = (
        checks.flat({name: of(name) for name in theirs}) for of in (lambda n: ours[n] - before[n], before.get)
    )
    assert report["quantization_error"] == approx((errors.norm() / values.norm()).item(), rel=1e-3)
    assert report["quantization_error"] < 0.11


def test_matrices_that_servers_fuse_share_their_outer_scale(tmp_path, write):
    product.run("export --save-dtype nvfp4 --model", write("int4", family="llama")[0], "--output-dir", tmp_path / "out")
    stored = tiny.read_weights(tmp_path / "out")
    outer = lambda *modules: {stored[f"model.layers.1.{each}_proj.weight_global_scale"].item() for each in modules}  # noqa: E731
    assert len(outer("self_attn.q", "self_attn.k", "self_attn.v")) == len(outer("mlp.gate", "mlp.up")) == 1
    assert len(outer("self_attn.q", "self_attn.o", "mlp.gate", "mlp.down")) == 4


@pytest.mark.parametrize("kind", ["nvfp4", "int4"])
def test_a_small_change_survives_a_merge_into_the_same_four_bits(tmp_path, write, kind):
    plain = write("fp8-channel", family="llama")[1]
    afresh = product.report("export --save-dtype", kind, "--model", plain, "--output-dir", tmp_path / "base")
    adapter = tiny.write_adapter(
        reference.load(plain), tmp_path / "adapter", targets=("up_proj", "down_proj", "o_proj")
    )
    config = json.loads((adapter / "adapter_config.json").read_text())
    (adapter / "adapter_config.json").write_text(json.dumps(config | {"lora_alpha": config["lora_alpha"] / 20}))
    export = ["export --model", tmp_path / "base", "--adapter", adapter, "--output-dir", tmp_path / "out"]
    report = product.report(*export, "--save-dtype", kind)
    assert report["change_lost"] < 0.1 and report["quantization_error"] < afresh["quantization_error"]
    before, after = tiny.read_weights(tmp_path / "base"), tiny.read_weights(tmp_path / "out")
    assert all(have_same_bytes(after[name], before[name]) for name in before if "_scale" in name)

    export[1] = plain
    report = product.report(*export, "--save-dtype", kind, "--overwrite")
    assert report["quantization_error"] < 0.11, "a base in full precision is rounded to the nearest"


def test_transformers_computes_an_int4_export_of_experts(tmp_path, write):
    pytest.importorskip("compressed_tensors")
    source = write("fp8-channel", family="qwen3_moe")[1]
    product.run("export --save-dtype int4 --model", source, "--output-dir", tmp_path / "small")
    product.run("export --save-dtype float32 --model", tmp_path / "small", "--output-dir", tmp_path / "wide")
    theirs, ours = (reference.load(tmp_path / name).model.layers[0].mlp.experts for name in ("small", "wide"))
    torch.testing.assert_close(theirs.down_proj.float(), ours.down_proj, rtol=2**-7, atol=0)


@pytest.mark.parametrize("kind", ["nvfp4", "int4"])
def test_init_writes_what_inspect_and_plan_count_from_its_config(tmp_path, write, dataset, kind):
    source = write("int4")[1]
    product.run("init --save-dtype", kind, "--config", source / "config.json", "--output-dir", tmp_path / "new")
    files, config = (product.report("inspect --model", tmp_path / name) for name in ("new", "new/config.json"))
    assert files["parts"]["routed experts"]["precisions"] == [kind]
    assert files["bytes"] == sum(tensor.nbytes for tensor in tiny.read_weights(tmp_path / "new").values())
    assert (files["from"], files["parts"]) == ("files", config["parts"])
    small, large = (product.report("plan --model", each)["memory"]["frozen"] for each in (tmp_path / "new", source))
    assert large - small == approx(product.report("inspect --model", source)["bytes"] - files["bytes"], rel=0.01)
    product.train(tmp_path / "new", dataset, tmp_path / "run")


def test_an_early_modelopt_checkpoint_has_its_scheme_and_the_scales_of_a_cache_beside_it(tmp_path, write):
    stored, plain = write("modelopt-nvfp4")
    weights = tiny.read_weights(stored) | {"model.layers.0.self_attn.k_scale": torch.tensor(0.1)}
    old = tiny.write_weights(tmp_path / "old", weights, tiny.read_config(plain))
    scheme = dict(quant_algo="NVFP4", group_size=16, exclude_modules=["lm_head"], kv_cache_quant_algo="FP8")
    (old / "hf_quant_config.json").write_text(json.dumps({"quantization": scheme}))
    checks.logprobs_match(tmp_path, old, reference.load(plain))
    product.run("export --model", old, "--output-dir", tmp_path / "out")
    assert tiny.read_weights(tmp_path / "out").keys() == weights.keys()
    assert tiny.read_config(tmp_path / "out")["quantization_config"]["ignore"] == ["lm_head"]


@pytest.mark.parametrize(
    ("layout", "part", "value"),
    [
        ("modelopt-nvfp4", "weight_scale_2", None),
        ("modelopt-nvfp4", "weight_scale", None),
        ("int4-asymmetric", "weight_zero_point", None),
        ("gptq-v2-act-order", "g_idx", None),
        ("gptq", "g_idx", torch.full([128], 4, dtype=torch.int32)),
        ("gptq", "qzeros", torch.zeros(4, 16, dtype=torch.int32)),
        ("nvfp4", "weight_scale", torch.ones(64, 4).to(torch.float8_e4m3fn)),
        ("int4", "weight_scale", torch.ones(64, 4, dtype=torch.int32)),
    ],
)
def test_a_part_that_is_missing_or_wrong_is_named(tmp_path, write, dataset, layout, part, value):
    name = f"model.layers.2.mlp.experts.3.up_proj.{part}"
    broken = tiny.write_variant(
        write(layout)[0], tmp_path / "broken", *([{}, (name,)] if value is None else [{name: value}])
    )
    product.refuses(*product.training(broken, dataset, tmp_path / "out"), naming=[name])


@pytest.mark.parametrize(
    ("scheme", "cause"),
    [
        (dict(quant_method="quark"), "quark"),
        (dict(quant_method="awq", bits=4, version="gemv"), "gemv"),
        (dict(quant_method="gptq", bits=4, dynamic={"+:.*layers.1.*": {"bits": 8}}), "bits is 8"),
        (dict(quant_method="gptq", bits=4, checkpoint_format="marlin"), "marlin"),
        (dict(quant_method="modelopt", quant_algo="NVFP4_AWQ"), "NVFP4_AWQ"),
        (quantized.compressed("pack-quantized", num_bits=8, type="int"), "num_bits is 8"),
        (quantized.compressed("int-quantized", num_bits=8, type="int"), "int-quantized"),
        (quantized.LAYOUTS["nvfp4"][1] | dict(transform_config={"config_groups": {}}), "transform_config"),
    ],
)
def test_an_unknown_scheme_is_refused_by_name(tmp_path, glm, scheme, cause):
    (tmp_path / "config.json").write_text(json.dumps(tiny.read_config(glm) | {"quantization_config": scheme}))
    product.refuses("plan --model", tmp_path / "config.json", naming=[cause])


def test_a_width_that_is_no_multiple_of_the_group_is_refused(tmp_path, glm):
    assert "groups of 32" in product.error("export --save-dtype int4 --model", glm, "--output-dir", tmp_path, status=2)
