"""export --average."""

import pytest
import torch

import product
import tiny


def test_mean_of_checkpoints_in_either_precision(tmp_path, glm, dataset):
    options = "--tuner full --freeze embed_tokens --learning-rate 0.01 --save-steps 1 --max-steps 3"
    product.train(glm, dataset, tmp_path / "run", options)
    first, *others = folders = [tmp_path / f"run/checkpoint-{step}" for step in (1, 2, 3)]
    weights = [tiny.read_weights(folder) for folder in folders]
    wanted = {name: sum(each[name] for each in weights) / 3 for name in weights[0]}
    export = ["export --model", first, "--average", ",".join(map(str, others)), "--output-dir"]
    product.run(*export, tmp_path / "mean")
    found = tiny.read_weights(tmp_path / "mean")
    torch.testing.assert_close(found, wanted)
    assert torch.equal(found["model.embed_tokens.weight"], weights[0]["model.embed_tokens.weight"])
    product.run(*export, tmp_path / "narrow", "--save-dtype bfloat16")
    torch.testing.assert_close(tiny.read_weights(tmp_path / "narrow"), wanted, rtol=2**-7, atol=1e-7, check_dtype=False)


@pytest.mark.parametrize("other", ["llama", "adapter", "nowhere"])
def test_only_checkpoints_of_one_model_are_averaged(tmp_path, glm, llama, dataset, other):
    product.train(glm, dataset, tmp_path / "run")
    folder, cause = {
        "llama": (llama, "one model"),
        "adapter": (tmp_path / "run/final", "Merge"),
        "nowhere": (tmp_path / "nowhere", "no such folder"),
    }[other]
    assert cause in product.error("export --model", glm, "--average", folder, "--output-dir", tmp_path / "mean")
