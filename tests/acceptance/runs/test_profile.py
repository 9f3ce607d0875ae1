"""--profile writes a trace of the chosen steps, and changes no result."""

import json

import pytest

import checks
import product


def scopes(trace):
    return [event for event in json.loads(trace.read_text())["traceEvents"] if event.get("cat") == "user_annotation"]


def test_shared_layers_show_no_indexer(tmp_path, glm, dataset):
    messages = product.messages(*product.training(glm, dataset, tmp_path / "out", "--max-steps 3 --profile 2"))
    [trace] = (tmp_path / "out/profile").iterdir()
    assert trace.name == "step-2.rank-0.json"
    events = scopes(trace)
    starts = [event["ts"] for event in events if event["name"] == "indexer"]
    layers = [event for event in events if event["name"].startswith("layer.")]
    indexed = [layer["name"] for layer in layers if any(0 <= start - layer["ts"] <= layer["dur"] for start in starts)]
    assert sorted(indexed) == ["layer.0", "layer.1", "layer.4"]

    assert "ERROR" not in messages
    rows = [line.split()[:2] for line in messages.splitlines()]
    assert all(row in rows for row in (["indexer", "3"], ["experts", "4"], ["backward", "7"], ["optimizer", "1"]))
    product.train(glm, dataset, tmp_path / "plain", "--max-steps 3")
    checks.assert_same_bits(tmp_path / "out/final", tmp_path / "plain/final")


def test_a_window_comes_again_on_every_rank(tmp_path, llama, dataset):
    product.train(llama, dataset, tmp_path / "out", "--max-steps 5 --profile 2-3 --profile-every 3 --nproc 2")
    traces = sorted((tmp_path / "out/profile").iterdir())
    assert [trace.name for trace in traces] == [f"step-{s}.rank-{r}.json" for s in ("2-3", "5") for r in (0, 1)]
    assert [sum(event["name"] == "optimizer" for event in scopes(trace)) for trace in traces] == [2, 2, 1, 1]
    product.train(llama, dataset, tmp_path / "out", "--overwrite --profile 1")
    assert [trace.name for trace in (tmp_path / "out/profile").iterdir()] == ["step-1.rank-0.json"]


@pytest.mark.parametrize(
    "options", ["--profile x", "--profile 0", "--profile 3-2", "--profile 1-3 --profile-every 2", "--profile 2"]
)
def test_steps_that_cannot_be_profiled_are_refused(tmp_path, llama, dataset, options):
    assert "--profile" in product.error(*product.training(llama, dataset, tmp_path / "out", options), status=2)
