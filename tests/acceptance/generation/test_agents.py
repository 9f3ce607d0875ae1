"""`generate --turns all` and `chat`, with a tiny model that has learned one agent's trace by heart."""

import json
import os
import pty
import shutil
import signal
import subprocess

import pytest
import torch

import chats
import launching
import product
import tiny
from chats import ANSWER, CALL, QUESTION, RESULT, TOOLS, say

pytestmark = pytest.mark.usefixtures("warm_worker")

SYSTEM, THANKS, FAREWELL = "Be brief.", "Thanks.", "Fair winds, 你好."
TRACE = [say("system", SYSTEM), *chats.agent_trace(), say("user", THANKS), say("assistant", FAREWELL)]


@pytest.fixture(scope="module")
def agent(tmp_path_factory, chat, warm_worker):
    work = tmp_path_factory.mktemp("agent")
    base = tiny.write_model("llama", work / "base", vocab_size=len(chat[1]), eos_token_id=chat[1].eos_token_id)
    chat[1].save_pretrained(base)
    rows = tiny.write_dataset([{"messages": TRACE, "tools": TOOLS}], work / "rows.jsonl")
    steps = product.train(base, rows, work / "out", "--tuner full --learning-rate 0.005 --max-steps 80 --threads 1")
    assert steps[-1]["loss"] < 0.02
    (work / "tools.json").write_text(json.dumps(TOOLS))
    return work / "out/final", work / "tools.json"


def test_every_turn_is_answered_and_matching_calls_are_counted(tmp_path, agent):
    elsewhere = {"type": "function", "function": CALL | {"arguments": {"harbour": "Southwick"}}}
    rows = [TRACE, [*TRACE[:2], say("assistant", "", tool_calls=[elsewhere])]]
    dataset = tiny.write_dataset([{"messages": row, "tools": TOOLS} for row in rows], tmp_path / "d.jsonl")
    result = product.attempt("generate --turns all --max-new-tokens 200 --model", agent[0], "--dataset", dataset)
    assert result.returncode == 0, result.stderr
    call, answer, farewell, other_call = lines = [json.loads(line) for line in result.stdout.splitlines()]
    assert [len(line["messages"]) for line in lines] == [2, 4, 6, 2]
    assert (answer["text"], farewell["text"]) == (ANSWER, FAREWELL)
    assert call["tool_calls"] == other_call["tool_calls"] == [{"type": "function", "function": CALL}]
    assert [line.get("matching_calls") for line in lines] == [1, None, None, 0]
    assert "1 of the rows' 2 tool calls (50.0%)" in result.stderr.splitlines()[-1]


def chatting(agent, *options: object) -> list[str]:
    return product.command("chat --model", agent[0], "--tools", agent[1], "--system", product.Word(SYSTEM), *options)


@pytest.mark.parametrize("layout", ["", "--nproc 2 --tensor-parallel 2"])
def test_a_chat_keeps_its_history_and_takes_the_results_of_calls(agent, layout):
    typed = f"\ufeff{QUESTION}\r\n{RESULT}\n\n{THANKS}\n/clear\n{QUESTION}"
    command = chatting(agent, "--max-new-tokens 200 --threads 1", layout)
    result = subprocess.run(command, input=typed, capture_output=True, text=True, timeout=product.TIMEOUT, check=False)
    assert result.returncode == 0, result.stderr
    call, answer, farewell, again = result.stdout.splitlines()
    assert "<tool_call>tides" in call
    assert (answer, farewell, again) == (ANSWER, FAREWELL, call)


def test_ctrl_c_stops_an_answer_and_the_chat_goes_on(tmp_path, agent):
    """With its last norm at zero the model takes token 0 for ever, so only the signal can end an answer."""
    model = shutil.copytree(agent[0], tmp_path / "model")
    silent = {"model.norm.weight": torch.zeros(tiny.COMMON["hidden_size"])}
    tiny.write_variant(agent[0], model, silent)
    keyboard, terminal = pty.openpty()
    command = product.command("chat --max-new-tokens 1000000 --model", model)
    shown, said = tmp_path / "stdout", tmp_path / "stderr"
    with shown.open("w") as out, said.open("w") as errors:
        process = subprocess.Popen(command, stdin=terminal, stdout=out, stderr=errors, start_new_session=True)
    try:
        for turn in (1, 2):
            launching.wait_for(lambda turn=turn: said.read_text().count("> ") == turn, "the cue")
            before = shown.stat().st_size
            os.write(keyboard, b"Go on.\n")
            launching.wait_for(lambda before=before: shown.stat().st_size > before, "the answer to stream")
            os.killpg(process.pid, signal.SIGINT)  # A terminal signals the text worker too.
        launching.wait_for(lambda: said.read_text().count("> ") == 3, "the cue")
        os.write(keyboard, b"\x04")
        assert process.wait(launching.PATIENCE) == 0, said.read_text()
    finally:
        process.kill()
        os.close(keyboard)
        os.close(terminal)


def test_tools_that_are_no_json_are_refused_at_once(tmp_path, agent):
    (tmp_path / "tools.json").write_text("tides")
    message = product.error("chat --model", agent[0], "--tools", tmp_path / "tools.json", status=2)
    assert "tools.json must be a JSON list of tools" in message


@pytest.mark.parametrize("encoding", ["utf-16", "latin-1"])
def test_piped_turns_must_be_utf8(agent, encoding):
    command, typed = chatting(agent, "--max-new-tokens 1"), "Crépuscule?".encode(encoding)
    result = subprocess.run(command, input=typed, capture_output=True, timeout=product.TIMEOUT, check=False)
    assert (result.returncode, result.stdout) == (1, b"")
    assert b"not UTF-8" in result.stderr
