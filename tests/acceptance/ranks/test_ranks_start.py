"""Ranks that cannot work together say so at the start, once, and by name."""

import fcntl
import shutil
import socket
import subprocess
from pathlib import Path

import pytest

import product
import tiny
from launching import by_hand, leased, start, start_ranks, wait_for


@pytest.fixture
def command(tmp_path, glm, dataset):
    def command(*options, model=glm, dataset=dataset):
        return product.command(*product.training(model, dataset, tmp_path / "out", "--threads 1", *options))

    return command


def refusal(work, commands, environments=None):
    with start(work, commands, environments or by_hand(len(commands))) as run:
        assert set(run.statuses()) <= {1, 2}
        assert not product.steps(work / "out")
        return run.only_error()


def test_a_rank_that_never_joins_is_named(tmp_path, command):
    error = refusal(tmp_path, [command("--timeout 8")] * 2, by_hand(3)[:2])
    assert "waiting for rank 2 to join" in error


def test_a_missing_rank_0_is_named_with_its_address(tmp_path, command):
    [_, second] = by_hand(2)
    error = refusal(tmp_path, [command("--timeout 1")], [second])
    assert "rank 0" in error and f"127.0.0.1:{second['MASTER_PORT']}" in error


def test_a_port_that_is_taken_is_named(tmp_path, command):
    [first, _] = by_hand(2)
    with socket.create_server(("127.0.0.1", first["MASTER_PORT"])):
        error = refusal(tmp_path, [command("--timeout 5")], [first])
    assert f"cannot listen on 127.0.0.1:{first['MASTER_PORT']}" in error


def test_two_processes_with_one_rank_are_refused(tmp_path, command):
    first, second, _ = by_hand(3)
    assert "two processes are rank 1" in refusal(tmp_path, [command()] * 3, [first, second, second])


def test_a_stray_rank_is_turned_away_and_does_not_end_the_run(tmp_path, command):
    output, ranks = tmp_path / "out", by_hand(2)
    (tmp_path / "stray").mkdir()
    with start(tmp_path, [command("--max-steps 100000")] * 2, ranks) as run:
        wait_for(lambda: product.steps(output), "the first step")
        assert "another run is under way" in refusal(tmp_path / "stray", [command()], ranks[1:])
        later = len(product.steps(output)) + 5
        wait_for(lambda: len(product.steps(output)) > later, "the run to go on")
        assert "error" not in run.log.read_text()


def test_ranks_that_count_differently_are_refused(tmp_path, command):
    first, second = by_hand(2)
    error = refusal(tmp_path, [command()] * 2, [first, second | {"WORLD_SIZE": 3}])
    assert "2 ranks" in error and "3 ranks" in error


def test_different_options_are_refused_by_name(tmp_path, command):
    error = refusal(tmp_path, [command("--seed 3"), command("--seed 3"), command("--seed 4")])
    assert "rank 0 and rank 2 differ in --seed: 3 against 4" in error


def test_different_data_is_refused(tmp_path, command):
    other = tiny.write_dataset(tiny.make_samples(1), tmp_path / "other.jsonl")
    assert "rank 1 differ in the tokens of the data" in refusal(tmp_path, [command(), command(dataset=other)])


def test_different_weights_are_refused(tmp_path, glm, command):
    weights = {name: tensor * 2 for name, tensor in tiny.read_weights(glm).items()}
    other = tmp_path / "other"
    tiny.write_weights(other, weights, {})
    (other / "config.json").write_bytes((glm / "config.json").read_bytes())
    assert "rank 1 differ in the weights or the config of the model" in refusal(
        tmp_path, [command(), command(model=other)]
    )


def test_copies_of_the_inputs_at_other_paths_are_accepted(tmp_path, glm, dataset, command):
    model = shutil.copytree(glm, tmp_path / "copy")
    data = Path(shutil.copy(dataset, tmp_path / "copy.jsonl"))
    with start(tmp_path, [command(), command(model=model, dataset=data)], by_hand(2)) as run:
        run.succeeds()
    assert len(product.steps(tmp_path / "out")) == 1


def test_an_error_on_one_rank_is_printed_once_with_that_rank(tmp_path, command):
    error = refusal(tmp_path, [command(), command(), command("--dataset", tmp_path / "absent.jsonl")])
    assert "absent.jsonl" in error and "rank 2" in error


@pytest.mark.parametrize("launcher", ["nproc", "by-hand"])
def test_an_error_on_every_rank_is_printed_once(tmp_path, glm, dataset, launcher):
    words = product.training(glm, dataset, tmp_path / "out", "--threads 1 --target-modules kv_up_proj")
    with start_ranks(tmp_path, launcher, 3, words) as run:
        assert 2 in run.statuses() and 0 not in run.statuses()
        assert "kv_up_proj" in run.only_error()


def test_a_rank_that_is_alive_but_stuck_ends_in_a_time_out_that_names_it(tmp_path, command):
    """Rank 0 blocks in opening its metrics, as it would on a hung network file system."""
    subprocess.run(command("--max-steps 3 --save-steps 1"), check=True)
    for name in ("final", "checkpoint-3", "checkpoint-2"):
        shutil.rmtree(tmp_path / "out" / name)
    resuming = command("--max-steps 3 --save-steps 1 --resume --timeout 8")
    with leased(tmp_path / "out/metrics.jsonl", fcntl.F_RDLCK), start(tmp_path, [resuming] * 2, by_hand(2)) as run:
        assert run.statuses() == [1, 1]
        error = run.only_error()
    assert "timed out waiting for rank 0" in error and "--timeout" in error


def test_an_interface_that_one_rank_lacks_is_named(tmp_path, command):
    first, second = by_hand(2)
    error = refusal(tmp_path, [command()] * 2, [first, second | {"GLOO_SOCKET_IFNAME": "absent0"}])
    assert "GLOO_SOCKET_IFNAME" in error and "absent0" in error and "rank 1" in error


def test_nproc_is_refused_under_another_launcher(tmp_path, command):
    assert "--nproc starts ranks" in refusal(tmp_path, [command("--nproc 2")], by_hand(2)[:1])
