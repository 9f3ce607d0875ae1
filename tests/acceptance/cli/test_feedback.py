"""What a run tells its user: on a terminal, in a log, and in metrics.jsonl."""

import contextlib
import json
import os
import pty
import re
import subprocess
import termios

import pytest

import product
import tiny

STEPS = 3
DETAILS = r"epoch [\d.]+  lr \S+  grad norm [\d.]+"
PROGRESS = rf"step (\d)/{STEPS}  loss (\d\.\d{{4}})  {DETAILS}  [\d,]+ tokens/s  .* (left|in all)"


@pytest.fixture
def training(tmp_path, llama, dataset):
    return product.training(llama, dataset, tmp_path / "out", "--learning-rate 0.01 --max-steps", STEPS)


def on_a_terminal(words, columns: int) -> str:
    """What the command writes to stderr, when that is a terminal."""
    screen, terminal = pty.openpty()
    termios.tcsetwinsize(terminal, (24, columns))
    shown = b""
    with subprocess.Popen(product.command(*words), stdout=subprocess.DEVNULL, stderr=terminal) as process:
        os.close(terminal)
        with contextlib.suppress(OSError):  # This is how Linux says that the other end has closed.
            while chunk := os.read(screen, 4096):
                shown += chunk
    os.close(screen)
    assert process.returncode == 0, shown
    return shown.decode()


def test_terminal_gets_a_bar_that_is_redrawn_in_place(training):
    *_, last_line = on_a_terminal(training, columns=130).removesuffix("\r\n").split("\r\n")
    first, *_, last = last_line.split("\r\x1b[K")
    assert re.fullmatch(rf"█+░+  {PROGRESS}", first)
    assert first.endswith("left")
    assert re.fullmatch(rf"█+  {PROGRESS}", last)


def test_bar_never_wraps_on_a_narrow_terminal(training):
    *_, last_line = on_a_terminal(training, columns=30).removesuffix("\r\n").split("\r\n")
    drawings = last_line.split("\r\x1b[K")
    assert all(len(drawing) < 30 and "loss" in drawing for drawing in drawings), drawings


def test_log_gets_plain_lines_and_stdout_the_result_alone(tmp_path, training):
    result = subprocess.run(
        product.command(*training, "--json"), capture_output=True, timeout=product.TIMEOUT, check=True
    )
    losses = [step["loss"] for step in product.steps(tmp_path / "out")]
    summary = {"output": str(tmp_path / "out/final"), "steps": STEPS, "loss": losses[-1], "finished": True}
    assert json.loads(result.stdout) == summary
    log = result.stderr.decode()
    assert not set(log) & set("\r\x1b█░")
    shown = {int(step): loss for step, loss, _ in re.findall(rf"^{PROGRESS}$", log, flags=re.MULTILINE)}
    assert {1, STEPS} <= shown.keys()
    assert shown == {step: f"{losses[step - 1]:.4f}" for step in shown}


def test_metrics_have_a_line_for_each_step_with_the_documented_keys(tmp_path, llama, training):
    product.run(*training)
    lines = [json.loads(line) for line in (tmp_path / "out/metrics.jsonl").read_text().splitlines()]
    assert [line["step"] for line in lines] == [1, 2, 3]
    for line in lines:
        assert min(line["loss"], line["grad_norm"], line["step_seconds"]) > 0
        assert (line["learning_rate"], line["tokens"]) == (0.01, sum(tiny.LENGTHS))
        assert line["peak_memory_bytes"] > (llama / "model.safetensors").stat().st_size


def test_option_that_has_no_effect_gets_a_warning(training):
    assert "--lora-rank has no effect" in product.messages(*training, "--tuner full --lora-rank 4")
