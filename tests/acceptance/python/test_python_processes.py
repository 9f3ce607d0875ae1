"""`gloam.train`, and the life of the processes behind it and behind `gloam.Engine`."""

import os
import signal
import sys
import threading
import time
from pathlib import Path

import pytest
import torch

import checks
import files
import gloam
import launching
import product
import tiny

pytestmark = pytest.mark.usefixtures("warm_worker")

ROWS = [{"input_ids": [5, 6, 7]}]


def processes_with(word: Path) -> list[int]:
    """Those that run and have it in their command line."""
    found = []
    for file in Path("/proc").glob("[0-9]*/cmdline"):
        try:
            found += [int(file.parent.name)] if f"--model={word}".encode() in file.read_bytes().split(b"\0") else []
        except OSError:
            continue
    return found


@pytest.fixture
def endless(tmp_path, llama):
    """It takes token 0 for ever. No other test has this folder, so its name finds this test's processes."""
    return tiny.write_variant(llama, tmp_path / "endless", {"model.norm.weight": torch.zeros(96)})


@pytest.mark.parametrize("ranks", [1, 2])
def test_train_does_what_the_command_does(tmp_path, llama, dataset, ranks):
    (recipe := tmp_path / "recipe.yaml").write_text("max-steps: 9\nlora-rank: 4\n")
    seen = []
    options = dict(
        max_steps=3, batch_size=2, target_modules=["q_proj", "v_proj"], shuffle=False, nproc=ranks, threads=1
    )
    summary = gloam.train(recipe, seen.append, model=llama, dataset=[dataset], output_dir=tmp_path / "ours", **options)
    flags = f"--max-steps 3 --batch-size 2 --target-modules q_proj,v_proj --no-shuffle --nproc {ranks} --threads 1"
    product.run("train", recipe, "--model", llama, "--dataset", dataset, "--output-dir", tmp_path / "theirs", flags)
    checks.assert_same_bits(tmp_path / "ours/final", tmp_path / "theirs/final")
    assert seen == product.steps(tmp_path / "ours")
    assert summary == dict(output=str(tmp_path / "ours/final"), steps=3, loss=seen[-1]["loss"], finished=True)


def test_an_empty_list_does_not_leave_the_recipe_in_force(tmp_path, monkeypatch, llama, dataset):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "recipe.yaml").write_text(f"model: {llama}\ndataset: {dataset}\nmax-steps: 1\n")
    with pytest.raises(gloam.UsageError, match="dataset is an empty list"):
        gloam.train("~/recipe.yaml", dataset=[], output_dir=tmp_path / "out")
    assert gloam.train("~/recipe.yaml", output_dir=tmp_path / "out")["finished"]


def test_train_raises_the_commands_message(tmp_path, llama):
    rows = tiny.write_dataset([*ROWS, {"input_ids": [5, 999]}], tmp_path / "rows.jsonl")
    with pytest.raises(gloam.Error) as raised:
        gloam.train(model=llama, dataset=rows, output_dir=tmp_path / "out")
    expected = product.error("train --model", llama, "--dataset", rows, "--output-dir", tmp_path / "out")
    assert f"gloam: error: {raised.value}" == expected


@pytest.mark.parametrize("ranks", [1, 2])
def test_ctrl_c_makes_a_run_save_and_stop(tmp_path, llama, dataset, ranks):
    options = dict(model=llama, dataset=dataset, output_dir=tmp_path / "out", max_steps=10**6, nproc=ranks, threads=1)
    with pytest.raises(KeyboardInterrupt):
        gloam.train(on_step=lambda step: signal.raise_signal(signal.SIGINT), **options)
    [checkpoint] = (tmp_path / "out").glob("checkpoint-*")
    assert checkpoint.name == f"checkpoint-{product.steps(tmp_path / 'out')[-1]['step']}"


@pytest.mark.parametrize("ranks", [1, 2])
def test_ctrl_c_stops_a_call_and_idle_ranks_wait_for_the_next(endless, ranks):
    with gloam.Engine(model=endless, nproc=ranks, threads=1, timeout=3) as engine:
        engine.generate(ROWS, max_new_tokens=1)
        threading.Timer(0.5, signal.pthread_kill, (threading.main_thread().ident, signal.SIGINT)).start()
        with pytest.raises(KeyboardInterrupt):
            engine.generate(ROWS, max_new_tokens=10**8)
        time.sleep(4 if ranks > 1 else 0)
        assert engine.generate(ROWS, max_new_tokens=2)[0][0].ids == [0, 0]
        assert len(processes_with(endless)) >= ranks
    launching.wait_for(lambda: not processes_with(endless), "the ranks to end")


def test_an_engine_outlives_the_thread_that_made_it_and_not_its_last_reference(endless):
    made = []
    maker = threading.Thread(target=lambda: made.append(gloam.Engine(model=endless, tuner="none")))
    maker.start()
    maker.join()
    assert len(made[0].logprobs(ROWS)[0]) == 2
    made.clear()
    assert not processes_with(endless)


def test_a_rank_that_is_killed_is_an_exception(endless):
    with gloam.Engine(model=endless, nproc=2, threads=1) as engine:
        os.kill(max(processes_with(endless)), signal.SIGKILL)
        with pytest.raises(gloam.Error, match="rank"):
            engine.logprobs(ROWS)
    launching.wait_for(lambda: not processes_with(endless), "the ranks to end")


def test_no_rank_outlives_a_python_that_is_killed(tmp_path, endless):
    script = f"""if True:
        import sys, gloam
        idle, busy = gloam.Engine(model=sys.argv[1]), gloam.Engine(model=sys.argv[1], nproc=2)
        busy.generate({ROWS}, max_new_tokens=1)
        print("ready", flush=True)
        busy.generate({ROWS}, max_new_tokens=10**8)
    """
    variables = {"PYTHONPATH": files.REPO / "python"}
    with launching.start(tmp_path, [[sys.executable, "-c", script, endless]], [variables]) as run:
        launching.wait_for(lambda: "ready" in run.log.read_text(), "the engines")
        assert len(processes_with(endless)) == 4
        run.processes[0].kill()
        launching.wait_for(lambda: not processes_with(endless), "the ranks to end")
