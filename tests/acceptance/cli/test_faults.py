"""Bad input gets a message that names the cause, and a killed run loses nothing."""

import os
import shutil
import signal
import subprocess
import time

import pytest
import torch

import product
import tiny

KV_UP = "model.layers.1.self_attn.kv_b_proj.weight"


def refuses_model(folder, dataset, naming):
    product.refuses("eval --model", folder, "--dataset", dataset, naming=naming)


def test_a_missing_tensor_is_named(tmp_path, glm, dataset):
    weights = {name: tensor for name, tensor in tiny.read_weights(glm).items() if name != KV_UP}
    refuses_model(tiny.write_weights(tmp_path / "m", weights, tiny.read_config(glm)), dataset, [KV_UP])


def test_a_tensor_of_the_wrong_shape_is_named(tmp_path, glm, dataset):
    weights = tiny.read_weights(glm)
    weights[KV_UP] = weights[KV_UP][:-3].clone()
    refuses_model(tiny.write_weights(tmp_path / "m", weights, tiny.read_config(glm)), dataset, [KV_UP])


def test_a_truncated_file_is_named(tmp_path, glm, dataset):
    file = shutil.copytree(glm, tmp_path / "m") / "model.safetensors"
    file.write_bytes(file.read_bytes()[:-1000])
    refuses_model(file.parent, dataset, ["model.safetensors"])


def test_an_unknown_model_type_is_named(tmp_path, glm, dataset):
    config = tiny.read_config(glm) | {"model_type": "glm_9"}
    refuses_model(tiny.write_weights(tmp_path / "m", tiny.read_weights(glm), config), dataset, ["glm_9"])


@pytest.mark.parametrize("row", ['{"input_ids": [5, 6', '{"input_ids": [5, VOCAB]}'])
def test_a_bad_row_is_named_by_its_line(tmp_path, glm, dataset, row):
    row = row.replace("VOCAB", str(tiny.read_config(glm)["vocab_size"]))
    line = len(dataset.read_text().splitlines()) + 1
    dataset.write_text(dataset.read_text() + row + "\n")
    product.refuses(*product.training(glm, dataset, tmp_path / "out"), naming=[f"{dataset.name}:{line}"])


def test_a_target_that_matches_nothing_is_named(tmp_path, glm, dataset):
    options = "--tuner lora --target-modules o_proj,kv_up_proj"
    product.refuses(*product.training(glm, dataset, tmp_path / "out", options), naming=["kv_up_proj"])


def has_checkpoint(output):
    return any(folder.name.removeprefix("checkpoint-").isdigit() for folder in output.glob("checkpoint-*"))


def test_killed_run_resumes_to_the_same_bits(tmp_path, glm, dataset):
    options = "--tuner full --learning-rate 0.003 --batch-size 3 --shuffle --max-steps 40 --save-steps 3"
    whole = product.train(glm, dataset, tmp_path / "whole", options)
    output = tmp_path / "killed"
    process = subprocess.Popen(
        product.command(*product.training(glm, dataset, output, options)),
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    )
    try:  # Kill it after a checkpoint, with a later step already logged.
        deadline = time.monotonic() + product.TIMEOUT
        while not (has_checkpoint(output) and len(logged := product.steps(output)) > 3):
            assert process.poll() is None and time.monotonic() < deadline, "no checkpoint, or no steps logged"
            time.sleep(0.002)
    finally:
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGKILL)
    assert process.wait() < 0, "the run ended before it could be killed"
    resumed = product.train(glm, dataset, output, options, "--resume")
    assert resumed[:3] == logged[:3], "the run started over, as its step_seconds show"
    assert [(s["step"], s["loss"]) for s in resumed] == [(s["step"], s["loss"]) for s in whole]
    torch.testing.assert_close(
        tiny.read_weights(output / "final"), tiny.read_weights(tmp_path / "whole/final"), atol=0, rtol=0
    )
