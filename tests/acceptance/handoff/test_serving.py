"""What is served is what was trained: the default targets, IndexShare patterns, and the keys that servers read."""

import json

import pytest
import torch
from safetensors.torch import save_file

import product
import reference
import servers
import tiny

pytestmark = pytest.mark.usefixtures("warm_worker")

MLP = {"gate_proj", "up_proj", "down_proj"}
MLA = {"q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "o_proj"}
ATTENTION = {"q_proj", "k_proj", "v_proj", "o_proj"}
SERVED = {
    "glm_moe_dsa": MLA | MLP,
    "glm5_next": MLA | ATTENTION | MLP,
    "deepseek_v3": {"o_proj"} | MLP,  # The tiny one has no query latent.
    "llama": ATTENTION | MLP,
    "granitemoehybrid": ATTENTION,
}


def all_shared(folder):
    return "F".ljust(tiny.text_config(folder)["num_hidden_layers"], "S")


@pytest.mark.parametrize("family", SERVED)
def test_the_default_targets_are_those_that_both_servers_apply(tmp_path, model, dataset, family):
    assert "warning" not in product.messages(*product.training(model(family), dataset, tmp_path))
    modules = {name.partition(".lora_")[0] for name in tiny.read_weights(tmp_path / "final")}
    assert {module.rpartition(".")[2] for module in modules} == SERVED[family]
    assert not [module for module in modules if ".experts." in module]


@pytest.mark.parametrize(
    ("family", "experts", "fused"), [("glm_moe_dsa", 8, False), ("glm_moe_dsa", 256, True), ("glm5_next", 8, True)]
)
def test_the_shared_expert_is_a_default_target_unless_sglang_fuses_it(tmp_path, dataset, family, experts, fused):
    source = tiny.write_model(family, tmp_path / "m", n_routed_experts=experts, moe_intermediate_size=8)
    product.train(source, dataset, tmp_path / "run")
    assert any("shared_experts" in name for name in tiny.read_weights(tmp_path / "run/final")) != fused


@pytest.mark.parametrize(("targets", "precision"), [("all-linear", torch.float8_e4m3fn), ("experts", torch.bfloat16)])
def test_shared_experts_take_the_precision_of_the_routed_ones(tmp_path, glm, dataset, targets, precision):
    product.run("export --save-dtype fp8 --model", glm, "--output-dir", base := tmp_path / "base")
    product.train(base, dataset, tmp_path / "run", "--learning-rate 0.01 --target-modules", targets)
    product.run("export --model", base, "--adapter", tmp_path / "run/final", "--output-dir", tmp_path / "out")
    weights = tiny.read_weights(tmp_path / "out")
    assert {t.dtype for name, t in weights.items() if "experts" in name and name.endswith(".weight")} == {precision}
    servers.assert_loadable(tmp_path / "out")


def test_an_adapters_pattern_lasts_through_more_training_and_a_merge(tmp_path, glm, dataset):
    product.train(glm, dataset, tmp_path / "first", "--layers 3 --index-pattern FSS")
    product.train(glm, dataset, tmp_path / "second", "--adapter", tmp_path / "first/final")
    adapter = "--adapter", tmp_path / "second/final"
    product.run("export --model", glm, *adapter, "--output-dir", tmp_path / "merged")
    pattern = "FSS" + tiny.read_config(glm)["index_topk_pattern"][3:]
    assert tiny.read_config(tmp_path / "merged")["index_topk_pattern"] == pattern
    chosen = product.logprobs(glm, dataset, *adapter, "--index-pattern", pattern)
    torch.testing.assert_close(product.logprobs(glm, dataset, *adapter), chosen, atol=0, rtol=0)


def test_an_adapter_for_the_first_layers_fits_an_export_of_them(tmp_path, glm, dataset):
    product.train(glm, dataset, tmp_path / "run", "--layers 3 --index-pattern FSS")
    product.run("export --layers 3 --model", glm, "--output-dir", tmp_path / "cut")
    adapter = "--adapter", tmp_path / "run/final"
    expected = product.logprobs(glm, dataset, *adapter, "--layers 3")
    torch.testing.assert_close(product.logprobs(tmp_path / "cut", dataset, *adapter), expected, atol=0, rtol=0)


def test_an_export_spells_out_a_pattern_that_came_as_a_period(tmp_path, glm):
    keys = ("indexer_types", "index_topk_pattern")
    source = tiny.write_variant(glm, tmp_path / "m", without=keys, index_topk_freq=3, index_skip_topk_offset=2)
    product.run("export --model", source, "--output-dir", tmp_path / "out")
    saved = tiny.read_config(tmp_path / "out")
    assert [saved[key] for key in keys] == [["full", "full", "shared", "shared", "full"], "FFSSF"]
    assert saved["index_topk_freq"] == 3
    product.run("export --index-pattern FSSSF --model", source, "--output-dir", tmp_path / "other")
    assert "index_topk_freq" not in tiny.read_config(tmp_path / "other")


@pytest.mark.parametrize("command", ["export", "train"])
def test_a_config_with_two_patterns_is_refused_until_one_is_chosen(tmp_path, glm, dataset, command):
    source = tiny.write_variant(glm, tmp_path / "m", index_topk_pattern=all_shared(glm))
    words = (
        command,
        "--model",
        source,
        "--output-dir",
        tmp_path / "out",
        *(("--dataset", dataset) * (command == "train")),
    )
    assert "index_topk_pattern" in product.error(*words)
    product.run(*words, "--index-pattern", all_shared(glm))


def test_an_export_of_glm5_next_shares_no_selection(tmp_path, model):
    exporting = "export --model", model("glm5_next"), "--output-dir", tmp_path / "out"
    assert "vLLM" in product.error(*exporting, "--index-pattern FFFS")
    assert not (tmp_path / "out").exists()


def test_a_converted_config_counts_its_dense_layers_for_the_servers(tmp_path):
    kinds = ["dense", "dense", "sparse"]
    source = tiny.write_model("glm4_moe_lite", tmp_path / "m", mlp_layer_types=kinds)
    product.run("export --model-type glm_moe_dsa --model", source, "--output-dir", tmp_path / "out")
    assert tiny.read_config(tmp_path / "out")["first_k_dense_replace"] == 2


def test_a_merge_adds_the_factors_of_modules_that_gloam_does_not_run(tmp_path, model):
    source = model("glm5_next")
    adapter = tiny.write_adapter(reference.load(source), tmp_path / "adapter", targets=("o_proj", "attn.qkv"))
    product.run("export --model", source, "--adapter", adapter, "--output-dir", tmp_path / "merged")
    expected = reference.merge(tiny.read_weights(source), tiny.read_weights(adapter))
    torch.testing.assert_close(tiny.read_weights(tmp_path / "merged"), expected)


def test_a_prompt_that_fills_the_context_is_refused(tmp_path, chat_model):
    product.run("export --model", chat_model, "--output-dir", tmp_path / "m")
    (tmp_path / "m/config.json").write_text(json.dumps(tiny.read_config(chat_model) | {"max_position_embeddings": 4}))
    assert "--max-new-tokens" in product.error("generate --prompt Hello --model", tmp_path / "m")


def test_a_merge_takes_the_whole_modules_that_gloam_does_not_run(tmp_path, model):
    source = model("glm5_next")
    settings = dict(target_modules=["o_proj"], modules_to_save=["merger"])
    adapter = tiny.write_peft_adapter(reference.load(source), tmp_path / "adapter", **settings)
    stored = {name: -t if ".merger." in name else t for name, t in tiny.read_weights(adapter).items()}
    save_file(stored, adapter / "adapter_model.safetensors")
    product.run("export --model", source, "--adapter", adapter, "--output-dir", tmp_path / "merged")
    base, merged = tiny.read_weights(source), tiny.read_weights(tmp_path / "merged")
    names = [name for name in base if ".merger." in name]
    assert names and all(merged[name].equal(-base[name]) for name in names)
