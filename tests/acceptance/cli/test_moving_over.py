"""Someone who comes from another trainer gets the same run, or is told what differs."""

import json

import pytest
import yaml

import product
import tiny
from chats import say
from product import Word

COMMON = "learning_rate: 3e-4\ngradient_accumulation_steps: 5\nlora_alpha: 10\nsave_total_limit: 2\n"
ARGUMENTS = "per_device_train_batch_size: 3\nnum_train_epochs: 2\nlr_scheduler_type: constant_with_warmup\n"
RECIPES = {
    "ms-swift": ARGUMENTS + "model: a/b\ntuner_type: lora\nlora_rank: 4\nmax_length: 900\ntorch_dtype: bfloat16\n",
    "llama-factory": ARGUMENTS + "model_name_or_path: a/b\nstage: sft\nlora_rank: 4\ncutoff_len: 900\nbf16: true\n",
    "trl": ARGUMENTS + "model_name_or_path: a/b\nuse_peft: true\nlora_r: 4\nmax_length: 900\nbf16: true\n",
    "axolotl": "base_model: a/b\nadapter: lora\nlora_r: 4\nsequence_len: 900\nmicro_batch_size: 3\nnum_epochs: 2\n"
    "lr_scheduler: constant\nbf16: true\nwandb_project:\n",
}


@pytest.fixture
def translate(tmp_path):
    def run(text, *options, name="job.yaml"):
        (tmp_path / name).write_bytes(text.encode())
        result = product.attempt("translate", tmp_path / name, *options)
        assert result.returncode == 0, result.stderr
        return yaml.safe_load(result.stdout), result.stderr

    return run


def some(recipe, names):
    return [recipe.get(name) for name in names.split()]


@pytest.mark.parametrize("trainer", RECIPES)
def test_each_trainers_recipe_gives_the_same_run(translate, trainer):
    recipe, notes = translate(COMMON + RECIPES[trainer] + "neftune_noise_alpha: 5\nunheard_of: 1\n", "--devices 4")
    assert some(recipe, "model tuner lora-rank lora-alpha max-length dtype") == ["a/b", "lora", 4, 10, 900, "bfloat16"]
    assert some(recipe, "batch-size epochs lr-scheduler keep-checkpoints") == [60, 2, "constant", 2]
    assert float(recipe["learning-rate"]) == 3e-4
    assert "neftune_noise_alpha has no counterpart" in notes
    assert "unheard_of has no counterpart" in notes


def test_what_a_job_leaves_out_takes_its_own_trainers_default(translate):
    recipe, notes = translate("model: a/b\n", "--devices 3")
    assert some(recipe, "batch-size lora-rank lora-alpha weight-decay adam-beta2") == [18, 8, 32, 0.1, 0.95]
    assert some(recipe, "lora-dropout target-modules") == [0.05, ["served"]]
    assert "kv_b_proj" in notes
    recipe, _ = translate("base_model: a/b\n")
    assert some(recipe, "tuner batch-size epochs overlong lora-rank") == ["full", 1, 1, "drop", None]


@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
def test_a_script_is_read_as_a_shell_would_and_never_run(translate, tmp_path, line_end):
    script = f"""\
# swift sft --model not/this
cards=4; note=$(touch {tmp_path}/ran)
NPROC_PER_NODE=$cards swift rlhf --rlhf_type grpo --model=a/b \\
    --dataset 'my rows.jsonl#500' "more.jsonl" --target_modules q_proj v_proj \\
    --per_device_train_batch_size 6 --gradient_accumulation_steps 2 --num_generations 4 --use_vllm > log 2>&1
"""
    recipe, notes = translate(script.replace("\n", line_end), name="job.sh")
    assert some(recipe, "model objective batch-size clip-high") == ["a/b", "grpo", 12, 0.2]
    assert some(recipe, "dataset target-modules") == [["my rows.jsonl", "more.jsonl"], ["q_proj", "v_proj"]]
    assert "different numbers of rows" in notes
    assert "lora_dropout is left out" in notes
    assert "--sampler" in notes
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    "launch", ["python trl/scripts/dpo.py", "accelerate launch --config_file z.yaml examples/scripts/dpo.py"]
)
def test_a_script_that_trl_ships_counts_as_its_command(translate, launch):
    recipe, _ = translate(f"chmod +x trl/scripts/kto.py\n{launch} --model_name_or_path a/b --use_peft", name="job.sh")
    assert some(recipe, "model objective tuner") == ["a/b", "dpo", "lora"]


def test_a_commands_flags_win_over_the_config_that_it_names(translate, tmp_path):
    (config := tmp_path / "config.yaml").write_text("model_name_or_path: a/b\nlearning_rate: 0.5\n")
    recipe, _ = translate(f"trl kto --config {config} --learning_rate 0.25", name="job.sh")
    assert some(recipe, "model objective learning-rate") == ["a/b", "kto", 0.25]


def test_trackers_a_system_message_and_a_number_of_rows_carry_over(translate):
    job = "model: a/b\ndataset: [a#300, b#300]\nsystem: Be brief.\nuse_rslora: true\nreport_to: [swanlab, aim]\n"
    recipe, notes = translate(job)
    assert some(recipe, "dataset max-rows system") == [["a", "b"], 300, "Be brief."]
    assert some(recipe, "use-rslora report-to") == [True, ["swanlab"]]
    assert "report_to has aim" in notes
    assert translate("base_model: a/b\nwandb_project: tides\n")[0]["report-to"] == ["wandb"]


def test_a_system_message_may_be_in_a_file_and_a_validation_set_is_whole(translate, tmp_path):
    (tmp_path / "system.txt").write_text("Be brief.\nBe kind.")
    for system in (tmp_path / "system.txt", r"Be brief.\nBe kind."):
        assert translate(f"model: a/b\nsystem: {system}\n")[0]["system"] == "Be brief.\nBe kind."
    recipe, notes = translate("model: a/b\nsystem: absent.txt\nval_dataset: v.jsonl#100\n")
    assert "system" not in recipe
    assert "absent.txt" in notes
    assert "All rows of the validation set v.jsonl#100" in notes


def test_a_packed_batch_is_counted_in_tokens_and_split_samples_once(translate):
    job = "base_model: a/b\nsample_packing: true\nsequence_len: 1_000\nmicro_batch_size: 3\ncontext_parallel_size: 2\n"
    assert some(translate(job, "--devices 4")[0], "batch-tokens batch-size context-parallel") == [6000, None, 2]


def test_a_translated_recipe_trains(translate, tmp_path, llama, dataset):
    (tmp_path / "dataset_info.json").write_text(json.dumps({"tides": {"file_name": dataset.name}}))
    job = dict(model_name_or_path=str(llama), stage="sft", dataset="tides", dataset_dir=str(tmp_path), max_steps=2)
    recipe, _ = translate(yaml.safe_dump(job | dict(eval_steps=5, output_dir=str(tmp_path / "out"))))
    (tmp_path / "ours.yaml").write_text(yaml.safe_dump(recipe))
    assert "has no effect" not in product.messages("train", tmp_path / "ours.yaml")
    assert len(product.steps(tmp_path / "out")) == 2


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("job.yaml", "model_name_or_path: a/b\nstage: ppo\n", "objective is ppo"),
        ("job.yaml", "model_name_or_path: a/b\nfinetuning_type: oft\n", "tuner is oft"),
        ("job.yaml", "model: a/b\ntask_type: seq_cls\n", "classifier"),
        ("job.yaml", "model: a/b\ngradient_accumulation_steps: many\n", "gradient_accumulation_steps"),
        ("job.yaml", "epochs: 3\n", "no recipe of"),
        ("job.sh", "axolotl train lora.yml\n", "Translate that file"),
        ("job.sh", "echo hello\n", "swift sft"),
        ("job.sh", "python mine/scripts/sft.py --model_name_or_path a/b\n", "runs mine/scripts/sft.py"),
        ("job.sh", "trl rloo --model_name_or_path a/b\n", "objective is rloo"),
        ("job.sh", "trl sft --config absent.yaml\n", "absent.yaml, which is not there"),
    ],
)
def test_what_cannot_be_translated_says_why(tmp_path, name, text, cause):
    (tmp_path / name).write_text(text)
    product.refuses("translate", tmp_path / name, naming=[cause])


def test_all_foreign_flags_are_answered_at_once():
    flags = "--tuner_type lora --save_total_limit 2 --gradient_accumulation_steps 4 --flash_attn fa2 --use_dora --xyzzy"
    message = product.error("train", flags, status=2)
    for answer in "is --tuner", "is --keep-checkpoints", "is --batch-size", "is not needed", "has no counterpart":
        assert answer in message
    assert "--xyzzy is not an option" in message
    assert "Did you mean" not in message


def test_so_are_the_keys_of_a_foreign_recipe(tmp_path):
    (tmp_path / "job.yaml").write_text("bf16: true\nlr_scheduler: inverse\ncutoff_len: 9\n")
    message = product.error("train", tmp_path / "job.yaml", status=2)
    assert all(part in message for part in ("job.yaml:1: bf16 is --dtype", "job.yaml:3: cutoff_len", "gloam translate"))


@pytest.mark.parametrize(("theirs", "ours"), [("merge", "gloam export"), ("sft", "gloam train"), ("deploy", "vLLM")])
def test_a_foreign_command_is_answered(theirs, ours):
    assert ours in product.error(theirs, status=2)


def test_values_are_taken_as_people_type_them(tmp_path, llama, dataset):
    (tmp_path / "recipe.yaml").write_text("max-steps: 1\n")
    (tmp_path / "more.jsonl").write_text(dataset.read_text())
    typed = "--dtype bf16 --max-length 2k --save-steps 1.5k --target-modules q_proj v_proj --dataset"
    files = dataset, tmp_path / "more.jsonl", tmp_path / "recipe.yaml"
    product.run("train --model", llama, "--output-dir", tmp_path / "out", typed, *files)
    recipe = yaml.safe_load((tmp_path / "out/resolved-recipe.yaml").read_text())
    assert some(recipe, "dtype max-length save-steps max-steps") == ["bfloat16", 2048, 1500, 1]
    assert (recipe["target-modules"], len(recipe["dataset"])) == (["q_proj", "v_proj"], 2)


def test_a_flag_with_one_dash_is_told_so():
    assert "-seed needs two dashes" in product.error("train -seed 1", status=2)


def test_an_adapter_names_its_own_model(tmp_path, llama, dataset):
    product.train(llama, dataset, tmp_path / "out")
    adapter = tmp_path / "out/final"
    scoring = ["eval --dataset", dataset, "--adapter", adapter]
    assert product.report(*scoring) == product.report(*scoring, "--model", llama)
    product.run("export --adapter", adapter, "--output-dir", tmp_path / "merged")
    product.run("verify --adapter", adapter, "--dataset", dataset)
    product.run("train --max-steps 1 --adapter", adapter, "--dataset", dataset, "--output-dir", tmp_path / "more")

    config = json.loads((adapter / "adapter_config.json").read_text())
    for base, cause in ((str(tmp_path / "moved"), "Name its new place"), (None, "--model is required")):
        (adapter / "adapter_config.json").write_text(json.dumps(config | {"base_model_name_or_path": base}))
        assert cause in product.error(*scoring, status=2)


def test_a_recipes_result_brings_its_own_base_and_its_whole_held_out_set(tmp_path, llama, dataset):
    held_out = tiny.write_dataset([{"input_ids": [token, 5, 6, token]} for token in (2, 3, 4)], tmp_path / "held.jsonl")
    recipe = tmp_path / "recipe.yaml"
    keys = {"dataset": dataset, "eval-dataset": held_out, "output-dir": tmp_path / "out", "max-rows": 1, "max-steps": 1}
    recipe.write_text("".join(f"{key}: {value}\n" for key, value in keys.items()))
    product.run("train", recipe, "--model", llama)
    expected = product.report("eval --model", llama, "--adapter", tmp_path / "out/final", "--dataset", held_out)
    assert product.report("eval", recipe) == expected
    assert product.report("eval", recipe, "--dataset", held_out) == expected


def test_only_the_first_rows_of_each_dataset_are_used(tmp_path, llama):
    (tmp_path / "shards").mkdir()
    for file, ids in {
        "shards/a.jsonl": [2, 3],
        "shards/b.jsonl": [4, 5],
        "shards/c.jsonl": [6],
        "one.jsonl": [7],
    }.items():
        tiny.write_dataset([{"input_ids": [token] * 4} for token in ids], tmp_path / file)
    with (tmp_path / "shards/b.jsonl").open("a") as unread:
        unread.write("no row\n")
    data = tmp_path / "shards/*.jsonl", "--dataset", tmp_path / "one.jsonl", "--max-rows 3"
    assert [sample["input_ids"][0] for sample in product.preview(llama, *data)] == [2, 3, 4, 7]
    answers = product.run("generate --max-new-tokens 1 --model", llama, "--dataset", *data).splitlines()
    assert [json.loads(answer)["prompt_ids"][0] for answer in answers] == [2, 3, 4, 7]


@pytest.mark.usefixtures("warm_worker")
def test_a_system_message_goes_to_the_conversations_that_lack_one(tmp_path, chat):
    turns = [say("user", "Hello"), say("assistant", "Hi")]
    own = {"messages": [say("system", "Own"), *turns]}
    given = tiny.write_dataset([{"messages": turns}, own], tmp_path / "given.jsonl")
    meant = tiny.write_dataset([{"messages": [say("system", "Be brief"), *turns]}, own], tmp_path / "meant.jsonl")
    found, expected = product.preview(chat[0], given, "--system", Word("Be brief")), product.preview(chat[0], meant)
    assert [sample["input_ids"] for sample in found] == [sample["input_ids"] for sample in expected]
