"""IndexShare: which layers run an indexer, and which use an earlier layer's selection."""

import torch

import checks
import product
import reference
import tiny


def test_export_prunes_the_indexers_of_shared_layers(tmp_path, glm):
    layers = tiny.read_config(glm)["num_hidden_layers"]
    product.run("export --model", glm, "--index-pattern", "F" + "S" * (layers - 1), "--output-dir", tmp_path / "out")
    kept = {name: t for name, t in tiny.read_weights(glm).items() if ".indexer." not in name or ".layers.0." in name}
    torch.testing.assert_close(tiny.read_weights(tmp_path / "out"), kept, atol=0, rtol=0)
    config = tiny.read_config(tmp_path / "out")
    assert config["indexer_types"] == ["full"] + ["shared"] * (layers - 1)  # what transformers reads
    assert config["index_topk_pattern"] == "F" + "S" * (layers - 1)  # what vLLM reads
    checks.logprobs_match(tmp_path, tmp_path / "out", reference.load(tmp_path / "out"))
