"""Earlier results: refused, replaced or resumed, and never harmed by a run that cannot start."""

import fcntl
import os
import resource
import shutil
import subprocess

import pytest
import torch

import checks
import files
import product
import tiny

OPTIONS = "--learning-rate 0.01 --batch-size 3 --shuffle --max-steps 4 --save-steps 2"
NORM = "model.norm.weight"


@pytest.fixture(scope="module")
def finished(tmp_path_factory, model):
    """A dataset, and the folder of a run on it."""
    work = tmp_path_factory.mktemp("finished")
    dataset = tiny.write_dataset(tiny.make_samples(0), work / "data.jsonl")
    product.train(model("llama"), dataset, work / "out", OPTIONS)
    return dataset, work / "out"


@pytest.fixture(scope="module")
def longer(tmp_path_factory, model, finished):
    """The same run, of seven steps."""
    output = tmp_path_factory.mktemp("longer")
    product.train(model("llama"), finished[0], output, OPTIONS, "--max-steps 7")
    return output


@pytest.fixture
def output(tmp_path, finished):
    return shutil.copytree(finished[1], tmp_path / "out")


@pytest.fixture
def training(llama, dataset, output):
    return product.training(llama, dataset, output, OPTIONS)


@pytest.fixture
def untouched(output, finished):
    return lambda: files.contents(output) == files.contents(finished[1])


def losses(output) -> list[tuple[int, float]]:
    return [(step["step"], step["loss"]) for step in product.steps(output)]


def test_results_are_refused_with_both_ways_out(training, untouched):
    message = product.error(*training)
    assert "--resume" in message
    assert "--overwrite" in message
    assert untouched()


def test_overwrite_leaves_no_earlier_result_and_spares_other_files(training, output):
    (output / "notes.txt").write_text("mine")
    product.run(*training, "--overwrite --tuner full --max-steps 1")
    records = {"metrics.jsonl", "run.json", "resolved-recipe.yaml", "report.html", "tensorboard"}
    assert {entry.name for entry in output.iterdir()} == {"final", *records, "notes.txt"}
    assert len(list((output / "tensorboard").iterdir())) == 1
    assert not (output / "final/adapter_config.json").exists()
    assert len(product.steps(output)) == 1


def test_overwrite_never_removes_the_adapter_that_the_run_starts_from(training, output, untouched):
    assert str(output / "final") in product.error(*training, "--overwrite --adapter", output / "final")
    assert untouched()


def test_folder_that_another_run_holds_is_refused(training, output, untouched):
    descriptor = os.open(output, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        assert "another gloam command" in product.error(*training, "--overwrite")
    finally:
        os.close(descriptor)
    assert untouched()


def test_bad_option_leaves_results_untouched(training, untouched):
    assert "kv_b_proj" in product.error(*training, "--overwrite --target-modules kv_b_proj", status=2)
    assert untouched()


def test_bad_row_leaves_results_untouched(tmp_path, training, untouched):
    bad = tiny.write_dataset([{"input_ids": [5, -6]}], tmp_path / "bad.jsonl")
    assert "bad.jsonl:1" in product.error(*training, "--overwrite --dataset", bad)
    assert untouched()


def test_bad_config_leaves_results_untouched(tmp_path, llama, training, untouched):
    bad = tiny.write_variant(llama, tmp_path / "bad", hidden_act="gelu")
    assert "hidden_act" in product.error(*training, "--overwrite --model", bad)
    assert untouched()


@pytest.mark.parametrize("spoil", [lambda t: t[1:].clone(), lambda t: t * torch.nan], ids=["misshapen", "not finite"])
def test_bad_tensor_leaves_results_untouched(tmp_path, llama, training, untouched, spoil):
    bad = tiny.write_variant(llama, tmp_path / "bad", {NORM: spoil(tiny.read_weights(llama)[NORM])})
    product.error(*training, "--overwrite --model", bad)
    assert untouched()


def test_resuming_a_finished_run_changes_nothing(training, untouched):
    assert "finished" in product.messages(*training, "--resume")
    assert untouched()


def test_resume_in_an_empty_folder_starts_the_run(tmp_path, training, finished):
    (tmp_path / "empty").mkdir()
    product.run(*training, "--resume --output-dir", tmp_path / "empty")
    checks.assert_same_bits(tmp_path / "empty/final", finished[1] / "final")


def test_resume_takes_the_last_whole_checkpoint_and_logs_each_step_once(training, output, finished):
    shutil.rmtree(output / "final")
    (output / "checkpoint-4").rename(output / ".checkpoint-4.partial")
    with (output / "metrics.jsonl").open("a") as metrics:
        metrics.write('{"step": 5, "lo')
    assert "after step 2" in product.messages(*training, "--resume")
    (events,) = files.contents(output).keys() ^ files.contents(finished[1]).keys()
    assert events.startswith("tensorboard/")
    assert losses(output) == losses(finished[1])
    checks.assert_same_bits(output / "final", finished[1] / "final")


def test_resume_extends_a_finished_run(training, output, longer):
    product.run(*training, "--resume --max-steps 7")
    assert losses(output) == losses(longer)
    checks.assert_same_bits(output / "final", longer / "final")


def test_extension_that_dies_while_saving_is_not_taken_for_finished(training, output, longer):
    def leave_room_for_metrics_alone():
        resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))

    extension = [*training, "--resume --max-steps 7 --save-steps 0"]
    died = subprocess.run(
        product.command(*extension),
        preexec_fn=leave_room_for_metrics_alone,
        capture_output=True,
        timeout=product.TIMEOUT,
        check=False,
    )
    assert died.returncode != 0
    assert losses(output) == losses(longer)
    product.run(*extension)
    checks.assert_same_bits(output / "final", longer / "final")


@pytest.mark.parametrize("option", ["--learning-rate 0.02", "--seed 1", "--max-length 20", "--lora-rank 2"])
def test_resume_refuses_an_option_that_changes_the_result(training, untouched, option):
    assert option.split()[0] in product.error(*training, "--resume --max-steps 7", option)
    assert untouched()


def test_resume_refuses_other_data(training, dataset, untouched):
    tiny.write_dataset(tiny.make_samples(1), dataset)
    assert "the data" in product.error(*training, "--resume --max-steps 7")
    assert untouched()


def test_resume_accepts_options_that_only_change_speed(training, output, longer):
    product.run(*training, "--resume --max-steps 7 --recompute layer --micro-batch-tokens 1 --kernels reference")
    assert dict(losses(output)) == pytest.approx(dict(losses(longer)), rel=2e-4)


def test_damaged_checkpoint_is_named_and_the_metrics_are_kept(training, output, finished):
    file = output / "checkpoint-4/trainer/optimizer.safetensors"
    file.write_bytes(file.read_bytes()[:-100])
    assert str(file) in product.error(*training, "--resume --max-steps 7")
    assert losses(output) == losses(finished[1])


@pytest.mark.parametrize("flag", ["--resume", "--overwrite"])
@pytest.mark.parametrize("name", ["metrics.jsonl", "run.json", "report.html", "final/config.json", "checkpoint-9/x.pt"])
def test_another_programs_results_are_never_replaced(tmp_path, training, name, flag):
    (theirs := tmp_path / "theirs" / name).parent.mkdir(parents=True)
    theirs.write_text("{}")
    message = product.error(*training, flag, "--output-dir", tmp_path / "theirs")
    assert name.partition("/")[0] in message and "gloam did not write" in message
    assert files.contents(tmp_path / "theirs") == {name: b"{}"}


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("final/README.md", "--overwrite"),
        ("final/README.md", "--resume --max-steps 7"),
        ("final/model.safetensors", "--overwrite"),
        ("checkpoint-2/scores/a.json", "--overwrite"),
        ("best", "--overwrite --keep-best --eval-share 0.4"),
    ],
)
def test_a_file_that_was_put_among_the_results_is_not_lost(training, output, name, options):
    (output / name).parent.mkdir(exist_ok=True)
    (output / name).write_text("mine")
    before = files.contents(output)
    assert str(output / name) in product.error(*training, options)
    assert files.contents(output) == before


def test_pruning_and_overwriting_pass_over_files_of_others(training, output):
    mine = [output / "tensorboard/events.out.tfevents.1700000000.host.1.0", output / "checkpoint-2/notes.txt"]
    for file in mine:
        file.write_text("mine")
    product.run(*training, "--resume --max-steps 7 --keep-checkpoints 1")
    assert sorted(each.name for each in output.glob("checkpoint-*")) == ["checkpoint-2", "checkpoint-6"]
    mine.pop().unlink()
    product.run(*training, "--overwrite --no-tensorboard")
    assert list((output / "tensorboard").iterdir()) == mine


def test_a_file_beside_a_result_that_final_links_to_is_not_lost(tmp_path, training, output, longer):
    (output / "final").symlink_to((output / "final").rename(tmp_path / "elsewhere"))
    (tmp_path / "elsewhere/README.md").write_text("mine")
    product.run(*training, "--resume --max-steps 7")
    assert (tmp_path / "elsewhere/README.md").read_text() == "mine"
    checks.assert_same_bits(tmp_path / "elsewhere", longer / "final")
