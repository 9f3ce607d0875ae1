"""Writing FP8: which tensors, under which scales, and whether the config tells servers the truth."""

import json
import re
import shutil

import pytest
import torch
from pytest import approx
from safetensors.torch import save_file

import checks
import files
import product
import reference
import servers
import tiny

FP8 = torch.float8_e4m3fn
MLPS = r"mlp\.(experts\.\d+\.|shared_experts\.)?(gate|up|down)_proj"
PLAIN_MLA = "q_a_proj|q_b_proj|kv_a_proj_with_mqa|o_proj"
AS_GLM_5 = rf".*\.({MLPS}|{PLAIN_MLA}|kv_b_proj|indexer\.(wq_b|wk))\.weight"
# For each family, its FP8 tensors and its float32 ones. The tiny GLM-5.3-Flash has sparse attention in odd layers.
PUBLISHED = {
    "glm_moe_dsa": (AS_GLM_5, r".*e_score_correction_bias"),
    "deepseek_v32": (AS_GLM_5, r".*(e_score_correction_bias|norm\.(weight|bias))"),
    "glm5_next": (
        rf"model\.language_model\..*\.({MLPS}|[13]\.self_attn\.({PLAIN_MLA}))\.weight",
        r".*(e_score_correction_bias|A_log|dt_bias|hc_\w+_(base|scale))",
    ),
}


def export(model, output, *options):
    product.run("export --model", model, "--output-dir", output, *options)
    return output


def quantized(matrix: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    scales = torch.nn.functional.max_pool2d(matrix.abs()[None], 128, ceil_mode=True)[0] / 448
    rows, columns = (torch.arange(size) // 128 for size in matrix.shape)
    return (matrix / scales[rows][:, columns]).clamp(-448, 448).to(FP8), scales


def assert_quantized_from(packed: tiny.Tensors, plain: tiny.Tensors, steps: int = 0) -> None:
    """No code is more than `steps` from the nearest one."""
    names = [name for name, tensor in packed.items() if tensor.dtype == FP8]
    assert names
    for name in names:
        codes, scales = quantized(plain[name])
        assert (packed[name].view(torch.uint8).int() - codes.view(torch.uint8).int()).abs().max() <= steps, name
        assert packed[name + "_scale_inv"].equal(scales), name


def widened(before, after) -> set[str]:
    old, new = tiny.read_weights(before), tiny.read_weights(after)
    return {name.removesuffix(".weight") for name in new if new[name].dtype != old[name].dtype}


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    """Its matrices have several blocks each way, the last ones ragged."""
    shape = dict(hidden_size=160, kv_lora_rank=128, v_head_dim=56, num_hidden_layers=2, index_topk_pattern="FS")
    return tiny.write_model("glm_moe_dsa", tmp_path_factory.mktemp("plain"), **shape)


@pytest.fixture(scope="module")
def packed(tmp_path_factory, plain):
    return export(plain, tmp_path_factory.mktemp("packed"), "--save-dtype fp8")


@pytest.mark.parametrize("family", PUBLISHED)
def test_each_family_gets_its_published_precisions(tmp_path, model, family):
    out = export(model(family), tmp_path / "out", "--save-dtype fp8")
    fp8, float32 = PUBLISHED[family]
    expected = {
        name: FP8 if re.fullmatch(fp8, name) else torch.float32 if re.fullmatch(float32, name) else torch.bfloat16
        for name in tiny.read_weights(model(family))
    }
    found = tiny.read_weights(out)
    assert {name: tensor.dtype for name, tensor in found.items() if not name.endswith("_scale_inv")} == expected
    servers.assert_loadable(out)


def test_codes_and_scales_are_those_of_each_blocks_peak(plain, packed):
    assert_quantized_from(tiny.read_weights(packed), tiny.read_weights(plain))


def test_matrix_of_several_bands_is_quantized_as_a_whole(tmp_path):
    source = tiny.write_model("llama", tmp_path / "source", num_hidden_layers=1, intermediate_size=50_000)
    out = export(source, tmp_path / "out", "--save-dtype fp8")
    assert_quantized_from(tiny.read_weights(out), tiny.read_weights(source))


@pytest.mark.parametrize("options", ["", "--save-dtype fp8"])
def test_unchanged_fp8_checkpoint_keeps_its_bytes(tmp_path, packed, options):
    assert files.contents(export(packed, tmp_path / "out", options)) == files.contents(packed)


def test_bfloat16_is_code_times_scale_rounded_once(tmp_path, packed):
    expected = tiny.dequantize(tiny.read_weights(packed))
    found = tiny.read_weights(export(packed, tmp_path / "out", "--save-dtype bfloat16"))
    assert found.keys() == expected.keys()
    assert not [name for name, tensor in found.items() if not tensor.equal(expected[name].to(tensor.dtype))]


def test_other_blocks_are_kept_by_default_and_become_the_published_ones_on_request(tmp_path, plain):
    small = tiny.write_fp8(plain, tmp_path / "small", block=32)
    assert tiny.read_config(export(small, tmp_path / "kept")).items() >= tiny.read_config(small).items()
    out = export(small, tmp_path / "out", "--save-dtype fp8")
    assert_quantized_from(tiny.read_weights(out), tiny.dequantize(tiny.read_weights(small), block=32))
    assert tiny.read_config(out)["quantization_config"]["weight_block_size"] == [128, 128]


def test_scale_fmt_ue8m0_gives_the_least_powers_of_two(tmp_path, plain, packed):
    scheme = tiny.read_config(packed)["quantization_config"] | {"scale_fmt": "ue8m0"}
    source = tiny.write_variant(plain, tmp_path / "source", quantization_config=scheme)
    found = tiny.read_weights(export(source, tmp_path / "out", "--save-dtype fp8"))
    for name, least in tiny.read_weights(packed).items():
        if name.endswith("_scale_inv"):
            assert found[name].equal(least.double().log2().ceil().exp2().float()), name
    assert tiny.read_config(tmp_path / "out")["quantization_config"] == scheme


@pytest.mark.parametrize("key", ["modules_to_not_convert", "ignored_layers"])
def test_merge_widens_what_servers_stack_and_says_so_in_the_config(tmp_path, packed, dataset, key):
    scheme = tiny.read_config(packed)["quantization_config"]
    base = tiny.write_variant(
        packed, tmp_path / "base", quantization_config=scheme | {key: scheme["modules_to_not_convert"]}
    )
    targets = "0.self_attn.q_a_proj,0.mlp.up_proj,1.self_attn.o_proj,experts.3.down_proj"
    product.train(base, dataset, tmp_path / "run", "--learning-rate 0.01 --target-modules", targets)
    export(base, tmp_path / "out", "--adapter", tmp_path / "run/final")
    experts = {f"1.mlp.experts.{e}.{part}_proj" for e in range(8) for part in ("gate", "up", "down")}
    experts |= {f"1.mlp.shared_experts.{part}_proj" for part in ("gate", "up", "down")}
    others = {"0.self_attn.q_a_proj", "0.self_attn.kv_a_proj_with_mqa", "0.mlp.up_proj", "0.mlp.gate_proj"}
    expected = {f"model.layers.{module}" for module in experts | others | {"1.self_attn.o_proj"}}
    assert widened(base, tmp_path / "out") == expected
    servers.assert_loadable(tmp_path / "out")


def test_requantized_module_leaves_the_list(tmp_path, plain, packed):
    adapter = tiny.write_adapter(reference.load(plain), tmp_path / "adapter")
    mixed = export(packed, tmp_path / "mixed", "--adapter", adapter)
    again = export(mixed, tmp_path / "again", "--save-dtype fp8")
    assert tiny.read_config(again) == tiny.read_config(packed) != tiny.read_config(mixed)


@pytest.mark.parametrize(("size", "most"), [(1.0, 0.01), (1e-4, 0.2)])
def test_merge_into_fp8_reports_what_the_rounding_lost(tmp_path, plain, packed, size, most):
    adapter = tiny.write_adapter(reference.load(plain), tmp_path / "adapter")
    factors = {name: t * (size if "lora_B" in name else 1) for name, t in tiny.read_weights(adapter).items()}
    save_file(factors, adapter / "adapter_model.safetensors")
    inputs = ["--model", packed, "--adapter", adapter]
    report = product.report("export --save-dtype fp8", *inputs, "--output-dir", tmp_path / "out")
    product.run("export --save-dtype float32", *inputs, "--output-dir", tmp_path / "exact")

    base, exact, saved = (tiny.dequantize(tiny.read_weights(f)) for f in (packed, tmp_path / "exact", tmp_path / "out"))
    change = checks.flat({name: exact[name] - base[name] for name in base})
    error = checks.flat({name: saved[name] - exact[name] for name in base})
    assert report["change_lost"] == approx(max(0, -(error @ change) / (change @ change)), abs=1e-3)
    assert report["rounding_error"] == approx(error.norm() / change.norm(), rel=1e-2)
    assert 0 <= report["change_lost"] <= most


def test_failed_export_leaves_the_earlier_one_whole(tmp_path, plain, packed):
    name = "model.layers.1.self_attn.o_proj.weight"
    weight = tiny.read_weights(plain)[name]
    weight[150, 200] = torch.nan
    broken = tiny.write_variant(plain, tmp_path / "broken", {name: weight})
    earlier = shutil.copytree(packed, tmp_path / "out")
    assert name in product.error("export --overwrite --save-dtype fp8 --model", broken, "--output-dir", earlier)
    assert files.contents(earlier) == files.contents(packed)


@pytest.mark.parametrize("layout", ["", "--nproc 4 --tensor-parallel 2 --expert-parallel 2 --zero 3"])
def test_full_tuning_saves_fp8_though_blocks_lie_on_several_ranks(tmp_path, packed, dataset, layout):
    """A trained value is rounded to either of the two codes beside it."""
    for precision in ("float32", "fp8"):
        options = f"--tuner full --learning-rate 0.01 --save-dtype {precision} {layout}"
        product.train(packed, dataset, tmp_path / precision, options)
    saved, exact = (tiny.read_weights(tmp_path / precision / "final") for precision in ("fp8", "float32"))
    assert_quantized_from({name: t for name, t in saved.items() if ".indexer." not in name}, exact, steps=1)
    servers.assert_loadable(tmp_path / "fp8/final")


@pytest.mark.parametrize(
    "layout",
    [
        "--nproc 3 --tensor-parallel 3",
        "--nproc 2 --expert-parallel 2 --zero 3",
        "--nproc 4 --context-parallel 2 --pipeline-parallel 2 --zero 3 --recompute layer",
    ],
)
def test_lora_on_an_fp8_base_is_the_same_on_every_layout(tmp_path, plain, packed, layout):
    truth = tiny.write_weights(tmp_path / "truth", tiny.dequantize(tiny.read_weights(packed)), tiny.read_config(plain))
    checks.lora_step(tmp_path, packed, layout, truth=truth)


def test_adapter_cannot_be_saved_as_fp8(tmp_path, packed, dataset):
    training = product.training(packed, dataset, tmp_path / "out", "--save-dtype fp8")
    assert "gloam export" in product.error(*training, status=2)
    assert not (tmp_path / "out").exists()


def test_init_in_fp8_is_the_export_of_init_in_float32(tmp_path, plain):
    for precision in ("float32", "fp8"):
        product.run(
            "init --config", plain / "config.json", "--save-dtype", precision, "--output-dir", tmp_path / precision
        )
    exported = export(tmp_path / "float32", tmp_path / "out", "--save-dtype fp8")
    assert_quantized_from(tiny.read_weights(tmp_path / "fp8"), tiny.read_weights(tmp_path / "float32"))
    schemes = [tiny.read_config(each)["quantization_config"] for each in (tmp_path / "fp8", exported)]
    assert len({json.dumps(sorted(scheme["modules_to_not_convert"])) for scheme in schemes}) == 1
