"""`gloam inspect`: what a checkpoint holds, and how far an adapter has moved it."""

import pytest
import torch
from pytest import approx

import files
import product
import reference
import tiny

KV_UP = "model.layers.1.self_attn.kv_b_proj.weight"


@pytest.mark.parametrize("family", ["glm_moe_dsa", "glm5_next", "granitemoehybrid"])
def test_totals_are_those_of_the_files(tmp_path, model, family):
    product.run("export --save-dtype fp8 --model", model(family), "--output-dir", tmp_path / "fp8")
    tensors, report = tiny.read_weights(tmp_path / "fp8"), product.report("inspect --model", tmp_path / "fp8")
    assert report["tensors"] == len(tensors)
    assert report["elements"] == sum(tensor.numel() for tensor in tensors.values())
    assert report["bytes"] == sum(tensor.nbytes for tensor in tensors.values())
    assert report["parameters"] == reference.load(model(family)).num_parameters() + sum(
        tensor.numel() for name, tensor in tensors.items() if name.endswith("e_score_correction_bias")
    )
    assert "others" not in report["parts"]
    assert "fp8" in report["precisions"]
    assert not report["missing"] + report["misshapen"] + report["unknown"]


def test_config_alone_gives_the_same_parts_as_the_files(tmp_path, glm):
    product.run("export --save-dtype fp8 --model", glm, "--output-dir", tmp_path / "fp8")
    read, told = (product.report("inspect --model", tmp_path / name) for name in ("fp8", "fp8/config.json"))
    assert (read["from"], told["from"]) == ("files", "config")
    assert read["parts"] == told["parts"]
    assert read["parameters"] - read["active_parameters"] == read["parts"]["routed experts"]["parameters"] * 6 // 8


def test_every_fault_is_listed_at_once(tmp_path, glm):
    stray, norm = "model.layers.0.mlp.bias", "model.norm.weight"
    broken = tiny.write_variant(glm, tmp_path / "m", {stray: torch.ones(3), norm: torch.ones(5)}, without=(KV_UP,))
    report = product.report("inspect --index-pattern FSSSF --model", broken)
    assert (report["missing"], report["misshapen"], report["unknown"]) == ([KV_UP], [norm], [stray])
    assert report["unused"] == sorted(name for name in tiny.read_weights(glm) if "layers.1.self_attn.indexer" in name)
    text = product.run("inspect --model", broken)
    assert all(name in text for name in (KV_UP, stray, norm))


def test_change_is_that_of_the_merged_weights_with_key_and_value_rows_apart(tmp_path, glm, dataset):
    options = "--learning-rate 0.01 --max-steps 2 --target-modules all-linear,experts,lm_head"
    product.train(glm, dataset, tmp_path / "run", options)
    inputs = ["--model", glm, "--adapter", tmp_path / "run/final"]
    product.run("export", *inputs, "--output-dir", tmp_path / "merged")
    base, merged = tiny.read_weights(glm), tiny.read_weights(tmp_path / "merged")
    found = {(c["layer"], c["module"], c["rows"]): c for c in product.report("inspect", *inputs)["adapter_changes"]}

    def check(key, select):
        before, after = select(base), select(merged)
        assert found[key]["norm"] == approx((after - before).norm().item(), rel=1e-4)
        assert found[key]["relative"] == approx(((after - before).norm() / before.norm()).item(), rel=1e-4)

    content, heads = tiny.MLA["qk_nope_head_dim"], tiny.COMMON["num_attention_heads"]
    check((1, "self_attn.kv_b_proj", "key rows"), lambda t: t[KV_UP].unflatten(0, (heads, -1))[:, :content])
    check((1, "self_attn.kv_b_proj", "value rows"), lambda t: t[KV_UP].unflatten(0, (heads, -1))[:, content:])
    check((None, "lm_head", "all"), lambda t: t["lm_head.weight"])
    experts = [f"model.layers.2.mlp.experts.{expert}.up_proj.weight" for expert in range(8)]
    check((2, "mlp.experts.*.up_proj", "all"), lambda t: torch.stack([t[name] for name in experts]))
    assert f"{found[1, 'self_attn.kv_b_proj', 'value rows']['relative']:.2e}" in product.run("inspect", *inputs)


def test_adapter_for_more_layers_has_its_other_tensors_named(tmp_path, glm):
    adapter = tiny.write_adapter(reference.load(glm), tmp_path / "adapter")
    report = product.report("inspect --layers 4 --model", glm / "config.json", "--adapter", adapter)
    assert report["adapter_unknown"] == sorted(name for name in tiny.read_weights(adapter) if ".layers.4." in name)
    assert {change["relative"] for change in report["adapter_changes"]} == {None}


def test_glm_5_2_has_its_22_indexers():
    report = product.report("inspect --model", files.published("configs/GLM-5.2.json"))
    assert report["parts"]["indexers"]["tensors"] == 21 * 5  # The last is in the MTP block.
    assert report["index_pattern"] == "FFF" + "SSSF" * 18 + "SSS"
