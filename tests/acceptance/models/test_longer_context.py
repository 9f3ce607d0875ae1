"""--rope-theta and --rope-scaling, and the context that a saved config states."""

import json

import pytest

import product
import reference
import tiny

YARN = '{"rope_type":"yarn","factor":16.0,"original_max_position_embeddings":16}'


def with_config(source, folder, **changes):
    config = {key: value for key, value in (tiny.read_config(source) | changes).items() if value != "absent"}
    return tiny.write_weights(folder, tiny.read_weights(source), config)


def loss_in_transformers(folder, dataset):
    samples = [json.loads(line) for line in dataset.read_text().splitlines()]
    return reference.loss(reference.load(folder), samples).item()


def longest(dataset):
    return max(len(json.loads(line)["input_ids"]) for line in dataset.read_text().splitlines())


@pytest.mark.parametrize("spelling", [{}, {"rope_parameters": "absent", "rope_theta": 500, "rope_scaling": None}])
@pytest.mark.parametrize(
    ("family", "options", "stated"),
    [
        ("llama", ["--rope-scaling", YARN], {"rope_type": "yarn", "factor": 16}),
        ("llama", ["--rope-scaling type=linear,factor=4 --rope-theta 90"], {"rope_type": "linear", "rope_theta": 90}),
        ("glm4_moe_lite", ["--rope-scaling rope_type=yarn,factor=2"], {"original_max_position_embeddings": 16}),
        ("glm4_moe_lite", ["--rope-theta 70"], {"rope_type": "default", "rope_theta": 70}),
    ],
)
def test_saved_config_computes_what_was_trained(tmp_path, model, dataset, spelling, family, options, stated):
    source = with_config(model(family), tmp_path / "short", max_position_embeddings=16, **spelling)
    [step] = product.train(source, dataset, tmp_path / "out", "--tuner full --learning-rate 0", *options)
    saved = reference.load(tmp_path / "out/final").config
    assert saved.max_position_embeddings >= longest(dataset)
    assert saved.rope_parameters.items() >= stated.items()
    assert step["loss"] == pytest.approx(loss_in_transformers(tmp_path / "out/final", dataset), rel=1e-5)
    assert step["loss"] != pytest.approx(loss_in_transformers(source, dataset), rel=1e-5)


def test_longer_samples_alone_raise_the_context_and_move_no_angle(tmp_path, llama, dataset):
    rope = {"rope_type": "yarn", "factor": 4.0, "rope_theta": 100.0}
    source = with_config(llama, tmp_path / "short", max_position_embeddings=16, rope_parameters=rope)
    [step] = product.train(source, dataset, tmp_path / "out", "--tuner full --learning-rate 0")
    assert tiny.read_config(tmp_path / "out/final")["max_position_embeddings"] == longest(dataset)
    assert step["loss"] == pytest.approx(loss_in_transformers(tmp_path / "out/final", dataset), rel=1e-5)


def test_adapter_carries_its_rope_to_eval_and_to_a_merge(tmp_path, llama, dataset):
    source = with_config(llama, tmp_path / "short", max_position_embeddings=16)
    data = ["--model", source, "--dataset", dataset]
    said = product.messages(
        "train --learning-rate 0.01", *data, "--rope-scaling", YARN, "--output-dir", tmp_path / "out"
    )
    assert "gloam export" in said
    adapter = ["--adapter", tmp_path / "out/final"]
    product.run("export --model", source, *adapter, "--output-dir", tmp_path / "merged")
    assert tiny.read_config(tmp_path / "merged")["max_position_embeddings"] == 256
    wanted = loss_in_transformers(tmp_path / "merged", dataset)
    assert product.report("eval", *data, *adapter)["loss"] == pytest.approx(wanted, rel=1e-5)


@pytest.mark.parametrize(
    ("family", "scaling", "cause"),
    [
        ("llama", "factor=4", "rope_type"),
        ("llama", "rope_type=yarn", "factor"),
        ("llama", "rope_type=yarn,factor=4,beta_fats=3", "beta_fast"),
        ("llama", "rope_type=dynamic,factor=4", "gloam implements"),
        ("glm5_next", "rope_type=yarn,factor=4", "no RoPE"),
    ],
)
def test_scaling_that_would_not_act_is_refused(model, dataset, family, scaling, cause):
    product.refuses("eval --model", model(family), "--dataset", dataset, "--rope-scaling", scaling, naming=[cause])
