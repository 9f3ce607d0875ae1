"""Text stays text, files stay where they are, and absurd sizes are named."""

import json
import os
import pty
import shutil
import subprocess

import pytest

import files
import launching
import product
import tiny

pytestmark = pytest.mark.usefixtures("warm_worker")

CODES = "\x1b]0;title\x07 \x9b2J \r \u202e"


def has_codes(text: str) -> bool:
    return any(code in text for code in "\x1b\x07\x9b\r\u202e")


def raw_output(*words) -> str:
    result = subprocess.run(product.command(*words), capture_output=True, timeout=product.TIMEOUT, check=False)
    return (result.stdout + result.stderr).decode()


def test_codes_in_a_config_a_name_and_a_recipe_are_spelled_out(tmp_path, llama, dataset):
    source = tiny.write_variant(llama, tmp_path / "m", hidden_act=CODES)
    (tmp_path / "recipe.yaml").write_text(json.dumps({CODES: 1}))
    for words in (
        ("inspect --model", source),
        ("eval", tmp_path / "recipe.yaml"),
        ("preview --model", llama, "--dataset", shutil.copy(dataset, tmp_path / f"{CODES}.jsonl")),
    ):
        shown = raw_output(*(product.Word(word) if CODES in str(word) else word for word in words))
        assert "title" in shown and not has_codes(shown)


def test_json_keeps_the_value_of_what_it_spells_out(tmp_path, chat_model):
    row = {"messages": [{"role": "user", "content": CODES}, {"role": "assistant", "content": "So."}]}
    rows = tiny.write_dataset([row], tmp_path / "rows.jsonl")
    line = product.run("generate --max-new-tokens 1 --model", chat_model, "--dataset", rows)
    assert not has_codes(line)
    assert json.loads(line)["messages"] == row["messages"][:1]


@pytest.mark.parametrize("command", ["train", "generate"])
def test_a_log_file_gets_no_codes_while_stdout_is_a_terminal(tmp_path, chat_model, command):
    options = "--max-steps 2 --output-dir" if command == "train" else "--limit 2 --max-new-tokens 1"
    words = (
        command,
        "--model",
        chat_model,
        "--dataset",
        files.CONVERSATIONS,
        options,
        *[tmp_path] * (command == "train"),
    )
    ours, theirs = pty.openpty()
    try:
        log = subprocess.run(product.command(*words), stdout=theirs, stderr=subprocess.PIPE, check=True).stderr
    finally:
        os.close(ours)
        os.close(theirs)
    assert log and not has_codes(log.decode())


def test_a_template_that_loops_is_stopped(tmp_path, chat_model):
    source = "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}"
    (tmp_path / "t.jinja").write_text(source + (files.TINY_GLM / "chat_template.jinja").read_text())
    words = "preview --model", chat_model, "--dataset", files.CONVERSATIONS, "--chat-template", tmp_path / "t.jinja"
    assert "loop" in product.error(*words, "--bad-rows skip")


@pytest.mark.parametrize("target", ["config.json", "link", "notes.txt", "model.safetensors.index.json"])
def test_logprobs_replace_only_earlier_logprobs(tmp_path, llama, dataset, target):
    base = shutil.copytree(llama, tmp_path / "base")
    (base / "link").symlink_to(dataset)
    (base / "notes.txt").write_text("mine")
    before = files.contents(base)
    evaluating = "eval --model", base, "--dataset", dataset, "--logprobs"
    assert "--logprobs" in product.error(*evaluating, base / target)
    assert files.contents(base) == before
    for _ in range(2):
        product.run(*evaluating, tmp_path / "out.jsonl")


@pytest.mark.parametrize("address", ["localhost", "this machine's name"])
def test_ranks_on_one_machine_listen_only_on_the_loopback(tmp_path, llama, dataset, address):
    words = product.training(llama, dataset, tmp_path / "out", "--max-steps 1000000")
    master = {"MASTER_ADDR": "localhost" if address == "localhost" else os.uname().nodename}
    with launching.start(tmp_path, [product.command(*words)] * 2, [r | master for r in launching.by_hand(2)]) as run:
        launching.wait_for(lambda: product.steps(tmp_path / "out"), "a step")
        sockets = subprocess.run(["ss", "-ltnpH"], capture_output=True, text=True, check=True).stdout.splitlines()
        ours = [line.split()[3] for line in sockets if any(f"pid={pid}," in line for pid in run.ranks())]
    assert ours and all(each.startswith("127.0.0.1:") for each in ours), ours


@pytest.mark.parametrize("command", ["train", "verify", "plan"])
@pytest.mark.parametrize("option", ["--batch-size 1000000000", "--batch-size 9000000000000000"])
def test_an_absurd_batch_is_named(tmp_path, llama, dataset, command, option):
    words = command, "--model", llama, "--dataset", dataset, "--output-dir", tmp_path, "--max-steps 1", option
    assert "--batch-size" in product.error(*words, status=2)


@pytest.mark.parametrize("option", ["--threads 100000", "--nproc 4000"])
def test_absurd_numbers_of_threads_and_ranks_are_named(llama, dataset, option):
    assert option.split()[0] in product.error("eval --model", llama, "--dataset", dataset, option, status=2)
