"""`index-search`, against a greedy search that runs `eval` for every pattern."""

import functools
import shlex

import pytest
from pytest import approx

import layouts
import product
import tiny
from layouts import CP, PP, TP


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("search")
    model = tiny.write_model("glm_moe_dsa", folder / "model", index_topk_pattern="FFSFF")
    return "--model", model, "--dataset", layouts.write_samples(folder / "data.jsonl", [70, 45, 9])


@functools.cache
def loss_of(inputs, pattern):
    return product.report("eval", *inputs, "--index-pattern", pattern)["loss"]


@pytest.mark.parametrize(
    "layout", ["", f"--nproc 4 {TP} 2 {CP} 2", f"--nproc 3 {PP} 3 --micro-batch-tokens 50", "--nproc 2 --zero 3"]
)
def test_each_round_drops_the_indexer_that_costs_least(inputs, layout):
    report = product.report("index-search --keep 1", *inputs, layout)
    patterns = ["FFSFF"]
    while (last := patterns[-1]).count("F") > 1:
        flips = [f"{last[:layer]}S{last[layer + 1 :]}" for layer in range(1, 5) if last[layer] == "F"]
        patterns.append(min(flips, key=functools.partial(loss_of, inputs)))
    assert [row["pattern"] for row in report["rounds"]] == patterns
    assert [row["uniform_pattern"] for row in report["rounds"]] == ["FFSFF", "FFSFS", "FSSFS", "FSSSS"]
    for row in report["rounds"]:
        assert row["loss"] == approx(loss_of(inputs, row["pattern"]), rel=1e-6)
        assert row["uniform_loss"] == approx(loss_of(inputs, row["uniform_pattern"]), rel=1e-6)


def test_the_printed_command_applies_the_result(tmp_path, inputs, monkeypatch):
    monkeypatch.chdir(tmp_path)
    *_, last_round, _, _, command = product.run("index-search --keep 2", *inputs).splitlines()
    product.run(*map(product.Word, shlex.split(command)[1:]))
    kept, loss, _, pattern = last_round.split()
    assert (kept, tiny.read_config(tmp_path / "pruned")["index_topk_pattern"]) == ("2", pattern)
    assert product.report("eval --model pruned", *inputs[2:])["loss"] == approx(float(loss), abs=1e-5)


def test_linear_layers_are_passed_over(model, inputs):
    hybrid = ("--model", model("glm5_next"), *inputs[2:])
    report = product.report("index-search --keep 1", *hybrid)
    assert [row["indexers"] for row in report["rounds"]] == [2, 1]
    assert report["loss"] == approx(loss_of(hybrid, report["pattern"]), rel=1e-6)


def test_a_search_that_cannot_work_is_refused(model, inputs):
    assert "4 indexers" in product.error("index-search --keep 5", *inputs, status=2)
    assert "same loss" in product.error("index-search --keep 2 --max-length 17 --overlong truncate", *inputs)
    assert "do not share" in product.error("index-search --keep 1", *inputs, "--model", model("deepseek_v32"))


def test_the_samples_come_from_all_of_the_data(tmp_path, inputs):
    """Only the second half has labels."""
    dataset = layouts.write_samples(tmp_path / "sorted.jsonl", [30] * 40, unlabelled=tuple(range(20)))
    assert product.report("index-search --keep 3 --search-samples 12", *inputs[:2], "--dataset", dataset)["loss"] > 0
