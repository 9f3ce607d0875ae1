"""Where an option comes from when the command leaves it out: the run that it resumes, or the recipe."""

import shutil

import pytest

import checks
import product
import tiny

UNUSUAL = (
    "--tuner full --learning-rate 0.01 --batch-size 2 --max-length 8 --overlong truncate --warmup-steps 1 --seed 3 "
    "--max-steps 4 --save-steps 2 --save-dtype bfloat16"
)


@pytest.fixture(scope="module")
def inputs(tmp_path_factory, model):
    dataset = tiny.write_dataset(tiny.make_samples(0, lengths=[9, 20, 5]), tmp_path_factory.mktemp("data") / "d.jsonl")
    return "--model", model("llama"), "--dataset", dataset


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory, inputs):
    output = tmp_path_factory.mktemp("unbroken")
    product.run("train", *inputs, UNUSUAL, "--output-dir", output)
    return output


def cut_short(unbroken, output, *lost):
    return shutil.copytree(unbroken, output, ignore=shutil.ignore_patterns("final", "checkpoint-4", *lost))


@pytest.mark.parametrize("lost", [["resolved-recipe.yaml"], ["checkpoint-2"]], ids=["saved", "unsaved"])
def test_resume_needs_only_the_folder(tmp_path, unbroken, lost):
    output = cut_short(unbroken, tmp_path / "out", *lost)
    said = product.messages("train --resume --output-dir", output)
    assert "--learning-rate 0.01" in said and "has no effect" not in said
    checks.assert_same_bits(output / "final", unbroken / "final")
    assert (output / "checkpoint-4").is_dir()


def test_naming_a_default_is_a_change_too(tmp_path, unbroken):
    output = cut_short(unbroken, tmp_path / "out")
    assert "--seed, from 3 to 0" in product.error("train --resume --seed 0 --output-dir", output)


def test_epochs_replace_the_steps_of_the_resumed_run(tmp_path, unbroken):
    output = cut_short(unbroken, tmp_path / "out")
    assert product.report("train --resume --epochs 2 --output-dir", output)["steps"] == 3


def test_another_run_may_take_the_place_of_one_that_saved_nothing(tmp_path, inputs, unbroken):
    output = cut_short(unbroken, tmp_path / "out", "checkpoint-2")
    product.run("train --resume --tuner lora", *inputs, "--output-dir", output)
    assert [step["learning_rate"] for step in product.steps(output)] == [2e-4]


@pytest.mark.parametrize(
    ("recipe", "flags", "rates"),
    [
        ("max-steps: 4", "--epochs 2", [1, 1]),
        ("epochs: 4", "--max-steps 2", [1, 1]),
        ("warmup-steps: 4", "--epochs 3 --warmup-ratio 0.3", [0, 1, 1]),
        ("warmup-ratio: 1", "--epochs 2 --warmup-steps 0", [1, 1]),
        ("overwrite: true", "--resume", [1]),
    ],
)
def test_a_flag_wins_over_the_recipes_other_way_to_say_it(tmp_path, inputs, recipe, flags, rates):
    (tmp_path / "recipe.yaml").write_text(f"{recipe}\nlr-scheduler: constant\nlearning-rate: 1\n")
    product.run("train", tmp_path / "recipe.yaml", *inputs, flags, "--batch-size 3 --output-dir", tmp_path / "out")
    assert [step["learning_rate"] for step in product.steps(tmp_path / "out")] == rates
