"""`gloam plan`: totals from a config alone, layouts that run, and a peak that is near the measured one."""

import json
import re
import subprocess

import pytest
from pytest import approx

import files
import product
import tiny

CONFIGS = ["GLM-5", "GLM-5-FP8", "GLM-5.1", "GLM-5.1-FP8", "GLM-5.2", "GLM-5.2-FP8", "GLM-4.7-Flash"]
CONFIGS += ["DeepSeek-V3", "DeepSeek-V3.2"]
# Tensors and elements, from listings of the real files' headers.
TOTALS = {
    "GLM-5.1": (59_870, 753_864_139_008),
    "GLM-4.7-Flash": (9_703, 31_221_488_576),
    "DeepSeek-V3.2": (92_425, 685_396_921_376),
}
EIGHT_CARDS = "--devices 8 --device-memory 80GB --dtype bfloat16"


def plan(model, *options) -> dict:
    return product.report("plan --model", model, *options)


@pytest.mark.parametrize("name", CONFIGS)
def test_published_config_has_a_layout_on_eight_cards_and_its_published_totals(name):
    report = plan(files.published(f"configs/{name}.json"), EIGHT_CARDS)
    assert report["layouts"]
    assert all(layout["peak_memory_bytes"] <= 80 * 2**30 for layout in report["layouts"])
    times = [layout["relative_time"] for layout in report["layouts"]]
    assert times == sorted(times)
    if name in TOTALS:
        assert (report["tensors"], report["elements"]) == TOTALS[name]


def test_third_partys_quantisation_is_refused():
    config = files.published("configs/GLM-5.3-Flash-MLX-4bit.json")
    assert "quant_method" in product.error("plan --model", config)


def test_base_that_no_card_holds_is_offloaded_once_for_the_machine():
    config = files.published("configs/GLM-5.2-FP8.json")
    report = plan(config, EIGHT_CARDS, "--max-length 32768")
    assert not plan(config, EIGHT_CARDS, "--max-length 32768 --offload none")["fits"]
    for layout in report["layouts"]:
        assert "--offload base" in layout["flags"]
        assert layout["host_memory"]["frozen"] == approx(report["bytes"], rel=0.02)  # The MTP block is not in use.
    assert not plan(config, EIGHT_CARDS, "--max-length 32768 --host-memory 10GB")["layouts"]


def test_weights_that_the_host_cannot_hold_do_not_fit_and_cost_the_disks_time():
    options = [files.published("configs/GLM-5.2-FP8.json"), "--gpu h200 --max-length 8192 --batch-size 1"]
    ample, short = (plan(*options, "--host-memory", size) for size in ("1000GB", "256GB"))
    assert (ample["fits"], ample["traffic"]["disk"], short["fits"], short["runs"]) == (True, 0, False, True)
    assert short["weights_on_disk_bytes"] == approx(sum(short["host_memory"].values()) - 256 * 2**30, rel=0.02)
    assert short["step_seconds"] == approx(2 * short["weights_on_disk_bytes"] / 2e9, rel=0.05)
    faster = plan(*options, "--host-memory 256GB --disk-speed 8GB")
    assert ample["step_seconds"] < faster["step_seconds"] < short["step_seconds"] / 3
    assert "do not fit the host's memory" in product.run("plan --model", *options, "--host-memory 256GB")


def test_cards_are_known_by_name_and_by_the_size_that_they_are_sold_as(glm):
    assert "1 GPU with 139.8 GiB" in product.run("plan --gpu H200 --model", glm)
    assert "1 GPU with 23.5 GiB" in product.run("plan --device-memory 24GB --model", glm)
    slow, fast = (plan(glm, "--gpu", name) for name in ("a100", "h100"))
    assert slow["step_seconds"] > 1.5 * fast["step_seconds"]
    assert fast["tokens_per_second"] * fast["step_seconds"] == approx(8 * 4096)
    names = product.error("plan --gpu h101 --model", glm, status=2).split("knows ")[1].split(", and not")[0]
    assert all(name in product.run("plan --help") for name in names.split(", "))


@pytest.mark.parametrize("cards", [1, 8])
@pytest.mark.parametrize("tokens", [32768, 131072])
def test_the_newest_models_have_layouts_for_long_samples(tmp_path, cards, tokens):
    """GLM-5.3-Flash's config is at hand only as a third party quantised it."""
    glm = files.published("configs/GLM-5.2-FP8.json")
    flash = json.loads(files.published("configs/GLM-5.3-Flash-MLX-4bit.json").read_text())
    flash.pop("quantization", None)
    flash["quantization_config"] = dict(quant_method="fp8", weight_block_size=[128, 128])
    (tmp_path / "flash.json").write_text(json.dumps(flash))
    for config in (glm, tmp_path / "flash.json"):
        assert plan(config, EIGHT_CARDS, "--devices", cards, "--batch-size", cards, "--max-length", tokens)["layouts"]


def test_flags_to_paste_run_and_give_the_same_plan(tmp_path, glm, dataset):
    inputs = ["--dataset", dataset, "--tuner full --batch-size 4"]
    layouts = plan(glm, *inputs, "--devices 2")["layouts"]
    assert len({layout["flags"] for layout in layouts}) == len(layouts) == 7
    for layout in layouts:
        again = plan(glm, *inputs, layout["flags"])
        assert (again["memory"], again["traffic"]) == (layout["memory"], layout["traffic"])
    for index in (0, -1):
        assert product.train(glm, dataset, tmp_path / f"out{index}", "--tuner full", layouts[index]["flags"])


def test_options_that_are_given_hold_in_every_layout(glm):
    layouts = plan(glm, "--devices 4 --tensor-parallel 2 --recompute layer")["layouts"]
    assert len(layouts) > 1
    assert all("--tensor-parallel 2" in each["flags"] and "--recompute layer" in each["flags"] for each in layouts)


def test_state_and_traffic_follow_from_what_trains(tmp_path, glm, dataset):
    product.train(glm, dataset, tmp_path / "run", "--target-modules vllm,experts")
    adapter = tmp_path / "run/final"
    size = sum(tensor.nbytes for tensor in tiny.read_weights(adapter).values())
    for options in (["--target-modules vllm,experts"], ["--adapter", adapter]):
        report = plan(glm, "--nproc 2", *options)
        assert 4 * report["trained_parameters"] == report["memory"]["trained"] == size
        assert report["memory"]["optimizer"] == size  # Two ranks share two moments.
        assert report["memory"]["frozen"] == sum(tensor.nbytes for tensor in tiny.read_weights(glm).values())
        assert report["traffic"]["replicas"] == size  # A rank sends half of the gradients, then half of the weights.


def test_run_that_fits_nowhere_shows_the_smallest_layout(glm):
    text = product.run("plan --devices 2 --device cpu --device-memory 10MB --model", glm)
    assert "No layout fits" in text
    assert "--recompute nested" in text


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--devices 8 --tensor-parallel 8", "--tensor-parallel 4"),
        ("--devices 3 --pipeline-parallel 2", "does not divide"),
        ("--devices 2 --nproc 4", "--nproc"),
        ("--offload base", "--device-memory"),
        ("--device cpu --offload base", "--offload"),
    ],
)
def test_impossible_request_is_refused(glm, options, cause):
    assert cause in product.error("plan --model", glm, options, status=2)


@pytest.mark.parametrize("options", ["--tuner lora --recompute none", "--tuner full --recompute layer"])
def test_peak_is_near_the_measured_one(tmp_path, glm, options):
    config = tiny.read_config(glm) | dict(
        hidden_size=512, num_attention_heads=32, num_key_value_heads=32, n_routed_experts=64
    )
    (tmp_path / "wide.json").write_text(json.dumps(config))
    product.run("init --config", tmp_path / "wide.json", "--output-dir", tmp_path / "model")
    dataset = tiny.write_dataset(tiny.make_samples(0, lengths=[1000, 900]), tmp_path / "data.jsonl")
    measured = product.train(tmp_path / "model", dataset, tmp_path / "out", "--max-steps 2", options)[-1]
    planned = plan(tmp_path / "model", "--dataset", dataset, "--batch-size 2", options)
    assert planned["peak_memory_bytes"] > 3 * planned["memory"]["program"]
    assert planned["peak_memory_bytes"] == approx(measured["peak_memory_bytes"], rel=0.15)


def test_train_refuses_a_run_that_cannot_fit_and_warns_of_one_that_may_not(tmp_path, llama):
    """The step has many samples, in one micro-batch. It is stopped at the warning."""
    dataset = tiny.write_dataset([{"input_ids": [5] * 1000}], tmp_path / "rows.jsonl")
    training = product.training(llama, dataset, tmp_path / "out", "--recompute none --micro-batch-tokens 1000000000")
    refusal = product.error(*training, "--batch-size 65536")
    needed, at_hand = (float(n) * 1024 ** "MGT".index(unit) for n, unit in re.findall(r"([\d.]+) ([MGT])iB", refusal))
    command = product.command(*training, "--batch-size", round(65536 * 1.5 * at_hand / needed))
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        warning = next((line for line in process.stderr if "gloam plan" in line or " step " in line), "")
        process.kill()
    assert warning.startswith("warning: ")
    assert "gloam plan" not in product.messages(*product.training(llama, dataset, tmp_path / "fits"))
