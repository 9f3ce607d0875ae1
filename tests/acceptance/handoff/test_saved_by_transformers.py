"""What transformers saves and loads again, gloam loads. CI runs this under the oldest supported release too."""

import dataclasses
import json

import pytest
import torch
import transformers

import checks
import product
import reference
import tiny


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_keys_that_have_their_defaults_may_be_left_out(tmp_path, family):
    """`inspect` counts the parameters from the config alone."""
    needed = {"head_dim": 128} if family == "glm4_moe" else {}  # Its other defaults give an odd rotary width.
    usual = transformers.AutoConfig.for_model(family, **needed)
    usual.to_json_file(tmp_path / "spelled.json", use_diff=False)
    spelled = usual.to_dict()
    bare = {key: spelled[key] for key in ("model_type", "num_local_experts", "layer_types", *needed) if key in spelled}
    bare |= {key: spelled[key] for key in ("num_nextn_predict_layers", "num_mtp_layers") if key in spelled}
    if "text_config" in spelled:
        bare["text_config"] = {}
    (tmp_path / "bare.json").write_text(json.dumps(bare))
    found, expected = (product.report("inspect --model", tmp_path / f"{name}.json") for name in ("bare", "spelled"))
    assert found["parameters"] == expected["parameters"]


@pytest.mark.parametrize("family", ["glm_moe_dsa", "glm5_next", "glm4_moe_lite", "deepseek_v3"])
def test_a_config_without_its_defaults_computes_the_same(tmp_path, model, family):
    config = tiny.read_config(model(family))
    text = config.get("text_config", config)
    defaults = type(transformers.AutoConfig.for_model(family).get_text_config())
    for field in dataclasses.fields(defaults):
        if field.name in text and text[field.name] == field.default and field.name != "model_type":
            del text[field.name]
    source = tiny.write_weights(tmp_path / "m", tiny.read_weights(model(family)), config)
    checks.logprobs_match(tmp_path, source, reference.load(model(family)))


@pytest.mark.parametrize("family", ["glm5_next", "deepseek_v3"])
def test_the_names_in_memory_are_saved_as_published(tmp_path, model, dataset, family):
    reference.load(model(family)).save_pretrained(tmp_path / "m", save_original_format=False, max_shard_size="200KB")
    for name, source in {"stacked": tmp_path / "m", "published": model(family)}.items():
        product.train(source, dataset, tmp_path / name, "--tuner full --learning-rate 0.01")
    checks.assert_same_bits(tmp_path / "stacked/final", tmp_path / "published/final")
    reference.load_strictly(tmp_path / "stacked/final")


def test_a_tied_model_that_was_saved_without_its_head_computes_the_same(tmp_path, llama):
    reference.load(llama).model.save_pretrained(tmp_path / "m")
    checks.logprobs_match(tmp_path, tmp_path / "m", reference.load(llama))


def test_a_tied_model_that_kept_only_its_head_computes_the_same(tmp_path, llama):
    name = "model.embed_tokens.weight"
    source = tiny.write_variant(llama, tmp_path / "m", {"lm_head.weight": tiny.read_weights(llama)[name]}, (name,))
    checks.logprobs_match(tmp_path, source, reference.load(llama))


def test_an_expert_under_both_names_is_refused(tmp_path, glm):
    name = "model.layers.1.mlp.experts.down_proj"
    source = tiny.write_variant(glm, tmp_path / "m", {name: torch.zeros(8, 96, 48)})
    assert "twice" in product.error("export --model", source, "--output-dir", tmp_path / "out")
