"""Mishaps: two jobs in one folder, files that change under a run, files saved by hand, and text that must stay text.

Where a refusal would do, a case accepts it. A warning is never enough.
"""

import contextlib
import csv
import gzip
import json
import os
import random
import shutil
import signal
import socket
import struct
import subprocess
import time

import pytest

import files
from product import attempt, command, run

CONFIG = files.TINY_GLM / "config.json"
PAIRS = [("Define dusk.", "Late twilight."), ("Name a star.", "Sirius."), ("And a planet?", "Venus.")]
JSONL = "".join(json.dumps({"instruction": q, "output": a}) + "\n" for q, a in PAIRS)
TSV = "instruction\toutput\n" + "".join(f"{q}\t{a}\n" for q, a in PAIRS)
ESCAPE = "\x1b]0;title\x07"


@contextlib.contextmanager
def started(*words, **options):
    with subprocess.Popen(
        command(*words), stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True, **options
    ) as process:
        try:
            yield process
        finally:
            process.kill()


def pause_once(process, path):
    """Stops the process as soon as `path` exists."""
    while not path.exists():
        if process.poll() is not None:
            raise RuntimeError(process.stderr.read())
        time.sleep(0.001)
    process.send_signal(signal.SIGSTOP)


def go_on(process):
    process.send_signal(signal.SIGCONT)
    return process.communicate(timeout=300)[1]


def preview(model, dataset, *options):
    result = attempt("preview --json --model", model, "--dataset", dataset, *options)
    return result, [json.loads(line)["input_ids"] for line in result.stdout.splitlines()]


def refuses(result, naming):
    return result.returncode in (1, 2) and naming in result.stderr


def write(path, text, encoding="utf-8"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text, encoding)
    return path


def weights(folder):
    return (folder / "model.safetensors").read_bytes()


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOAM_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tiny")
    run("init --config", CONFIG, "--output-dir", folder)
    return folder


@pytest.fixture
def base(tiny, tmp_path):
    """A copy that a test may change."""
    return shutil.copytree(tiny, tmp_path / "base")


@pytest.fixture(scope="session")
def clean(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("clean")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GLOAM_CACHE", str(folder))
        return preview(tiny, write(folder / "clean.jsonl", JSONL))[1]


@pytest.fixture
def ids(tmp_path):
    draw = random.Random(0)
    rows = [{"input_ids": [draw.randrange(2, 250) for _ in range(n)]} for n in (67, 2, 33, 3, 19, 41)]
    return write(tmp_path / "ids.jsonl", "".join(json.dumps(row) + "\n" for row in rows))


def training(model, ids, output, steps=40):
    return (
        "train --threads 1 --batch-size 2 --model",
        model,
        "--dataset",
        ids,
        "--output-dir",
        output,
        "--max-steps",
        steps,
    )


# Results that are wrong or lost


def test_an_export_that_succeeds_leaves_its_own_weights(tmp_path):
    larger = json.loads(CONFIG.read_text()) | {"hidden_size": 512, "vocab_size": 20000, "moe_intermediate_size": 256}
    file = write(tmp_path / "larger.json", json.dumps(larger))
    for seed in (1, 2):
        run("init --config", file, "--seed", seed, "--output-dir", tmp_path / f"model{seed}")
    run("export --model", tmp_path / "model1", "--output-dir", tmp_path / "alone")
    output = tmp_path / "merged"
    draft = output / ".checkpoint.partial/model.safetensors"

    def pause_while_writing(process, other_than=None):
        while process.poll() is None:
            with contextlib.suppress(FileNotFoundError):
                if (status := draft.stat()).st_ino != other_than and status.st_blocks * 512 > 10**6:
                    process.send_signal(signal.SIGSTOP)
                    return status.st_ino
        return None

    with started("export --model", tmp_path / "model1", "--output-dir", output) as first:
        first_draft = pause_while_writing(first)
        with started("export --model", tmp_path / "model2", "--output-dir", output) as second:
            pause_while_writing(second, other_than=first_draft)
            go_on(first)
            is_its_own = first.returncode != 0 or weights(output) == weights(tmp_path / "alone")
    assert is_its_own, "exit 0, but the folder holds other weights than this export's"


def test_a_base_overwritten_during_a_run_is_noticed(base, ids, tmp_path):
    run("init --seed 7 --config", CONFIG, "--output-dir", tmp_path / "other")
    run(*training(base, ids, tmp_path / "unbroken"))
    with started(*training(base, ids, tmp_path / "out")) as process:
        pause_once(process, tmp_path / "out/metrics.jsonl")
        # It writes in place, as cp does.
        shutil.copyfile(tmp_path / "other/model.safetensors", base / "model.safetensors")
        errors = go_on(process)
    if process.returncode != 0:
        assert "model.safetensors" in errors.splitlines()[-1]
        return
    got, wanted = (tmp_path / name / "final/adapter_model.safetensors" for name in ("out", "unbroken"))
    unchanged = got.read_bytes() == wanted.read_bytes()
    assert unchanged, "exit 0, with an adapter that was trained on two bases"


def test_a_base_cut_short_during_a_run_is_named(base, ids, tmp_path):
    with started(*training(base, ids, tmp_path / "out")) as process:
        pause_once(process, tmp_path / "out/metrics.jsonl")
        os.truncate(base / "model.safetensors", 1000)
        errors = go_on(process)
    assert process.returncode in (0, 1), f"ended by signal {-process.returncode}, with no message"
    assert process.returncode == 0 or "model.safetensors" in errors


def test_resume_refuses_a_base_with_other_embedding_rows(base, ids, tmp_path):
    run(*training(base, ids, tmp_path / "out", 2), "--save-steps 2")
    data = bytearray(weights(base))
    (size,) = struct.unpack("<Q", data[:8])
    begin, end = json.loads(data[8 : 8 + size])["model.embed_tokens.weight"]["data_offsets"]
    for at in range(8 + size + begin + 512 + 3, 8 + size + end, 4):  # This flips the signs in all but the first row.
        data[at] ^= 0x80
    (base / "model.safetensors").write_bytes(data)
    assert attempt(*training(base, ids, tmp_path / "out", 4), "--save-steps 2 --resume").returncode == 1


def test_final_keeps_its_tokenizer_when_the_base_is_moved(base, ids, tmp_path):
    with started(*training(base, ids, tmp_path / "out"), "--tuner full") as process:
        pause_once(process, tmp_path / "out/metrics.jsonl")
        base.rename(tmp_path / "moved")
        go_on(process)
    assert (tmp_path / "out/final/tokenizer.json").exists()


def test_logprobs_do_not_replace_a_file_of_the_model(base, ids):
    before = weights(base)
    attempt("eval --model", base, "--dataset", ids, "--logprobs", base / "model.safetensors")
    kept = weights(base) == before
    assert kept


def test_a_damaged_token_cache_is_not_used(tiny, tmp_path):
    dataset = write(tmp_path / "texts.jsonl", (json.dumps({"text": "dusk and dawn " * 50}) + "\n") * 20)
    _, before = preview(tiny, dataset)
    with next((tmp_path / "cache/tokens").iterdir()).open("r+b") as store:
        store.seek(4096)
        store.write(bytes(4096))
    result, after = preview(tiny, dataset)
    same = after == before
    assert same or result.returncode == 1


# Silent misreads


@pytest.mark.parametrize(
    ("name", "text", "encoding"),
    [
        ("from-notepad.jsonl.txt", JSONL, "utf-8"),
        ("excel-unicode-text.txt", TSV, "utf-16"),
    ],
    ids=["jsonl", "excel"],
)
def test_rows_in_a_txt_file_are_not_silently_one_document(tiny, clean, tmp_path, name, text, encoding):
    result, got = preview(tiny, write(tmp_path / name, text, encoding))
    assert got == clean or refuses(result, name)


@pytest.mark.parametrize(
    ("data", "other"),
    [
        ("trainset.jsonl", "testset.jsonl"),
        ("data.jsonl", "test.jsonl"),
        ("data.jsonl", "README.txt"),
        ("data.jsonl", "data.jsonl.gz"),
    ],
)
def test_a_folder_does_not_silently_add_what_is_no_training_data(tiny, clean, tmp_path, data, other):
    write(tmp_path / "set" / data, JSONL)
    content = b"Collected in 2024.\n" if other.endswith(".txt") else JSONL.encode()
    (tmp_path / "set" / other).write_bytes(gzip.compress(content) if other.endswith(".gz") else content)
    result, got = preview(tiny, tmp_path / "set")
    assert got == clean or refuses(result, other)


def test_a_stray_quote_in_a_tsv_does_not_silently_swallow_rows(tiny, tmp_path):
    text = 'instruction\toutput\nQuote it.\t"To be or not\nNext?\tYes.\nSize?\tIt is 12"\nLast?\tNo.\n'
    result, got = preview(tiny, write(tmp_path / "qa.tsv", text))
    assert len(got) == 4 or refuses(result, "qa.tsv")


def test_a_title_named_text_is_not_the_header(tiny, clean, tmp_path):
    result, got = preview(tiny, write(tmp_path / "qa.csv", "Text,\n" + TSV.replace("\t", ",")))
    assert got == clean or result.returncode == 1


@pytest.mark.parametrize(("answer", "spell"), [("completion", repr), ("response", json.dumps)], ids=["pandas", "json"])
def test_messages_in_a_prompt_cell_are_not_taught_as_text(tiny, clean, tmp_path, answer, spell):
    with (tmp_path / "qa.csv").open("w", newline="") as file:
        csv.writer(file).writerows(
            [["prompt", answer]]
            + [
                [
                    spell([{"role": "user", "content": q}]),
                    spell([{"role": "assistant", "content": a}]) if answer == "completion" else a,
                ]
                for q, a in PAIRS
            ]
        )
    result, got = preview(tiny, tmp_path / "qa.csv")
    assert got == clean or result.returncode == 1


# False alarms, and messages that miss the cause


def test_verify_passes_the_indexers_of_a_fresh_model(ids, tmp_path):
    usual = json.loads(CONFIG.read_text()) | {"initializer_range": 0.02}
    file = write(tmp_path / "usual.json", json.dumps(usual))
    for seed in range(3):
        run("init --overwrite --config", file, "--seed", seed, "--output-dir", tmp_path / "model")
        result = attempt("verify --threads 1 --tuner indexer --model", tmp_path / "model", "--dataset", ids)
        assert result.returncode == 0, result.stderr.splitlines()[-1]


def test_a_typo_in_a_chat_template_is_named(tiny, tmp_path):
    source = (tiny / "chat_template.jinja").read_text().replace("endmacro", "endmacr", 1)
    result, _ = preview(
        tiny, write(tmp_path / "qa.jsonl", JSONL), "--chat-template", write(tmp_path / "t.jinja", source)
    )
    assert "endmacr" in result.stderr


def test_a_full_disk_is_named_on_two_ranks(tiny, ids, tmp_path):
    """It is a race, which about three starts in ten lose."""
    disk = tmp_path / "disk"
    disk.mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=3500k", "tmpfs", disk], check=False).returncode != 0:
        pytest.skip("cannot mount a tmpfs")
    try:
        for _ in range(20):
            shutil.rmtree(disk / "out", ignore_errors=True)
            result = attempt(*training(tiny, ids, disk / "out", 6), "--save-steps 2 --nproc 2")
            assert "No space left" in result.stderr.splitlines()[-1]
    finally:
        subprocess.run(["umount", disk], check=True)


# What reaches the terminal, the network and an export


@pytest.mark.parametrize(
    "row",
    [
        {"messages": [{"role": "user", "content": "a" + ESCAPE}, {"role": "assistant", "content": "b"}]},
        {"text": "a", ESCAPE: 1},
        {"messages": [{"role": ESCAPE, "content": "a"}]},
    ],
    ids=["content", "key", "role"],
)
def test_escape_codes_in_data_are_shown_as_text(tiny, tmp_path, row):
    result = attempt("preview --model", tiny, "--dataset", write(tmp_path / "rows.jsonl", json.dumps(row) + "\n"))
    assert "\x1b" not in result.stdout + result.stderr


def test_ranks_that_meet_on_the_loopback_listen_only_there(tiny, ids, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    shared = os.environ | {"OMPI_COMM_WORLD_SIZE": "2", "OMPI_COMM_WORLD_LOCAL_SIZE": "2", "MASTER_PORT": str(port)}
    words = training(tiny, ids, tmp_path / "out", 10000)
    with (
        started(*words, env=shared | {"OMPI_COMM_WORLD_RANK": "0"}) as leader,
        started(*words, env=shared | {"OMPI_COMM_WORLD_RANK": "1"}),
    ):
        pause_once(leader, tmp_path / "out/metrics.jsonl")
        listening = subprocess.run(["ss", "-ltnH", f"sport = :{port}"], capture_output=True, text=True, check=True)
    assert {line.split()[3] for line in listening.stdout.splitlines()} == {f"127.0.0.1:{port}"}


def test_export_does_not_copy_a_file_from_outside_the_model(base, tmp_path):
    (base / "vocab.txt").symlink_to(write(tmp_path / "elsewhere/notes.txt", "private"))
    result = attempt("export --model", base, "--output-dir", tmp_path / "out")
    assert not (tmp_path / "out/vocab.txt").exists()
    assert "vocab.txt" in result.stderr
