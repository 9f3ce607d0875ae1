"""A config key either does what it does in transformers, or is refused by name."""

import pytest

import checks
import product
import reference
import tiny

LLAMA3 = dict(
    rope_type="llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0, original_max_position_embeddings=64
)
ARCHITECTURES = {
    "grouped routing": ("glm_moe_dsa", dict(n_routed_experts=12, n_group=4, topk_group=2, num_experts_per_tok=3)),
    "unnormalised routing": ("glm_moe_dsa", dict(norm_topk_prob=False, routed_scaling_factor=1.5, n_shared_experts=2)),
    "no shared expert": ("glm_moe_dsa", dict(n_shared_experts=0)),
    "glm with biases and a tied head": ("glm_moe_dsa", dict(attention_bias=True, tie_word_embeddings=True)),
    "dense layers among sparse ones": (
        "glm_moe_dsa",
        dict(num_hidden_layers=3, index_topk_pattern="FSF", mlp_layer_types=["sparse", "dense", "sparse"]),
    ),
    "llama with biases": ("llama", dict(attention_bias=True, mlp_bias=True)),
    "untied head": ("llama", dict(tie_word_embeddings=False)),
    "head_dim, and one key head": ("llama", dict(head_dim=40, num_key_value_heads=1)),
    "odd widths": (
        "llama",
        dict(hidden_size=54, intermediate_size=37, num_attention_heads=3, num_key_value_heads=3, vocab_size=259),
    ),
    "llama3 RoPE": ("llama", dict(rope_parameters=LLAMA3 | dict(rope_theta=500.0))),
}
# The keys of today that an older config lacks, and those that it has in their place.
OLD_SPELLINGS = {
    "rope_theta": ("llama", ("rope_parameters",), dict(rope_theta=500.0, rope_scaling=None)),
    "rope_scaling": ("llama", ("rope_parameters",), dict(rope_theta=500.0, rope_scaling=LLAMA3)),
    "rope_scaling with type": ("llama", ("rope_parameters",), dict(rope_scaling=dict(type="linear", factor=4.0))),
    "llama's defaults": ("llama", ("rope_parameters", "head_dim", "mlp_bias", "attention_bias", "rms_norm_eps"), {}),
    "first_k_dense_replace": (
        "glm_moe_dsa",
        ("mlp_layer_types", "layer_types", "rope_parameters"),
        dict(rope_theta=500.0),
    ),
}
REFUSED = {
    "hidden_act": ("llama", "gelu"),
    "attention_dropout": ("llama", 0.1),
    "rope_parameters": ("llama", dict(rope_type="dynamic", factor=2.0, rope_theta=1e4)),
    "partial_rotary_factor": ("llama", 0.5),
    "num_key_value_heads": ("llama", 3),
    "num_attention_heads": ("llama", 0),
    "hidden_size": ("llama", "96"),
    "quantization_config": ("llama", dict(quant_method="bitsandbytes")),
    "scoring_func": ("glm_moe_dsa", "softmax"),
    "topk_method": ("glm_moe_dsa", "greedy"),
    "rope_interleave": ("glm_moe_dsa", False),
    "moe_layer_freq": ("glm_moe_dsa", 2),
    "num_experts_per_tok": ("glm_moe_dsa", 999),
    "indexer_types": ("glm_moe_dsa", ["full", "half"]),
}


@pytest.mark.filterwarnings("ignore:Initializing zero-element tensors")
@pytest.mark.parametrize(("family", "keys"), ARCHITECTURES.values(), ids=ARCHITECTURES)
def test_architecture_has_the_gradients_of_transformers(tmp_path, family, keys):
    checks.full_step(tmp_path, tiny.write_model(family, tmp_path / "model", **keys))


@pytest.mark.parametrize(("family", "absent", "keys"), OLD_SPELLINGS.values(), ids=OLD_SPELLINGS)
def test_old_spelling_means_what_it_means_to_transformers(tmp_path, model, family, absent, keys):
    old = tiny.write_variant(model(family), tmp_path / "old", without=absent, **keys)
    checks.logprobs_match(tmp_path, old, reference.load(old))


def test_padding_token_is_trained_like_any_other(tmp_path, llama):
    padded = tiny.write_variant(llama, tmp_path / "padded", pad_token_id=tiny.make_samples(0)[0]["input_ids"][0])
    checks.sgd_step(tmp_path, padded, llama, lambda ss: reference.full_gradients(llama, ss), "--tuner full")


@pytest.mark.parametrize("key", REFUSED)
def test_value_that_gloam_cannot_honour_is_refused_by_its_key(tmp_path, model, dataset, key):
    family, value = REFUSED[key]
    folder = tiny.write_variant(model(family), tmp_path / "model", **{key: value})
    message = product.error("eval --model", folder, "--dataset", dataset)
    assert key in message
    assert "config.json" in message


def test_size_that_other_keys_make_zero_is_refused(tmp_path, model):
    granite = model("granitemoehybrid")
    folder = tiny.write_variant(granite, tmp_path / "model", without=("head_dim",), num_attention_heads=1024)
    assert "head_dim is missing" in product.error("plan --model", folder)


def test_config_that_is_not_json_is_named(tmp_path, llama, dataset):
    config = tiny.write_variant(llama, tmp_path / "model") / "config.json"
    config.write_text(config.read_text()[:-20])
    assert str(config) in product.error("eval --model", config.parent, "--dataset", dataset)
