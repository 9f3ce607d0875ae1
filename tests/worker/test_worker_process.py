"""The protocol, through a real process."""

import json
import os
import re
import signal

from worker_helpers import CONVERSATIONS, TINY_GLM, ask_process, start_worker

TOKENIZE = {"op": "tokenize", "model": str(TINY_GLM), "reasoning": "template"}
PING = {"op": "resolve", "id": str(TINY_GLM), "kind": "adapter"}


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
    assert output.endswith(b'{"result":{}}\n')
    assert re.search(rb"\| +transformers\.", imports)
    assert not re.search(rb"\| +torch\.", imports)


def test_rows_stream_out_before_the_file_ends(tmp_path):
    os.mkfifo(dataset := tmp_path / "data.jsonl")
    with start_worker() as worker:
        worker.stdin.write(json.dumps(TOKENIZE | {"dataset": str(dataset)}).encode() + b"\n")
        worker.stdin.flush()
        with dataset.open("wb", buffering=0) as source:
            source.write(b'{"input_ids": [1]}\n')
            assert json.loads(worker.stdout.readline()) == {"row": {"line": 1, "input_ids": [1]}}
        assert json.loads(worker.stdout.readline()) == {"result": {}}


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
