"""The protocol, through a real process."""

import json
import os
import re
import signal

from worker_helpers import CONVERSATIONS, TINY_GLM, ask_process, start_worker

TOKENIZE = {"op": "tokenize", "model": str(TINY_GLM), "processes": 2}
PING = {"op": "resolve", "id": str(TINY_GLM), "kind": "adapter", "weights": True}


def test_a_worker_answers_in_turn_outlives_errors_and_prints_nothing_else():
    with start_worker(LC_ALL="C", PYTHONIOENCODING="ascii") as worker:
        assert len(ask_process(worker, **TOKENIZE, dataset=str(CONVERSATIONS)).rows) == 24
        assert "does not understand" in ask_process(worker, op="sing").error
        assert "OverflowError" in ask_process(worker, op="decode", model=str(TINY_GLM), ids=[[-1]]).error
        prompt = {"text": "黄昏\n", "system": None, "chat": False, "thinking": None}
        ids = ask_process(worker, op="prompt", model=str(TINY_GLM), **prompt).result["ids"]
        assert ask_process(worker, op="decode", model=str(TINY_GLM), ids=[ids]).result == {"texts": ["黄昏\n"]}
        output, noise = worker.communicate(b"{\n")
    assert "not valid JSON" in json.loads(output)["error"]
    assert (noise, worker.returncode) == (b"", 0)


def test_torch_is_never_imported():
    with start_worker("-X", "importtime") as worker:
        output, imports = worker.communicate(json.dumps(TOKENIZE | {"dataset": str(CONVERSATIONS)}).encode())
    assert "result" in json.loads(output.splitlines()[-1])
    assert re.search(rb"\| +transformers\.", imports)
    assert not re.search(rb"\| +torch\.", imports)


def test_rows_stream_out_before_the_file_ends(tmp_path):
    os.mkfifo(dataset := tmp_path / "data.jsonl")
    with start_worker() as worker:
        worker.stdin.write(json.dumps(TOKENIZE | {"dataset": str(dataset)}).encode() + b"\n")
        worker.stdin.flush()
        with dataset.open("wb", buffering=0) as source:
            source.write(b'{"input_ids": [1]}\n')
            assert json.loads(worker.stdout.readline()) == {"row": {"line": 1, "number": 1, "input_ids": [1]}}
        assert "result" in json.loads(worker.stdout.readline())


def test_a_broken_pipe_ends_it_quietly():
    with start_worker() as worker:
        worker.stdout.close()
        worker.stdin.write(json.dumps(PING).encode() + b"\n")
        worker.stdin.flush()
        assert worker.stderr.read() == b""
    assert worker.returncode == 0


def test_ctrl_c_ends_it_quietly():
    with start_worker() as worker:
        assert ask_process(worker, **PING).result
        worker.send_signal(signal.SIGINT)
        assert worker.stderr.read() == b""
    assert worker.returncode == -signal.SIGINT


def write_many(file, **bad_lines):
    rows = [json.dumps({"instruction": f"Q{number}", "output": "A", f"key{number % 3}": 0}) for number in range(1450)]
    for line, text in bad_lines.items():
        rows[int(line.removeprefix("line")) - 1] = text
    file.write_bytes("\n".join(rows).encode(errors="surrogateescape"))
    return str(file)


def test_several_processes_give_the_rows_the_notes_and_the_first_error_of_one(tmp_path):
    good = write_many(tmp_path / "good.jsonl")
    bad = write_many(tmp_path / "bad.jsonl", line1210="{}", line1220="\udcff")
    with start_worker() as worker:
        alone, together = (ask_process(worker, **TOKENIZE | {"processes": count}, dataset=good) for count in (1, 3))
        assert (together.rows, together.notes) == (alone.rows, alone.notes)
        assert ask_process(worker, **TOKENIZE, dataset=bad).error.startswith(f"{bad}:1210: ")


def test_its_processes_do_not_outlive_a_killed_worker(tmp_path):
    with start_worker() as worker:
        worker.stdin.write(json.dumps(TOKENIZE | {"dataset": write_many(tmp_path / "d.jsonl")}).encode() + b"\n")
        worker.stdin.flush()
        for _ in range(1001):
            worker.stdout.readline()
        worker.kill()
        worker.communicate(timeout=60)  # They hold its pipes open.
