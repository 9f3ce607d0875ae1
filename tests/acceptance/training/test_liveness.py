"""A run stops when some tensor can never learn, and only then."""

import pytest
import torch

import product
import tiny

ATTENTION = "model.layers.1.self_attn"
BOTH_FORMS = pytest.mark.parametrize("attention", ["absorbed", "expanded"])


def zeroed(source, folder, name):
    return tiny.write_variant(source, folder, {name: torch.zeros_like(tiny.read_weights(source)[name])})


def stop_message(model, dataset, output, *options) -> str:
    message = product.error(*product.training(model, dataset, output, "--learning-rate 0.01 --max-steps 50", *options))
    assert len(product.steps(output)) < 10
    assert not (output / "final").exists()
    return message


def test_tensor_that_no_gradient_reaches_stops_the_run_by_name(tmp_path, llama, dataset):
    model = zeroed(llama, tmp_path / "model", "model.layers.1.mlp.down_proj.weight")
    message = stop_message(model, dataset, tmp_path / "out", "--target-modules up_proj")
    assert "model.layers.1.mlp.up_proj.lora_B.weight" in message
    assert "model.layers.0." not in message


@BOTH_FORMS
def test_dead_key_rows_stop_the_run_though_the_value_rows_learn(tmp_path, glm, dataset, attention):
    model = zeroed(glm, tmp_path / "model", f"{ATTENTION}.q_b_proj.weight")
    message = stop_message(model, dataset, tmp_path / "out", "--target-modules kv_b_proj --attention", attention)
    assert f"key rows of base_model.model.{ATTENTION}.kv_b_proj.lora_B.weight" in message
    assert "value rows" not in message


@BOTH_FORMS
def test_dead_value_rows_stop_the_run(tmp_path, glm, dataset, attention):
    model = zeroed(glm, tmp_path / "model", f"{ATTENTION}.o_proj.weight")
    message = stop_message(model, dataset, tmp_path / "out", "--target-modules kv_b_proj --attention", attention)
    assert f"value rows of base_model.model.{ATTENTION}.kv_b_proj.lora_B.weight" in message


@pytest.mark.parametrize("tuning", ["--tuner full", "--target-modules experts"])
def test_idle_expert_is_no_alarm_and_only_decays(tmp_path, glm, dataset, tuning):
    name = "model.layers.1.mlp.gate.e_score_correction_bias"
    bias = tiny.read_weights(glm)[name].clone()
    bias[0] = -100
    model = tiny.write_variant(glm, tmp_path / "model", {name: bias})
    product.train(
        model, dataset, tmp_path / "out", tuning, "--learning-rate 0.01 --weight-decay 2 --max-steps 5 --save-steps 4"
    )
    before, after = (tiny.read_weights(tmp_path / "out" / folder) for folder in ("checkpoint-4", "final"))
    idle = [name for name in before if ".layers.1.mlp.experts.0." in name]
    assert len(idle) >= 3
    torch.testing.assert_close(
        [after[name] for name in idle], [0.98 * before[name] for name in idle], atol=0, rtol=1e-6
    )


@pytest.mark.parametrize("options", ["--learning-rate 0", "--learning-rate 0.01 --warmup-steps 4"])
def test_b_that_is_still_zero_is_no_alarm(tmp_path, glm, dataset, options):
    assert len(product.train(glm, dataset, tmp_path / "out", "--max-steps 5", options)) == 5


def test_zero_weight_that_itself_trains_is_no_alarm(tmp_path, llama, dataset):
    model = zeroed(llama, tmp_path / "model", f"{ATTENTION}.o_proj.weight")
    assert len(product.train(model, dataset, tmp_path / "out", "--tuner full --learning-rate 0.01 --max-steps 5")) == 5


def test_samples_too_short_to_teach_attention_are_no_alarm(tmp_path, glm):
    dataset = tiny.write_dataset([{"input_ids": [5, 6]}, {"input_ids": [7, 8]}], tmp_path / "data.jsonl")
    assert len(product.train(glm, dataset, tmp_path / "out", "--learning-rate 0.01 --max-steps 5")) == 5


def test_samples_shorter_than_two_pools_are_no_alarm_for_the_indexers(tmp_path, model):
    dataset = tiny.write_dataset(tiny.make_samples(0, lengths=[7, 5, 6, 7, 30, 40]), tmp_path / "data.jsonl")
    options = "--tuner full --indexer-loss-coef 1 --batch-size 1 --max-steps 6"
    assert len(product.train(model("glm5_next"), dataset, tmp_path / "out", options)) == 6


def test_indexers_that_no_sample_can_teach_are_refused(tmp_path, model):
    rows = tiny.write_dataset(tiny.make_samples(0, lengths=[3, 3]), tmp_path / "rows.jsonl")
    training = product.training(model("glm5_next"), rows, tmp_path / "out", "--tuner indexer")
    assert "longer samples" in product.error(*training)
