"""`gloam init`: a random checkpoint from a config, published ones included."""

import json

import pytest
import torch
from pytest import approx

import checks
import files
import product
import reference
import tiny

pytestmark = pytest.mark.usefixtures("warm_worker")

NARROW = dict(
    vocab_size=tiny.VOCAB,
    hidden_size=96,
    intermediate_size=64,
    moe_intermediate_size=16,
    n_routed_experts=16,
    num_attention_heads=2,
    num_key_value_heads=2,
    q_lora_rank=48,
    kv_lora_rank=32,
    index_topk=16,
    pad_token_id=None,
    eos_token_id=1,
    initializer_range=0.1,
)


def init(config, output, *options):
    product.run("init --config", config, "--output-dir", output, *options)
    return output


@pytest.fixture(scope="module")
def example(tmp_path_factory):
    return init(files.TINY_GLM / "config.json", tmp_path_factory.mktemp("example"))


@pytest.mark.parametrize("family", ["glm_moe_dsa", "llama"])
def test_transformers_finds_every_tensor_and_no_other(tmp_path, model, family):
    made = init(model(family) / "config.json", tmp_path / "out", "--max-shard-size 300KB")
    reference.load_strictly(made)
    assert tiny.read_weights(made).keys() == tiny.read_weights(model(family)).keys()


def test_matrices_are_independent_normal_draws_and_vectors_are_neutral(example):
    weights, deviation = tiny.read_weights(example), tiny.read_config(example)["initializer_range"]
    for name, tensor in weights.items():
        if tensor.ndim == 1:
            assert tensor.eq(0 if name.endswith("bias") else 1).all(), name
        else:
            five_errors = 5 * deviation / tensor.numel() ** 0.5
            assert [tensor.mean().item(), tensor.std().item()] == approx([0, deviation], abs=five_errors), name
    beginnings = [tuple(tensor.flatten()[:4].tolist()) for tensor in weights.values() if tensor.ndim == 2]
    assert len(set(beginnings)) == len(beginnings)


def test_the_same_seed_gives_the_same_weights_on_any_threads_and_shards(tmp_path, example):
    again = init(files.TINY_GLM / "config.json", tmp_path / "out", "--seed 0 --threads 3 --max-shard-size 1MB")
    checks.assert_same_bits(again, example)


def test_another_seed_changes_every_matrix(tmp_path, example):
    other = tiny.read_weights(init(files.TINY_GLM / "config.json", tmp_path / "out", "--seed 1"))
    assert not [name for name, t in tiny.read_weights(example).items() if t.ndim == 2 and t.equal(other[name])]


def test_tokenizer_beside_the_config_comes_along(example):
    expected = {name: content for name, content in files.contents(files.TINY_GLM).items() if name != "config.json"}
    assert {name: (example / name).read_bytes() for name in expected} == expected


@pytest.mark.parametrize(
    ("name", "indexed"),
    [("GLM-5", range(7)), ("GLM-5.1", range(7)), ("GLM-5.2", [0, 1, 2, 6]), ("GLM-5.2-FP8", [0, 1, 2, 6])],
)
def test_published_config_gives_the_model_that_transformers_makes_of_it(tmp_path, name, indexed):
    """The widths are shrunk, but for those of a head, and every other key is as published."""
    config = tmp_path / "narrow.json"
    config.write_text(json.dumps(json.loads(files.published(f"configs/{name}.json").read_text()) | NARROW))
    made = init(config, tmp_path / "out", "--layers 7")
    layers = reference.load_strictly(made).model.layers
    assert [index for index, layer in enumerate(layers) if layer.self_attn.indexer is not None] == list(indexed)
    assert tiny.read_weights(made)["lm_head.weight"].dtype == torch.bfloat16
    checks.logprobs_match(tmp_path, made, reference.load(made), lengths=[24])


@pytest.mark.parametrize("name", ["GLM-4.7-Flash", "DeepSeek-V3", "DeepSeek-V3.2", "GLM-5.3-Flash-MLX-4bit"])
def test_published_config_of_a_relative_computes_what_transformers_does(tmp_path, name):
    published = json.loads(files.published(f"configs/{name}.json").read_text())
    for conversion in ("quantization", "quantization_config"):
        published.pop(conversion, None)
    text = published.get("text_config", published)
    text |= NARROW
    if "vision_config" in published:
        published["vision_config"] |= tiny.VISION | dict(out_hidden_size=NARROW["hidden_size"])
        text["linear_attn_config"]["num_heads"] = 2
    config = tmp_path / "narrow.json"
    config.write_text(json.dumps(published))
    made = init(config, tmp_path / "out", "--layers 5")
    checks.logprobs_match(tmp_path, made, reference.load(made), lengths=[24])
