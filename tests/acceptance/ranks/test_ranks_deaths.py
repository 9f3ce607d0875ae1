"""When a rank dies or stalls, all end, the user reads one cause, and `--resume` loses nothing."""

import fcntl
import os
import shutil
import signal
import time

import pytest

import files
import launching
import layouts
import product
from launching import leased, start_ranks, state_of, wait_for

RANKS = 3
OPTIONS = "--threads 1 --tuner full --learning-rate 0.003 --batch-size 3 --shuffle --max-steps 12 --save-steps 2"


@pytest.fixture(scope="module")
def training(tmp_path_factory, model):
    """training(output) is the same command each time."""
    dataset = layouts.write_samples(tmp_path_factory.mktemp("data") / "data.jsonl", [40, 7, 25, 18, 31])
    return lambda output: product.training(model("glm_moe_dsa"), dataset, output, OPTIONS)


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory, training):
    output = tmp_path_factory.mktemp("unbroken")
    product.run(*training(output), "--nproc", RANKS)
    return output


def mid_step(output):
    """After an odd step, the even one must run before anything more is saved."""
    logged = len(product.steps(output))
    return logged > 2 and logged % 2 == 1


def mid_save(output):
    """A later checkpoint is begun, and no rank has yet written its share of the optimizer's state."""
    begun = [folder for folder in output.glob(".checkpoint-*.partial") if not (folder / "trainer").exists()]
    return (output / "checkpoint-2").exists() and any(folder.exists() for folder in begun)


def names(folder):
    return sorted(entry.name for entry in folder.iterdir())


@pytest.mark.parametrize(
    ("launcher", "moment", "victim"),
    [
        ("nproc", mid_step, 1),
        ("nproc", mid_save, 0),
        ("by-hand", mid_step, 2),
        ("by-hand", mid_save, 1),
        ("by-hand", mid_step, 0),  # Rank 0 takes the store with it.
    ],
)
def test_a_killed_rank_is_named_and_the_run_resumes_to_the_same_bits(
    tmp_path, training, unbroken, launcher, moment, victim
):
    output = tmp_path / "out"
    with start_ranks(tmp_path, launcher, RANKS, training(output)) as run:
        run.freeze_when(lambda: moment(output))
        whole = sorted(output.glob("checkpoint-*"))
        ranks = run.ranks()
        os.kill(ranks[victim], signal.SIGKILL)
        if launcher == "by-hand":
            run.signal(signal.SIGCONT)
        assert set(run.statuses()) - {-signal.SIGKILL} == {1}
        assert all(state_of(pid) == "X" for pid in ranks)
        error = run.only_error()
    assert [rank for rank in range(RANKS) if f"rank {rank}" in error] == [victim], error
    assert whole and sorted(output.glob("checkpoint-*")) == whole
    assert all(files.contents(folder) == files.contents(unbroken / folder.name) for folder in whole)

    before = product.steps(output)
    with start_ranks(tmp_path, launcher, RANKS, [*training(output), "--resume"]) as run:
        run.succeeds()
    after = product.steps(output)
    assert after[:2] == before[:2], "the run started over, as its step_seconds show"
    assert [(s["step"], s["loss"]) for s in after] == [(s["step"], s["loss"]) for s in product.steps(unbroken)]
    assert files.contents(output / "final") == files.contents(unbroken / "final")
    assert names(output) == names(unbroken), "the remains of the broken save are still there"


@pytest.mark.parametrize(("launcher", "victim"), [("nproc", 1), ("by-hand", 0)])
def test_a_stopped_rank_is_named(tmp_path, training, launcher, victim):
    output = tmp_path / "out"
    with start_ranks(tmp_path, launcher, RANKS, training(output)) as run:
        run.freeze_when(lambda: mid_step(output))
        ranks = run.ranks()
        others = [pid for rank, pid in enumerate(ranks) if rank != victim]
        for pid in others:
            os.kill(pid, signal.SIGCONT)
        wait_for(lambda: all(state_of(pid) in "ZX" for pid in others), "the other ranks to end")
        assert run.processes[-1].wait(launching.PATIENCE) == 1
        error = run.only_error()
    assert [rank for rank in range(RANKS) if f"rank {rank}" in error] == [victim], error
    assert "stopped" in error


@pytest.mark.parametrize("launcher", ["nproc", "by-hand"])
def test_sigpipe_ends_no_rank_and_no_launcher_from_the_moment_they_connect(tmp_path, llama, dataset, launcher):
    """A write to a dead rank raises it, but only in a rare race with the thread that reads. So the test sends it."""
    model = shutil.copytree(llama, tmp_path / "model")
    words = ["eval --model", model, "--dataset", dataset]
    with leased(model / "config.json") as opened, start_ranks(tmp_path, launcher, 2, words) as run:
        with opened():
            for pid in {run.processes[0].pid, *run.ranks()}:
                os.kill(pid, signal.SIGPIPE)
        run.succeeds()


def test_ranks_do_not_outlive_a_killed_launcher(tmp_path, training):
    output = tmp_path / "out"
    with start_ranks(tmp_path, "nproc", 2, training(output)) as run:
        run.freeze_when(lambda: mid_step(output))
        ranks = run.ranks()
        run.processes[0].kill()
        wait_for(lambda: all(state_of(pid) in "ZX" for pid in ranks), "the ranks to end")
    assert len(ranks) == 2 and not (output / "final").exists()


def test_a_slow_save_does_not_time_out_the_other_ranks(tmp_path, llama, dataset):
    """Rank 0 first opens its metrics in the save, and waits there for longer than an exchange may."""
    timeout, output = 8, tmp_path / "out"
    words = product.training(llama, dataset, output, "--tuner full --save-steps 1 --resume --timeout", timeout)
    product.run(*words)
    shutil.rmtree(output / "final")
    with leased(output / "metrics.jsonl", fcntl.F_RDLCK) as opened, start_ranks(tmp_path, "nproc", 2, words) as run:
        with opened():
            time.sleep(timeout + 2)
            assert not (output / "final").exists()
        run.succeeds()
