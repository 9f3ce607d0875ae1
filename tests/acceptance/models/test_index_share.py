"""IndexShare: which layers run an indexer, and which use an earlier layer's selection."""

import pytest
import torch

import checks
import product
import reference
import tiny

SPELLINGS = {
    "indexer_types": (dict(indexer_types=["full", "shared", "full", "shared", "shared"]), "FSFSS"),
    "pattern": (dict(index_topk_pattern="FSSFS"), "FSSFS"),
    "frequency and offset": (dict(index_topk_freq=2, index_skip_topk_offset=3), "FFFSF"),
    "frequency alone": (dict(index_topk_freq=3), "FFSSF"),
    "none": ({}, "FFFFF"),
    "pattern before frequency": (dict(index_topk_pattern="FSSSF", index_topk_freq=2), "FSSSF"),
    "indexer_types before pattern": (
        dict(indexer_types=["full"] + ["shared"] * 4, index_topk_pattern="FFFFF"),
        "FSSSS",
    ),
}


@pytest.fixture(scope="module")
def unshared(tmp_path_factory):
    """As GLM-5 is published: an indexer on every layer, and no word on sharing."""
    folder = tmp_path_factory.mktemp("unshared")
    source = tiny.write_model("glm_moe_dsa", folder / "source", num_hidden_layers=5, index_topk_pattern="FFFFF")
    return tiny.write_variant(source, folder / "model", without=("indexer_types", "index_topk_pattern"))


def pattern_of(model) -> str:
    return "".join(kind[0].upper() for kind in model.config.indexer_types)


@pytest.mark.parametrize(("keys", "pattern"), SPELLINGS.values(), ids=SPELLINGS)
def test_pattern_is_read_as_transformers_reads_it(tmp_path, unshared, keys, pattern):
    model = tiny.write_variant(unshared, tmp_path / "model", **keys)
    truth = reference.load(model)
    assert pattern_of(truth) == pattern
    checks.logprobs_match(tmp_path, model, truth)


def test_training_under_another_pattern_records_it_and_carries_the_unused_indexers(tmp_path, unshared):
    truth = tiny.write_variant(unshared, tmp_path / "truth", index_topk_pattern="FSSFS")
    checks.sgd_step(
        tmp_path,
        unshared,
        unshared,
        lambda ss: reference.full_gradients(truth, ss),
        "--tuner full --index-pattern FSSFS",
    )
    assert pattern_of(reference.load(tmp_path / "out/final")) == "FSSFS"


def test_full_layer_without_an_indexer_is_refused(glm, dataset):
    config = tiny.read_config(glm)
    pattern, pruned = "F" * config["num_hidden_layers"], config["indexer_types"].index("shared")
    message = product.error("eval --model", glm, "--dataset", dataset, "--index-pattern", pattern)
    assert f"model.layers.{pruned}.self_attn.indexer." in message


@pytest.mark.parametrize("pattern", ["SFFFF", "FFS", "FFXFF"])
def test_malformed_pattern_is_a_wrong_command_line(unshared, dataset, pattern):
    assert pattern in product.error(
        "eval --model", unshared, "--dataset", dataset, "--index-pattern", pattern, status=2
    )


def test_pattern_is_refused_for_a_model_without_indexers(llama, dataset):
    assert "--index-pattern" in product.error("eval --index-pattern FS --model", llama, "--dataset", dataset, status=2)


def test_export_prunes_the_indexers_of_shared_layers(tmp_path, glm):
    layers = tiny.read_config(glm)["num_hidden_layers"]
    product.run("export --model", glm, "--index-pattern", "F" + "S" * (layers - 1), "--output-dir", tmp_path / "out")
    kept = {name: t for name, t in tiny.read_weights(glm).items() if ".indexer." not in name or ".layers.0." in name}
    torch.testing.assert_close(tiny.read_weights(tmp_path / "out"), kept, atol=0, rtol=0)
    config = tiny.read_config(tmp_path / "out")
    assert config["indexer_types"] == ["full"] + ["shared"] * (layers - 1)  # transformers reads this.
    assert config["index_topk_pattern"] == "F" + "S" * (layers - 1)  # vLLM reads this.
    checks.logprobs_match(tmp_path, tmp_path / "out", reference.load(tmp_path / "out"))
