"""--layers N: trying a set-up out on the first layers of a model."""

import pytest

import checks
import product
import reference
import tiny

KEPT = 3


def is_cut(name: str) -> bool:
    return ".layers." in name and int(name.split(".layers.")[1].split(".")[0]) >= KEPT


def cut(model):
    del model.get_decoder().layers[KEPT:]
    return model


@pytest.fixture
def adapter(tmp_path, glm):
    return tiny.write_adapter(reference.load(glm), tmp_path / "adapter")


def test_first_layers_compute_what_a_shorter_model_does(tmp_path, glm):
    checks.logprobs_match(tmp_path, glm, cut(reference.load(glm)), "--layers", KEPT)


def test_adapter_of_the_whole_model_applies_to_the_first_layers(tmp_path, glm, adapter):
    truth = cut(reference.attach(reference.load(glm), tiny.read_weights(adapter)))
    checks.logprobs_match(tmp_path, glm, truth, "--layers", KEPT, "--adapter", adapter)


def test_training_refuses_to_lose_the_later_layers_of_an_adapter(tmp_path, glm, dataset, adapter):
    message = product.error(*product.training(glm, dataset, tmp_path / "out", "--layers", KEPT, "--adapter", adapter))
    assert f"model.layers.{KEPT}." in message


def test_new_adapter_covers_the_first_layers_and_loads_on_the_whole_model(tmp_path, glm, dataset):
    product.train(glm, dataset, tmp_path / "out", "--learning-rate 0.01 --layers", KEPT)
    adapter = tmp_path / "out/final"
    assert not any(map(is_cut, tiny.read_weights(adapter)))
    checks.logprobs_match(tmp_path, glm, reference.adapted(glm, adapter), "--adapter", adapter)


def test_full_tuning_moves_the_first_layers_and_carries_the_rest(tmp_path, glm):
    def gradients(samples):
        model = cut(reference.load(glm))
        loss = reference.loss(model, samples)
        loss.backward()
        return loss.item(), reference.gradients_on_disk(model)

    checks.sgd_step(tmp_path, glm, glm, gradients, "--tuner full --layers", KEPT)


def test_export_writes_a_shorter_model_that_transformers_loads(tmp_path, glm):
    product.run("export --model", glm, "--output-dir", tmp_path / "out", "--layers", KEPT)
    assert tiny.read_weights(tmp_path / "out").keys() == {name for name in tiny.read_weights(glm) if not is_cut(name)}
    assert reference.load_strictly(tmp_path / "out").config.num_hidden_layers == KEPT


def test_more_layers_than_the_model_has_are_refused(glm, dataset):
    assert "--layers 99" in product.error("eval --layers 99 --model", glm, "--dataset", dataset, status=2)
