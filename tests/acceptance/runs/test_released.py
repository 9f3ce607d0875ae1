"""What a release wrote and accepted, every later one must. The files in released/ are never made anew."""

import re
import shutil
from pathlib import Path

import pytest
from pytest import approx

import product
from files import RELEASED

FLAGS = dict(part.split(":") for part in (RELEASED / "flags.txt").read_text().split("\n\n"))


@pytest.fixture
def stored(tmp_path, monkeypatch):
    """Each run took four steps, and has the checkpoint of the second. The last three are of format 2."""
    monkeypatch.chdir(shutil.copytree(RELEASED, tmp_path / "released"))
    return Path.cwd()


@pytest.mark.parametrize("run", ["lora", "full", "experts", "pattern", "rounded", "phase"])
def test_stored_run_resumes_to_the_steps_that_it_took(stored, run):
    product.run("train --resume", stored / f"{run}.yaml")
    found, recorded = product.steps(stored / run), product.steps(RELEASED / run)
    assert found[:2] == recorded[:2]  # Even the times agree, so the steps were not taken again.
    assert len(found) == len(recorded) == 4
    assert (stored / run / "final").is_dir()
    for new, old in zip(found[2:], recorded[2:], strict=True):
        assert new.keys() >= old.keys()
        for key in old.keys() - {"step_seconds", "peak_memory_bytes"}:
            assert new[key] == approx(old[key], rel=1e-4), key


@pytest.mark.parametrize("command", FLAGS)
def test_command_has_every_flag_that_it_had(command):
    listed = re.findall(r"^  --(?:\[no-\])?([\w-]+)", product.run(command, "--help"), flags=re.MULTILINE)
    assert set(listed) >= set(FLAGS[command].split())


def test_stored_run_whose_tokens_have_changed_says_how_to_go_on(stored):
    rows = (stored / "data.jsonl").read_text().splitlines(keepends=True)
    (stored / "data.jsonl").write_text("".join(rows[1:]))
    assert "--adapter lora/checkpoint-2" in product.error("train --resume lora.yaml")
    product.run("train lora.yaml --adapter lora/checkpoint-2 --output-dir again")


def test_stored_run_still_refuses_another_base(stored):
    product.run("init --seed 9 --config model/config.json --output-dir other")
    assert "the model" in product.error("train --resume lora.yaml --model other")


def test_stored_run_whose_length_is_lost_asks_for_it(stored):
    assert "--max-steps" in product.error("train --resume --model model --dataset data.jsonl --output-dir lora")
