"""What a run on a GPU chooses by itself, and what it fetches ahead. On the mock, whose memory can be set."""

import json
import re
import shutil
from pathlib import Path

import pytest
from pytest import approx

import checks
import files
import layouts
import product
import tiny
from files import RELEASED
from gpus import use_mock
from layouts import PP
from product import Word

CUDA_ITSELF = 1536 << 20  # An estimate allows this much for it. The mock takes none of that.
LENGTHS = [60, 45, 50, 55] * 4


@pytest.fixture(autouse=True)
def card(monkeypatch):
    """After card(size), the mock has so many bytes for tensors. It returns the card's whole size."""
    use_mock(monkeypatch)

    def resize(size: float) -> int:
        monkeypatch.setenv("GLOAM_MOCK_BYTES", str(whole := CUDA_ITSELF + int(size)))
        return whole

    return resize


@pytest.fixture
def samples(tmp_path):
    return layouts.write_samples(tmp_path / "sixteen.jsonl", LENGTHS)


@pytest.fixture
def few(tmp_path):
    return layouts.write_samples(tmp_path / "few.jsonl", [9, 20, 5])


def training(model, dataset, output, *options) -> list[object]:
    """With the default precision."""
    return product.training(model, dataset, output, "--dtype auto", *options)


def record(output: Path) -> dict:
    return json.loads((output / "run.json").read_text())


def micro_batch(output: Path) -> int:
    return record(output)["passes"]["micro_batch_tokens"]


def cut_short(output: Path, copy: Path) -> Path:
    """A run of two steps, as if it had been killed after the first."""
    return shutil.copytree(output, copy, ignore=shutil.ignore_patterns("final", "checkpoint-2"))


@pytest.mark.slow
def test_the_quickstart_learns_in_bfloat16_with_no_options(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "examples").symlink_to(files.REPO / "examples")
    product.run("init --config examples/tiny-glm/config.json --output-dir runs/quickstart/model")
    said = product.messages("train examples/quickstart.yaml")
    assert "in bfloat16 on" in said and "mock" in said
    losses = [step["loss"] for step in product.steps(tmp_path / "runs/quickstart/adapter")]
    assert losses[-1] < losses[0] / 20
    answer = product.report(
        "generate --model runs/quickstart/model --adapter runs/quickstart/adapter/final --prompt",
        Word("What is the gloaming?"),
    )
    assert json.dumps(answer["text"]) in files.CONVERSATIONS.read_text()


@pytest.mark.parametrize(
    ("device", "usual", "other"), [("auto", "bfloat16", "float32"), ("cpu", "float32", "bfloat16")]
)
def test_the_precision_follows_the_device(llama, few, device, usual, other):
    def loss(*options):
        return product.report("eval --model", llama, "--dataset", few, "--device", device, *options)["loss"]

    assert loss() == loss("--dtype", usual) != loss("--dtype", other)
    assert product.report("plan --device-memory 80GB --model", llama, "--device", device)["dtype"] == usual


@pytest.mark.parametrize(
    ("first", "then", "kept", "other"), [("cpu", "cuda", "float32", "bfloat16"), ("cuda", "cpu", "bfloat16", "float32")]
)
def test_a_resumed_run_keeps_its_precision(tmp_path, llama, few, first, then, kept, other):
    command = training(llama, few, tmp_path / "out", "--save-steps 1 --resume")
    product.run(*command, "--device", first)
    assert record(tmp_path / "out")["identity"]["--dtype"] == kept
    assert f'dtype: "{kept}"' in (tmp_path / "out/resolved-recipe.yaml").read_text()
    assert "has finished already" in product.messages(*command, "--device", then)
    assert "--dtype" in product.error(*command, "--max-steps 2 --dtype", other)
    assert f"in {kept} on" in product.messages(*command, "--max-steps 2 --device", then)
    assert product.report("plan --model", *command[1:], "--device-memory 80GB --device", then)["dtype"] == kept


def test_a_released_run_resumes_in_float32(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(RELEASED, tmp_path / "released"))
    assert "mock" in product.messages("train --resume lora.yaml")
    found, recorded = ([step["loss"] for step in product.steps(folder / "lora")] for folder in (Path.cwd(), RELEASED))
    assert found == approx(recorded, rel=1e-4)


def test_verify_proves_the_layout_in_float32_too(llama, few):
    report = layouts.verifies(llama, few, "--nproc 2")
    coarse, fine = (
        [row["tolerance"] for row in report["checks"] if row["check"] == check]
        for check in ("gradients", "gradients in float32")
    )
    assert len(fine) == len(coarse) > 0
    assert max(fine) < 1e-3 < min(coarse)


def test_a_step_far_above_the_mean_goes_in_one_micro_batch(tmp_path, llama):
    dataset = layouts.write_samples(tmp_path / "uneven.jsonl", [300] * 16 + [3] * 400)
    options = "--dtype float32 --batch-size 16"
    assert "recomputation" not in product.messages(*training(llama, dataset, tmp_path / "out", options))
    [step] = product.steps(tmp_path / "out")
    assert 4096 < step["tokens"] <= micro_batch(tmp_path / "out")


def test_published_layers_take_sixteen_thousand_tokens_at_once():
    config = files.published("configs/GLM-5.2-FP8.json")
    plan = product.report("plan --device-memory 80GB --layers 2 --batch-size 16 --max-length 1024 --model", config)
    assert (plan["micro_batch_tokens"], plan["flags"]) == (16384, "--recompute none")


def test_recomputation_is_chosen_where_it_buys_a_longer_micro_batch():
    """Every micro-batch reads all the experts, which short ones cannot make up for."""
    config = files.published("configs/GLM-5.2-FP8.json")
    options = "plan --layers 10 --batch-size 256 --max-length 256 --device-memory 80GB --model", config
    chosen, kept = product.report(*options), product.report(*options, "--recompute none")
    assert chosen["fits"] and kept["fits"]
    assert chosen["flags"] != kept["flags"]
    assert chosen["micro_batch_tokens"] > 2 * kept["micro_batch_tokens"]


def test_a_small_card_gets_shorter_micro_batches_as_planned(tmp_path, llama, samples, card):
    options = "--dtype float32 --batch-size 16"
    [whole] = product.train(llama, samples, tmp_path / "large", options)
    size = card(room := whole["peak_device_memory_bytes"] * 0.7)
    [step] = product.train(llama, samples, tmp_path / "small", options)
    assert 2 * max(LENGTHS) < micro_batch(tmp_path / "small") < sum(LENGTHS)
    assert room / 2 < step["peak_device_memory_bytes"] < room
    plan = product.report("plan --model", llama, "--dataset", samples, options, "--device-memory", f"{size}B")
    assert plan["micro_batch_tokens"] == micro_batch(tmp_path / "small")


def test_a_resume_keeps_the_micro_batch_on_another_card(tmp_path, llama, samples, card):
    options = "--dtype float32 --max-steps 2 --save-steps 1 --learning-rate 0.01 --resume"
    card(4e6)
    product.train(llama, samples, whole := tmp_path / "whole", options)
    assert micro_batch(whole) < sum(LENGTHS)
    assert "--micro-batch-tokens" not in record(whole)["identity"]

    def resumed(name, *more):
        product.train(llama, samples, cut_short(whole, tmp_path / name), options, *more)
        return micro_batch(tmp_path / name)

    card(1e9)
    assert resumed("kept") == micro_batch(whole)
    checks.assert_same_bits(tmp_path / "kept/final", whole / "final")
    assert resumed("asked", "--micro-batch-tokens 70") == 70
    assert resumed("spread", "--nproc 2") > sum(LENGTHS)


def test_each_stage_of_a_pipeline_is_left_two_micro_batches(tmp_path, llama, samples):
    layout = f"--dtype float32 --batch-size 16 --nproc 2 {PP} 2"
    product.train(llama, samples, tmp_path / "out", layout)
    assert max(LENGTHS) < micro_batch(tmp_path / "out") < sum(LENGTHS) / 3
    plan = product.report("plan --device-memory 80GiB --model", llama, "--dataset", samples, layout)
    assert plan["micro_batch_tokens"] == micro_batch(tmp_path / "out")


def test_eval_goes_by_the_card_too(llama, samples, card):
    def tokens():
        said = product.messages("eval --dtype float32 --model", llama, "--dataset", samples)
        return int(re.search(r"micro-batches of up to ([\d,]+)", said)[1].replace(",", ""))

    assert tokens() == 32768
    card(4e6)
    assert max(LENGTHS) < tokens() < 4096


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """Each matrix of its MLPs has 8 MiB, and so is gathered by itself."""
    folder = tmp_path_factory.mktemp("wide")
    return tiny.write_model("llama", folder, num_hidden_layers=3, hidden_size=256, intermediate_size=8192)


@pytest.mark.parametrize("layout", ["--nproc 2 --zero 1", "--nproc 3 --zero 3 --micro-batch-tokens 10"])
@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_large_and_small_weights_are_gathered(tmp_path, one_rank, wide, samples, device, layout):
    options = f"--device {device} --batch-size 4"
    product.train(wide, samples, tmp_path / "many", layouts.TWO_STEPS, options, layout)
    layouts.assert_same_run(tmp_path / "many", one_rank(wide, samples, options), wide)


def test_zero_3_holds_the_next_layer_too_and_plans_for_it(tmp_path, wide, few):
    options = "--dtype float32 --nproc 2 --zero 3 --lora-rank 1 --batch-size 3"
    [step] = product.train(wide, few, tmp_path / "out", options)
    planned = product.report("plan --device-memory 80GB --model", wide, "--dataset", few, options)
    layer = sum(tensor.nbytes for name, tensor in tiny.read_weights(wide).items() if ".layers.0." in name)
    assert 2 * layer < step["peak_device_memory_bytes"] - planned["memory"]["frozen"] < 3 * layer
    assert step["peak_device_memory_bytes"] < planned["peak_memory_bytes"] - CUDA_ITSELF


def test_one_offloaded_input_is_fetched_ahead_and_the_host_never_waits_for_it(tmp_path, monkeypatch):
    """The peak is in a layer, which has its own input on the card and that of the layer below."""
    tokens, hidden, layers = 400, 64, 6
    model = tiny.write_model("llama", tmp_path / "model", num_hidden_layers=layers, hidden_size=hidden)
    dataset = layouts.write_samples(tmp_path / "long.jsonl", [tokens])

    def peak_and_waits(name, *options):
        monkeypatch.setenv("GLOAM_MOCK_WAITS", str(waits := tmp_path / f"{name}.txt"))
        [step] = product.train(model, dataset, tmp_path / name, "--recompute layer --lora-rank 1", *options)
        return step["peak_device_memory_bytes"], waits.read_text()

    kept, waits_when_kept = peak_and_waits("kept")
    offloaded, waits_when_offloaded = peak_and_waits("offloaded", "--offload activations")
    assert (kept - offloaded) / (4 * tokens * hidden) == approx(layers - 2, abs=0.3)
    assert waits_when_offloaded == waits_when_kept


def test_a_run_that_outgrows_the_card_is_told_the_options_that_fit_or_offloads_by_itself(
    tmp_path, few, card, monkeypatch
):
    """Weights, gradients and moments take 16 bytes a parameter, and the card has room for 13."""
    model = tiny.write_model("llama", tmp_path / "model", num_hidden_layers=48, hidden_size=256, intermediate_size=2048)
    monkeypatch.setenv("GLOAM_MOCK_BYTES", str(13 * (model / "model.safetensors").stat().st_size // 4))
    options = "--device cuda --tuner full"
    result = product.attempt(*product.training(model, few, tmp_path / "out", options, "--offload none"))
    assert result.returncode == 1
    assert "error: the GPU is out of memory. Lower --micro-batch-tokens" in result.stderr
    advice = result.stderr.split("It would fit with ")[1].split(". ")[0]
    assert "optimizer" in advice.partition("--offload ")[2]
    product.train(model, few, tmp_path / "advised", options, advice)

    card(13 * (model / "model.safetensors").stat().st_size // 4)
    said = product.messages(*product.training(model, few, tmp_path / "by-itself", options))
    assert "optimizer" in said.partition("and so takes --offload ")[2].split()[0]
    assert product.steps(tmp_path / "by-itself")[0]["loss"] == approx(product.steps(tmp_path / "advised")[0]["loss"])


def test_weights_that_outgrow_the_card_are_offloaded_for_scoring_and_answering_too(tmp_path, few, card):
    model = tiny.write_model("llama", tmp_path / "model", num_hidden_layers=48, hidden_size=256, intermediate_size=2048)
    card((model / "model.safetensors").stat().st_size // 2)
    for command in ("eval", "generate --max-new-tokens 2"):
        words = command, "--device cuda --dtype float32 --model", model, "--dataset", few
        assert "and so takes --offload base." in product.messages(*words)
        assert "and so takes" not in product.attempt(*words, "--offload none").stderr
