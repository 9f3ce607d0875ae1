"""A rank with no sample, no token, no label or no routed token adds nothing, and still meets the others."""

import pytest

import layouts
import tiny
from layouts import CP, EP, PP, TP

# The samples' lengths, those without labels, and the layout.
CASES = {
    "fewer-samples-than-ranks": ([25], (), f"--nproc 3 {EP} 3 --zero 3"),
    "a-pipeline-without-samples": ([25], (), f"--nproc 4 {PP} 2 {EP} 2 --recompute layer"),
    "unequal-micro-batches": ([60, 9, 9, 9, 9, 9], (), f"--nproc 2 {EP} 2 --zero 3 --micro-batch-tokens 10"),
    "shorter-than-the-context-ranks": ([2, 21, 1, 3], (), f"--nproc 4 {CP} 4 --micro-batch-tokens 1"),
    "shorter-than-the-tensor-ranks": ([2, 21, 1], (), f"--nproc 4 {TP} 2 {CP} 2 {EP} 4 --micro-batch-tokens 1"),
    "a-rank-without-labels": ([30, 30], (1,), f"--nproc 4 {TP} 2 --no-sequence-parallel --zero 0"),
}
each_case = pytest.mark.parametrize(("lengths", "unlabelled", "layout"), CASES.values(), ids=CASES)


@each_case
def test_training_equals_one_rank(tmp_path, glm, lengths, unlabelled, layout):
    dataset = layouts.write_samples(tmp_path / "data.jsonl", lengths, unlabelled=unlabelled)
    layouts.trains_as_one_rank(tmp_path, glm, dataset, layout)


@each_case
def test_evaluation_equals_one_rank(tmp_path, glm, lengths, unlabelled, layout):
    dataset = layouts.write_samples(tmp_path / "data.jsonl", lengths, unlabelled=unlabelled)
    layouts.evaluates_as_one_rank(glm, dataset, layout.removesuffix(" --recompute layer"))


@pytest.fixture
def starved(tmp_path, glm):
    """A model whose routers never choose the first four of its eight experts."""
    weights = tiny.read_weights(glm)
    for name, bias in weights.items():
        if name.endswith("e_score_correction_bias"):
            bias[:4] -= 10
    return tiny.write_weights(tmp_path / "starved", weights, tiny.read_config(glm))


def test_a_rank_whose_experts_starve_changes_no_result(tmp_path, starved):
    dataset = layouts.write_samples(tmp_path / "data.jsonl", [30, 7, 19])
    layout = f"--nproc 4 {EP} 2 --zero 3"
    layouts.trains_as_one_rank(tmp_path, starved, dataset, layout)
    idle = "model.layers.1.mlp.experts.3.up_proj.weight"
    assert tiny.read_weights(tmp_path / "many/final")[idle].equal(tiny.read_weights(starved)[idle])
    layouts.evaluates_as_one_rank(starved, dataset, layout)


def test_verify_counts_starved_experts_and_does_not_fail_on_them(tmp_path, starved):
    dataset = layouts.write_samples(tmp_path / "data.jsonl", [30, 7, 19])
    report = layouts.verifies(starved, dataset, f"--nproc 2 {EP} 2 --target-modules experts --kernels reference")
    [gap] = report["not_exercised"]
    # The bound is layers times experts times projections times factors.
    assert "experts" in gap and int(gap.split()[0]) >= 4 * 4 * 3 * 2
