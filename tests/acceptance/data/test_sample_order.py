"""Which samples a step sees. Their lengths are powers of three, so a step's count of tokens spells them out."""

import pytest

import product
import tiny

SAMPLES = range(5)


@pytest.fixture
def batches(tmp_path, llama):
    """batches(options) lists the samples of each step. A step may hold a sample twice, but no more often."""
    dataset = tiny.write_dataset(
        tiny.make_samples(0, lengths=[2 * 3**index for index in SAMPLES]), tmp_path / "d.jsonl"
    )

    def run(options: str) -> list[list[int]]:
        output = tmp_path / "out"
        product.run("train --overwrite --model", llama, "--dataset", dataset, "--output-dir", output, options)
        counts = [step["tokens"] // 2 for step in product.steps(output)]
        return [[index for index in SAMPLES for _ in range(count // 3**index % 3)] for count in counts]

    return run


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        pytest.param("--batch-size 2", [[0, 1], [2, 3], [4]], id="one epoch, with a short last batch"),
        pytest.param("--batch-size 3 --epochs 2", [[0, 1, 2], [0, 3, 4], [1, 2, 3], [4]], id="a batch spans epochs"),
        pytest.param("--batch-size 4 --epochs 1.4", [[0, 1, 2, 3], [0, 1, 4]], id="part of an epoch"),
        pytest.param("--batch-size 2 --epochs 9 --max-steps 2", [[0, 1], [2, 3]], id="max-steps wins"),
        pytest.param(
            "--batch-size 7 --max-steps 2", [[0, 0, 1, 1, 2, 3, 4], [0, 1, 2, 2, 3, 3, 4]], id="max-steps goes round"
        ),
    ],
)
def test_unshuffled_batches_follow_the_file(batches, options, expected):
    assert batches(f"--no-shuffle {options}") == expected


def test_shuffling_draws_each_sample_once_an_epoch_in_a_new_order(batches):
    draws = [index for [index] in batches("--batch-size 1 --epochs 4")]
    epochs = [tuple(draws[start : start + len(SAMPLES)]) for start in range(0, len(draws), len(SAMPLES))]
    assert [sorted(epoch) for epoch in epochs] == [list(SAMPLES)] * 4
    assert len(set(epochs)) > 2


def test_order_depends_on_the_seed_and_not_on_the_batch_size(batches):
    draws = [index for [index] in batches("--seed 1 --batch-size 1 --epochs 3")]
    assert batches("--seed 1 --batch-size 3 --epochs 3") == [sorted(draws[at : at + 3]) for at in range(0, 15, 3)]
    assert [index for [index] in batches("--seed 2 --batch-size 1 --epochs 3")] != draws
