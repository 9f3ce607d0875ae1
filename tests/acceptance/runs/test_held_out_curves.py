"""A held-out loss by dataset and by position, and the curves of metrics that have parts."""

import json

import pytest
import torch
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator

import product
import recipe_reference
import tiny


@pytest.fixture(scope="module")
def work(tmp_path_factory, model):
    work = tmp_path_factory.mktemp("work")
    folder = recipe_reference.write_with_mtp(model("glm_moe_dsa"), tmp_path_factory.mktemp("mtp"))
    a = tiny.write_dataset(tiny.make_samples(0, lengths=[70, 16, 17, 40] * 3), work / "a.jsonl")
    b = tiny.write_dataset(tiny.make_samples(1, lengths=[33, 9] * 4), work / "b.jsonl")
    recipe = "--tuner full --learning-rate 0 --indexer-loss-coef 1 --mtp-loss-coef 1 --eval-share 0.4"
    product.train(folder, a, work / "out", "--dataset", b, "--eval-dataset", a, recipe)
    return work


def evaluation(work, name):
    lines = map(json.loads, (work / "out/metrics.jsonl").read_text().splitlines())
    return next(line for line in lines if line.get("eval_set") == name)


def test_loss_of_each_dataset_is_that_of_its_own_share(work):
    for source, loss in evaluation(work, "held-out")["eval_loss_by_dataset"].items():
        alone = product.report("eval --eval-share 0.4 --model", work / "out/final", "--dataset", source)
        assert loss == pytest.approx(alone["loss"], rel=1e-5)
    assert len(evaluation(work, "held-out")["eval_loss_by_dataset"]) == 2


def test_loss_by_position_is_the_mean_over_the_labels_there(work):
    samples = [json.loads(line) for line in (work / "a.jsonl").read_text().splitlines()]
    logprobs = product.logprobs(work / "out/final", work / "a.jsonl")
    wanted = {}
    for first, last in [(1, 15), (16, 31), (32, 63), (64, 127)]:
        picked = [
            scores[position - 1]
            for sample, scores in zip(samples, logprobs, strict=True)
            for position, label in enumerate(sample.get("labels", sample["input_ids"]))
            if first <= position <= last and label != -100
        ]
        wanted[f"{first}-{last}"] = -torch.stack(picked).mean().item()
    assert evaluation(work, "a")["eval_loss_by_position"] == pytest.approx(wanted, rel=1e-5)


def test_tensorboard_and_the_report_have_them_all(work):
    tags = EventAccumulator(str(work / "out/tensorboard")).Reload().Tags()["tensors"]
    assert set(tags) >= {
        "train indexer_recall/0",
        "eval indexer_recall/a 0",
        "eval mtp_loss/held-out",
        "eval loss_by_position/a 64-127",
        f"eval loss_by_dataset/held-out {work}/b.jsonl",
        f"train tokens_by_dataset/{work}/a.jsonl",
    }
    page = (work / "out/report.html").read_text()
    for title in ("Held-out loss by dataset", "Held-out loss by position", "MTP loss", "Indexer recall by layer"):
        assert page.count(f"<h2>{title}</h2>") == 1
