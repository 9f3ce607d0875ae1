"""How tensors travel between ranks on GPUs. These tests always use the mock, whose stand-in for NCCL keeps a log."""

import os

import pytest

import checks
import launching
import layouts
import product
import tiny
from gpus import CUDA, use_mock
from layouts import PP

SHARING = "some ranks share a GPU"


@pytest.fixture(autouse=True)
def exchanges(tmp_path, monkeypatch):
    """exchanges() is what the ranks have asked of their communicators, as lines such as "1 all-gather of 8 bytes"."""
    log = tmp_path / "exchanges.txt"
    log.touch()
    use_mock(monkeypatch)
    monkeypatch.setenv("GLOAM_MOCK_EXCHANGES", str(log))
    return lambda: log.read_text().splitlines()


def test_equal_shards_are_gathered_natively(tmp_path, llama, exchanges):
    checks.full_step(tmp_path, llama, CUDA, "--zero 3 --nproc 2")
    gathered = [int(line.split()[3]) for line in exchanges() if line.startswith("0 all-gather")]
    assert sum(gathered) >= sum(tensor.nbytes for tensor in tiny.read_weights(llama).values()) / 2


def test_uneven_shards_are_gathered_too(tmp_path, llama, exchanges):
    checks.full_step(tmp_path, llama, CUDA, "--zero 3 --nproc 3")
    assert exchanges().count("0 exchange of 3 sent and 3 received") > 10  # A few come with setting up the groups.


@pytest.mark.parametrize("options", [f"--nproc 2 {PP} 2", f"--nproc 3 {PP} 3", f"--nproc 3 {PP} 3 --offload base"])
def test_a_pipeline_of_many_micro_batches_has_transformers_gradients(tmp_path, glm, exchanges, options):
    checks.lora_step(tmp_path, glm, CUDA, options, "--micro-batch-tokens 50")
    assert exchanges().count("0 exchange of 0 sent and 1 received") > 2


@pytest.mark.parametrize(("cards", "shared"), [("35", False), ("33", True)], ids=["own", "shared"])
def test_ranks_that_each_see_one_card_as_number_0_know_if_they_share_it(
    tmp_path, glm, dataset, exchanges, cards, shared
):
    """As under `srun --gpus-per-task=1`."""
    ranks = [
        variables | dict(CUDA_VISIBLE_DEVICES=0, GLOAM_MOCK_VISIBLE=card)
        for variables, card in zip(launching.by_hand(2), cards, strict=True)
    ]
    options = CUDA, layouts.TWO_STEPS
    command = product.command(*product.training(glm, dataset, tmp_path / "two", *options))
    with launching.start(tmp_path, [command] * 2, ranks) as run:
        run.succeeds()
    assert (SHARING in run.log.read_text()) == shared
    assert (not exchanges()) == shared
    product.train(glm, dataset, tmp_path / "one", *options)
    layouts.assert_same_run(tmp_path / "two", tmp_path / "one", glm)


def test_every_axis_goes_through_the_host_on_a_shared_card(tmp_path, glm, exchanges, monkeypatch):
    monkeypatch.setenv("GLOAM_MOCK_VISIBLE", "0")
    checks.full_step(tmp_path, glm, CUDA, f"--nproc 4 {PP} 2 {layouts.TP} 2 {layouts.EP} 2 --micro-batch-tokens 50")
    assert not exchanges()


def test_an_exchange_that_all_ranks_have_reached_times_out(tmp_path, glm, dataset):
    """Rank 1 blocks in logging its connection, and so counts as waiting for it, as rank 0 does."""
    os.mkfifo(fifo := tmp_path / "fifo")
    first, second = launching.by_hand(2)
    command = product.command(*product.training(glm, dataset, tmp_path / "out", CUDA, "--timeout 8"))
    with launching.start(tmp_path, [command] * 2, [first, second | dict(GLOAM_MOCK_EXCHANGES=fifo)]) as run:
        assert run.statuses() == [1, 1]
        error = run.only_error()
    assert "timed out in an exchange between GPUs" in error and "NCCL_DEBUG" in error


def test_a_time_out_between_gpus_names_the_rank_that_has_not_come(tmp_path, glm, dataset, exchanges):
    """Rank 0 blocks in opening its output, while rank 1 goes on to connect the stages."""
    os.mkfifo(fifo := tmp_path / "fifo")
    words = ["eval --model", glm, "--dataset", dataset, "--logprobs", fifo, CUDA, PP, "2 --timeout 8"]
    with launching.start_ranks(tmp_path, "by-hand", 2, words) as run:
        assert run.statuses() == [1, 1]
        error = run.only_error()
    assert exchanges() == ["1 connection"]
    assert "timed out waiting for rank 0" in error and "--timeout" in error
