"""After a run, its recipe stands for its result and its held-out set."""

import json

import pytest

import checks
import files
import product
import tiny

pytestmark = pytest.mark.usefixtures("warm_worker")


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


def test_the_recipes_template_does_not_undo_what_the_result_was_taught(tmp_path, chat_model, recipe):
    template = str(chat_model / "chat_template.jinja")
    messages = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello."}]
    tiny.write_dataset([{"messages": messages}], tmp_path / "train.jsonl")
    product.run("train", file := recipe(model=str(chat_model), chat_template=template))
    models = [(file,), ("--model", chat_model, "--adapter run/final"), ("--model", chat_model)]
    own, named, base = (product.report("generate --prompt Hi --max-new-tokens 1", *m)["prompt_ids"] for m in models)
    assert own == named != base


def test_the_recipes_share_is_not_taken_of_other_data(llama, recipe):
    product.run("train", file := recipe(eval_share=0.4))
    whole = product.report("eval --dataset dev.jsonl --adapter run/final --model", llama)
    assert product.report("eval", file, "--dataset dev.jsonl") == whole


def test_a_folders_held_out_split_is_the_one_that_the_run_used(tmp_path, recipe):
    (tmp_path / "set").mkdir()
    for name in ("train.jsonl", "dev.jsonl"):
        (tmp_path / name).rename(tmp_path / "set" / name)
    product.run("train", file := recipe(dataset="set", eval_dataset="set"))
    assert product.report("eval", file)["loss"] == pytest.approx(last_evaluation(tmp_path / "run"), rel=1e-6)


def test_a_dense_warm_up_ends_on_the_loss_of_its_sparse_result(tmp_path, glm, recipe):
    tiny.write_dataset(tiny.make_samples(0, lengths=[40]), tmp_path / "dev.jsonl")
    product.run("train", file := recipe(model=str(glm), tuner="indexer", dense_warmup=True, eval_dataset="dev.jsonl"))
    served = product.report("eval --model run/final --dataset dev.jsonl")["loss"]
    assert product.report("eval", file)["loss"] == served == pytest.approx(last_evaluation(tmp_path / "run"), rel=1e-6)


@pytest.mark.parametrize("folder", ["$HOME/run", "runs/${USER}"])
def test_a_variable_in_a_path_makes_no_folder_of_that_name(recipe, folder):
    assert "only a shell replaces" in product.error("train", recipe(output_dir=folder), status=2)
