"""After a run, its recipe stands for its result and its held-out set."""

import json

import pytest

import checks
import files
import product
import tiny


@pytest.fixture
def recipe(tmp_path, llama, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for seed, name in enumerate(["train", "dev"]):
        tiny.write_dataset(tiny.make_samples(seed, lengths=[9, 20, 5, 14, 11, 7]), tmp_path / f"{name}.jsonl")

    def write(**keys):
        usual = {"model": str(llama), "dataset": "train.jsonl", "output_dir": "run", "learning_rate": 0.01}
        (tmp_path / "recipe.yaml").write_text(json.dumps(usual | keys))
        return "recipe.yaml"

    return write


def last_evaluation(run) -> float:
    return json.loads((run / "metrics.jsonl").read_text().splitlines()[-1])["eval_loss"]


@pytest.mark.parametrize(
    "keys", [{"eval_dataset": "mine=dev.jsonl"}, {"eval_share": 0.4, "tuner": "full"}], ids=["adapter", "full"]
)
def test_eval_gives_the_loss_that_the_run_ended_on(tmp_path, recipe, keys):
    product.run("train", file := recipe(**keys))
    result = product.attempt("eval --json", file)
    assert json.loads(result.stdout)["loss"] == pytest.approx(last_evaluation(tmp_path / "run"), rel=1e-6)
    assert "run/final" in result.stderr and ("held-out" in result.stderr or "holds out" in result.stderr)


def test_before_the_run_and_with_a_flag_it_is_the_base(llama, recipe):
    base = product.report("eval --dataset train.jsonl --model", llama)
    file = recipe()
    assert "no result yet" in product.messages("eval", file)
    assert product.report("eval", file) == base
    product.run("train", file)
    assert "trained on" in product.messages("eval", file)
    assert product.report("eval", file, "--model", llama) == base != product.report("eval", file)


def test_generate_answers_with_the_result(chat_model, recipe):
    product.run("train", file := recipe(model=str(chat_model), dataset=str(files.CONVERSATIONS), max_steps=2))
    asking = "generate --prompt Hi --max-new-tokens 8"
    named = product.report(asking, "--model", chat_model, "--adapter run/final")
    assert product.report(asking, file) == named != product.report(asking, "--model", chat_model)


def test_export_merges_the_result_and_not_into_the_run(tmp_path, llama, recipe):
    file = recipe(overwrite=True, save_dtype="bfloat16")
    assert "has not finished" in product.error("export", file, "--output-dir merged")
    product.run("train", file)
    before = files.contents(tmp_path / "run")
    assert "--output-dir" in product.error("export", file, status=2)
    assert "training run" in product.error("export", file, "--output-dir run")
    assert files.contents(tmp_path / "run") == before
    product.run("export", file, "--output-dir merged")
    product.run("export --adapter run/final --output-dir named --model", llama)
    checks.assert_same_bits(tmp_path / "merged", tmp_path / "named")
    assert "--overwrite" in product.error("export", file, "--output-dir merged")


def test_a_recipe_for_an_export_keeps_its_folder(tmp_path, llama):
    (tmp_path / "export.yaml").write_text(f"model: {llama}\noutput-dir: {tmp_path / 'out'}\n")
    product.run("export", tmp_path / "export.yaml")
    checks.assert_same_bits(tmp_path / "out", llama)
