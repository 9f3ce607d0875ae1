"""A run with no --save-steps keeps its work: it saves by the clock, and on every exit that it can catch."""

import os
import shutil
import signal
import subprocess

import pytest
import torch

import checks
import launching
import product
import tiny

ENDLESS = "--max-steps 1000000"


@pytest.fixture
def training(llama, tmp_path):
    rows = tiny.write_dataset(tiny.make_samples(0, lengths=[9, 20, 5]), tmp_path / "rows.jsonl")
    return lambda *options, base=llama, output="out": product.training(
        base, rows, tmp_path / output, "--threads 1 --learning-rate 0.01", *options
    )


def saved_steps(output) -> list[int]:
    return sorted(int(each.name.partition("-")[2]) for each in output.glob("checkpoint-*"))


def assert_resumes_as_if_unbroken(work, training, *options) -> None:
    steps = "--max-steps", saved_steps(work / "out")[-1] + 2
    product.run(*training(*options, *steps, "--resume"))
    product.run(*training(*options, *steps, output="unbroken"))
    checks.assert_same_bits(work / "out/final", work / "unbroken/final")


@pytest.mark.parametrize("ranks", [1, 2])
def test_the_clock_keeps_its_newest_checkpoint_through_a_kill(tmp_path, training, ranks):
    output, seen = tmp_path / "out", set()
    with launching.start(
        tmp_path, [product.command(*training(ENDLESS, "--save-interval 0.01s --nproc", ranks))]
    ) as run:
        launching.wait_for(lambda: seen.update(saved_steps(output)) or len(seen) >= 3, "three saves")
        run.processes[0].kill()
    launching.wait_for(lambda: subprocess.run(["flock", "-n", output, "true"], check=False).returncode == 0, "the end")
    assert 1 <= len(saved_steps(output)) <= 2, "the kill may come between a save and its tidying"
    assert_resumes_as_if_unbroken(tmp_path, training, "--nproc", ranks)
    assert len(saved_steps(output)) == 1


def test_the_clock_removes_no_checkpoint_that_was_asked_for(tmp_path, training):
    product.run(*training("--max-steps 300 --save-steps 100 --save-interval 0.001s"))
    assert saved_steps(tmp_path / "out") == [100, 200, 300]


@pytest.mark.parametrize(
    ("number", "ranks"),
    [(signal.SIGHUP, 2), (signal.SIGUSR2, 1), (signal.SIGXCPU, 1), (signal.SIGQUIT, 1), (signal.SIGALRM, 1)],
)
def test_a_signal_saves(tmp_path, training, number, ranks):
    command = ["env", "--default-signal", *product.command(*training(ENDLESS, "--nproc", ranks))]
    with launching.start(tmp_path, [command]) as run:
        launching.wait_for(lambda: product.steps(tmp_path / "out"), "a step")
        run.processes[0].send_signal(number)
        assert run.statuses() == [product.STOPPED], run.log.read_text()
    assert saved_steps(tmp_path / "out") == [len(product.steps(tmp_path / "out"))]


def test_under_nohup_a_run_outlives_its_terminal(tmp_path, training):
    with launching.start(tmp_path, [["nohup", *product.command(*training("--max-steps 200"))]]) as run:
        launching.wait_for(lambda: product.steps(tmp_path / "out"), "a step")
        run.processes[0].send_signal(signal.SIGHUP)
        run.succeeds()


@pytest.mark.parametrize("ranks", [1, 2])
def test_giving_up_saves_the_last_good_step_and_removes_no_other(tmp_path, glm, ranks):
    table = tiny.read_weights(glm)["model.embed_tokens.weight"].index_fill(0, torch.tensor(9), torch.nan)
    base = tiny.write_variant(glm, tmp_path / "m", {"model.embed_tokens.weight": table})
    rows = tiny.write_dataset([{"input_ids": [5, 6, 7]}] * 5 + [{"input_ids": [5, 9, 7]}] * 3, tmp_path / "rows.jsonl")
    options = "--batch-size 1 --max-steps 20 --save-steps 4 --keep-checkpoints 1 --nproc", ranks
    message = product.error(*product.training(base, rows, tmp_path / "out", *options))
    assert "non-finite" in message and "checkpoint-5" in message
    assert saved_steps(tmp_path / "out") == [4, 5]


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_failed_last_save_leaves_a_checkpoint(tmp_path, llama, training, ranks):
    """A value that no step reads, and that FP8 cannot hold."""
    name = "model.layers.1.mlp.up_proj.weight"
    base = tiny.write_variant(llama, tmp_path / "m", {name: tiny.read_weights(llama)[name] * torch.inf})
    words = training("--tuner full --layers 1 --max-steps 3 --nproc", ranks, base=base)
    message = product.error(*words, "--save-dtype fp8")
    assert name in message and "checkpoint-3" in message
    assert "Resuming after step 3" in product.messages(*words, "--resume")
    checks.assert_same_bits(tmp_path / "out/final", tmp_path / "out/checkpoint-3")


@pytest.fixture
def small_disk(tmp_path):
    """Room for the tiny Llama's weights, and not for a checkpoint of them."""
    disk = tmp_path / "out"
    disk.mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=1200k", "tmpfs", disk], check=False).returncode != 0:
        pytest.skip("cannot mount a tmpfs")
    yield disk
    subprocess.run(["umount", disk], check=True)


def test_a_checkpoint_by_the_clock_that_finds_no_room_does_not_end_the_run(training, small_disk):
    assert "No space left" in product.messages(*training("--tuner full --max-steps 9 --save-interval 0.001s --nproc 2"))
    assert (small_disk / "final/model.safetensors").exists()


def test_a_result_that_cannot_fit_is_refused_before_the_first_step(training, small_disk):
    (small_disk / "other").write_bytes(bytes(900_000))
    assert "No space left" in product.error(*training("--tuner full"))
    assert not product.steps(small_disk)


@pytest.mark.parametrize(("mishap", "ranks"), [("overwritten", 1), ("cut short", 2)])
def test_a_base_that_changes_ends_the_run_with_the_steps_before_it(tmp_path, llama, training, mishap, ranks):
    base = shutil.copytree(llama, tmp_path / "base")
    weights = base / "model.safetensors"
    with launching.start(tmp_path, [product.command(*training(ENDLESS, "--nproc", ranks, base=base))]) as run:
        launching.wait_for(lambda: product.steps(tmp_path / "out"), "a step")
        if mishap == "cut short":
            os.truncate(weights, 1000)
        else:
            with weights.open("r+b") as file:
                file.seek(-50_000, os.SEEK_END)
                file.write(bytes(50_000))
        assert run.statuses() == [1]
        assert str(weights) in run.only_error()
    assert_resumes_as_if_unbroken(tmp_path, training, "--nproc", ranks)


def test_a_base_that_another_file_takes_the_name_of_is_still_the_one_in_use(tmp_path, llama, training):
    base = shutil.copytree(llama, tmp_path / "base")
    with launching.start(tmp_path, [product.command(*training("--tuner full --max-steps 60", base=base))]) as run:
        launching.wait_for(lambda: product.steps(tmp_path / "out"), "a step")
        (tmp_path / "other").write_text("other")
        (tmp_path / "other").replace(base / "model.safetensors")
        run.succeeds()
    product.run(*training("--tuner full --max-steps 60", output="unbroken"))
    checks.assert_same_bits(tmp_path / "out/final", tmp_path / "unbroken/final")


@pytest.mark.parametrize("name", ["model.layers.4.mlp.experts.7.up_proj.weight_scale_inv", "lm_head.weight"])
def test_resume_sees_one_changed_value_of_a_small_base(tmp_path, glm, training, name):
    base = tiny.write_fp8(glm, tmp_path / "base")
    product.run(*training("--save-steps 1", base=base))
    changed = tiny.read_weights(base)[name].clone()
    changed.view(-1)[changed.numel() * 2 // 3] *= 2
    other = tiny.write_variant(base, tmp_path / "other", {name: changed})
    assert "the weights" in product.error(*training("--resume --max-steps 2", base=other))


@pytest.mark.parametrize("damage", ["removed", "emptied"])
def test_a_checkpoint_with_no_checksums_is_not_resumed(tmp_path, training, damage):
    product.run(*training("--save-steps 1"))
    record = tmp_path / "out/checkpoint-1/trainer/checksums.json"
    record.unlink() if damage == "removed" else record.write_text("{}")
    assert str(record) in product.error(*training("--resume --max-steps 2"))


def test_a_file_that_is_put_in_final_during_the_run_stays(tmp_path, training):
    with launching.start(tmp_path, [product.command(*training("--max-steps 300"))]) as run:
        launching.wait_for(lambda: product.steps(tmp_path / "out"), "a step")
        (tmp_path / "out/final").mkdir(exist_ok=True)
        (tmp_path / "out/final/README.md").write_text("mine")
        run.succeeds()
    assert (tmp_path / "out/final/README.md").read_text() == "mine"
