"""A checkpoint of any layout resumes on any other, and `eval` and `generate` open it."""

import json
import shutil

import pytest
from pytest import approx

import files
import layouts
import product
import tiny
from layouts import CP, EP, PP, TP

# With five samples, step 4 ends in the middle of the second epoch, and step 8 begins the fourth.
OPTIONS = "--threads 1 --shuffle --batch-size 2 --max-steps 8 --save-steps 4 --learning-rate 0.001 --adam-epsilon 1e-4"
TUNERS = {"full": "--tuner full", "lora": "--tuner lora --lora-rank 3 --target-modules all-linear,experts"}
LAYOUT = f"--nproc 4 {TP} 2 {EP} 2 --zero 3"


@pytest.fixture(scope="module", params=TUNERS)
def train(request, tmp_path_factory, model):
    dataset = layouts.write_samples(tmp_path_factory.mktemp("data") / "data.jsonl", [20, 7, 23, 12, 18])
    options = OPTIONS, TUNERS[request.param]
    return lambda output, *more: product.train(model("glm_moe_dsa"), dataset, output, *options, *more)


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory, train):
    output = tmp_path_factory.mktemp("unbroken")
    train(output, LAYOUT)
    return output


@pytest.fixture
def broken(tmp_path, unbroken):
    """What that run leaves if it is killed just before its second checkpoint."""
    return shutil.copytree(unbroken, tmp_path / "out", ignore=shutil.ignore_patterns("final", "checkpoint-8"))


def test_the_same_layout_resumes_to_the_same_bits(train, unbroken, broken):
    resumed = train(broken, LAYOUT, "--resume")
    assert resumed[:4] == product.steps(unbroken)[:4]
    assert [step["loss"] for step in resumed] == [step["loss"] for step in product.steps(unbroken)]
    right = tiny.read_weights(unbroken / "final")
    assert [name for name, found in tiny.read_weights(broken / "final").items() if not found.equal(right[name])] == []


@pytest.mark.parametrize("layout", ["", f"--nproc 4 {PP} 2 {CP} 2 {EP} 2"], ids=["one-rank", "pp2-cp2-ep2"])
def test_another_layout_continues_in_the_middle_of_a_later_epoch(train, unbroken, broken, layout):
    resumed = train(broken, layout, "--resume")
    assert resumed[:4] == product.steps(unbroken)[:4]
    layouts.assert_same_run(broken, unbroken, unbroken / "checkpoint-4")


@pytest.mark.parametrize("tuner", TUNERS)
def test_eval_and_generate_open_a_checkpoint(tmp_path, tuner):
    model, output = tmp_path / "model", tmp_path / "out"
    product.run("init --config", files.TINY_GLM / "config.json", "--output-dir", model)
    dataset = layouts.write_samples(tmp_path / "data.jsonl", [40, 12])
    options = TUNERS[tuner], f"--threads 1 --learning-rate 0.01 --max-steps 2 --save-steps 1 --nproc 2 {PP} 2"
    first, second = product.train(model, dataset, output, *options)

    def opening(folder):
        return ["--model", output / folder] if tuner == "full" else ["--model", model, "--adapter", output / folder]

    report = json.loads(product.run("eval --threads 1 --json --dataset", dataset, *opening("checkpoint-1")))
    assert report["loss"] == approx(second["loss"], rel=1e-5)
    assert report["loss"] < first["loss"]
    generate = "generate --threads 1 --prompt Hello --max-new-tokens 6"
    text = product.run(generate, *opening("checkpoint-2"))
    assert text.strip() and text == product.run(generate, *opening("final"))
