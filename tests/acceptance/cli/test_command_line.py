"""Flags, recipes, help and exit statuses."""

import itertools
import json
import re
import subprocess
from pathlib import Path

import pytest

import checks
import product
import tiny

pytestmark = pytest.mark.usefixtures("warm_worker")

COMMANDS = ["train", "eval", "generate", "chat", "preview", "prepare", "verify", "export", "init"]


@pytest.fixture
def inputs(tmp_path, llama, dataset):
    return ["--model", llama, "--dataset", dataset, "--output-dir", tmp_path / "out"]


@pytest.fixture
def recipe(tmp_path):
    def write(text: str):
        (tmp_path / "recipe.yaml").write_text(text)
        return tmp_path / "recipe.yaml"

    return write


def rates(tmp_path) -> list[float]:
    return [step["learning_rate"] for step in product.steps(tmp_path / "out")]


def test_version_is_printed():
    assert re.match(r"gloam \d+\.\d+\.\d+", product.run("--version"))


@pytest.mark.parametrize("words", ["--version", "--help", "train --help", "preview --json", "eval"])
def test_a_result_that_cannot_be_written_is_a_failure(llama, dataset, words):
    line = product.command(
        words, *([] if words.endswith(("--help", "--version")) else ["--model", llama, "--dataset", dataset])
    )
    with Path("/dev/full").open("w") as full:
        result = subprocess.run(
            line, stdout=full, stderr=subprocess.PIPE, text=True, timeout=product.TIMEOUT, check=False
        )
    assert result.returncode == 1
    assert result.stderr.endswith("gloam: error: cannot write to stdout: No space left on device\n")


def test_help_lists_every_command_and_a_bare_call_is_wrong():
    overview, bare = product.run("--help"), product.attempt()
    assert set(COMMANDS) <= set(re.findall(r"^  (\w+)", overview, flags=re.MULTILINE))
    assert (bare.returncode, bare.stdout, bare.stderr) == (2, "", overview)


@pytest.mark.parametrize(
    ("command", "own", "foreign"), [("train", "--lora-rank", "--prompt"), ("generate", "--prompt", "--epochs")]
)
def test_help_of_a_command_lists_its_options_alone_whatever_else_is_given(command, own, foreign):
    text = product.run(command, "--unheard-of --help")
    assert text.count(f"Usage: gloam {command}") == 1
    assert own in text
    assert foreign not in text


def test_flags_take_either_spelling_and_the_last_counts(tmp_path, inputs):
    product.run("train", *inputs, "--learning-rate 9 --max_steps=2 --lr_scheduler constant --learning_rate=0.25")
    assert rates(tmp_path) == [0.25, 0.25]


def test_no_form_undoes_a_switch(inputs):
    product.run("train", *inputs)
    assert "already holds results" in product.error("train", *inputs, "--overwrite --no_overwrite")


def test_recipe_alone_describes_a_run(tmp_path, llama, dataset, recipe):
    file = recipe(f"""
        model: {llama}
        dataset: [{dataset}, {dataset}]  # both count
        output_dir: {tmp_path / "out"}
        target-modules:
          - q_proj
          - v_proj
        learning_rate: 1e-3
        lr-scheduler: constant
        shuffle: false
        batch-size: 3
    """)
    product.run("train", file)
    flags = "--target-modules q_proj,v_proj --learning-rate 0.001 --lr-scheduler constant --no-shuffle --batch-size 3"
    product.run(
        "train --model", llama, "--dataset", dataset, "--dataset", dataset, "--output-dir", tmp_path / "flags", flags
    )
    checks.assert_same_bits(tmp_path / "out/final", tmp_path / "flags/final")


@pytest.mark.parametrize(
    ("encoding", "end"), [*itertools.product(["utf-8-sig", "utf-16", "utf-16-be"], ["\n", "\r\n"]), ("utf-8", "\r")]
)
def test_recipe_reads_the_same_however_it_was_saved(tmp_path, llama, dataset, encoding, end):
    data = dataset.rename(tmp_path / "données 数据 🌆.jsonl")
    lines = [
        f"Model: {llama}",
        "# Commentaire",
        "",
        "dataset:",
        f"  - {data}",
        "max_length: 5",
        "overlong: truncate",
        "",
    ]
    (tmp_path / "recipe.yaml").write_bytes(end.join(lines).encode(encoding))
    rows = product.run("preview --json", tmp_path / "recipe.yaml").splitlines()
    assert [json.loads(row) for row in rows] == product.preview(llama, data, "--max-length 5 --overlong truncate")


def test_recipe_in_utf_16_with_lone_carriage_returns_is_refused(tmp_path):
    (tmp_path / "recipe.yaml").write_bytes("model: m\rdataset: d\r".encode("utf-16"))
    assert "lone CR" in product.error("preview", tmp_path / "recipe.yaml", status=2)


def test_flags_win_over_the_recipe_wherever_it_stands(tmp_path, inputs, recipe):
    file = recipe("learning-rate: 9\nmax-steps: 2\nlr-scheduler: constant\ndataset: absent.jsonl\n")
    product.run("train --learning-rate 0.25", file, *inputs)
    assert rates(tmp_path) == [0.25, 0.25]


@pytest.mark.parametrize(
    ("text", "named"),
    [
        pytest.param("seed: 1\nlearning_rat: 1\n", ["recipe.yaml:2", "learning-rate"], id="misspelt key"),
        pytest.param("lora-rank: 4\nlora_rank: 8\n", ["recipe.yaml:2", "twice"], id="repeated key"),
        pytest.param("batch-size: many\n", ["recipe.yaml:1", "batch-size", "many"], id="bad value"),
        pytest.param("seed: [1\n", ["recipe.yaml:", "YAML"], id="not YAML"),
        pytest.param("#" * 2**20 + "\nseed: 1\n", ["recipe.yaml", "1 MiB"], id="too large"),
        pytest.param("seed: " + "[" * 10**5, ["recipe.yaml", "nested"], id="too deep"),
        pytest.param(",\nseed: 1\n", ["recipe.yaml", "mapping"], id="stray comma"),
        pytest.param("```yaml\nseed: 1\n```\n", ["recipe.yaml:1", "Markdown fence"], id="pasted with its fence"),
        pytest.param("- seed\n", ["recipe.yaml", "mapping"], id="not a mapping"),
    ],
)
def test_bad_recipe_is_a_wrong_command_line(inputs, recipe, text, named):
    message = product.error("train", recipe(text), *inputs, status=2)
    assert [word for word in named if word not in message] == []


@pytest.mark.parametrize(
    ("words", "named"),
    [
        ("--learning-rat 1", "Did you mean --learning-rate?"),
        ("--lr 1", "--lr is --learning-rate here."),
        ("--rank 8", "--rank is --lora-rank here."),
        ("--target-modules qproj", "Did you mean q_proj?"),
        ("--prompt Hi", "--prompt has no bearing"),
        ("--batch-size 0", "--batch-size"),
        ("--batch-size 2.5", "--batch-size"),
        ("--learning-rate -1", "--learning-rate"),
        ("--learning-rate nan", "--learning-rate"),
        ("--learning-rate 0.1 --min-learning-rate 0.2", "--min-learning-rate"),
        ("--dtype float16", "float32, bfloat16"),
        ("--seed --json", "--seed needs a value"),
        ("--resume --overwrite", "--resume and --overwrite"),
        ("absent.yaml", "absent.yaml"),
    ],
)
def test_wrong_command_line_exits_with_2_and_writes_nothing(tmp_path, inputs, words, named):
    assert named in product.error("train", *inputs, words, status=2)
    assert not (tmp_path / "out").exists()


def test_misspelt_command_gets_a_suggestion():
    assert "Did you mean train?" in product.error("trian", status=2)


def test_missing_option_is_named(llama):
    assert "--dataset" in product.error("eval --model", llama, status=2)


def test_missing_model_is_a_failure_and_not_a_wrong_command_line(tmp_path, dataset):
    assert str(tmp_path / "absent") in product.error(
        "eval --model", tmp_path / "absent", "--dataset", dataset, status=1
    )


def test_a_training_recipe_serves_eval_which_names_the_keys_that_it_leaves(tmp_path, llama, dataset):
    recipe = tmp_path / "recipe.yaml"
    recipe.write_text(f"model: {llama}\ndataset: {dataset}\nmax_length: 5\noverlong: truncate\nlearning-rate: 0.1\n")
    result = product.attempt("eval --json", recipe)
    assert result.returncode == 0 and "learning-rate" in result.stderr
    assert json.loads(result.stdout)["tokens"] == sum(min(length, 5) for length in tiny.LENGTHS)
