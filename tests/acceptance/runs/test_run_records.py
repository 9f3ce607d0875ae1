"""TensorBoard's files, the report, and the saved recipe and template."""

import html.parser
import json
import math
import shutil
import statistics

import pytest
from pytest import approx
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator

import checks
import product
import tiny
from product import Word

pytestmark = pytest.mark.usefixtures("warm_worker")

HOSTILE = "<img src=x onerror='alert(1)'>&amp;\""


@pytest.fixture(scope="module")
def output(tmp_path_factory, model):
    """A run that lost its last three steps and was resumed."""
    work = tmp_path_factory.mktemp("work")
    dataset = tiny.write_dataset(tiny.make_samples(0, lengths=[9, 20, 5]), work / "data.jsonl")
    output, name = work / HOSTILE, HOSTILE.replace("=", "")
    options = ["--max-steps 7 --save-steps 4 --eval-steps 3 --time-limit 1-00:00:00 --columns a=text --resume"]
    training = product.training(model("llama"), dataset, output, *options, "--eval-dataset", Word(f"{name}={dataset}"))
    product.run(*training)
    shutil.rmtree(output / "final")
    product.run(*training)
    return output


def test_tensorboard_reads_each_step_once(output):
    events = EventAccumulator(str(output / "tensorboard"), size_guidance={"tensors": 0}).Reload()

    def curve(tag):
        return [(event.step, event.tensor_proto.float_val[0]) for event in events.Tensors(tag)]

    for key in ("loss", "grad_norm", "learning_rate"):
        assert curve(f"train/{key}") == [(step["step"], approx(step[key])) for step in product.steps(output)]
    assert [step for step, _ in curve("eval/" + HOSTILE.replace("=", ""))] == [0, 3, 6, 7]


class Page(html.parser.HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.elements, self.text = [], ""
        self.feed(text)

    def handle_starttag(self, tag, attrs):
        self.elements.append((tag, dict(attrs)))

    def handle_data(self, data):
        self.text += data


def test_report_draws_every_step_loads_nothing_and_keeps_names_as_text(output):
    page = Page((output / "report.html").read_text())
    assert not any(tag in ("img", "script", "link") or {"src", "href"} & set(rest) for tag, rest in page.elements)
    for text in (HOSTILE, "Finished, after step 7 of 7", "Learning rate", "Gradient norm", "Peak memory"):
        assert text in page.text
    training, evaluation, *_ = (rest["points"].split() for tag, rest in page.elements if tag == "polyline")
    heights = [-float(point.split(",")[1]) for point in training]
    losses = [step["loss"] for step in product.steps(output)]
    assert sorted(range(7), key=heights.__getitem__) == sorted(range(7), key=losses.__getitem__)
    assert len(evaluation) == 4


def test_report_has_a_log_scale_and_marks_the_best_step_and_the_resume(output):
    page = Page((output / "report.html").read_text())
    lines = [json.loads(line) for line in (output / "metrics.jsonl").read_text().splitlines()]
    best = min((line["eval_loss"], line["step"]) for line in lines if "eval_loss" in line)[1]
    assert f"Best at step {best}." in page.text
    assert "Resumed after step 4." in page.text
    assert {"best", "resume", "linear", "log"} <= {rest.get("class") for _, rest in page.elements}
    _, _, on_log_scale, *_ = (rest["points"].split() for tag, rest in page.elements if tag == "polyline")
    heights = [float(point.split(",")[1]) for point in on_log_scale]
    logarithms = [math.log(step["loss"]) for step in product.steps(output)]
    assert statistics.correlation(heights, logarithms) == approx(-1, abs=1e-3)


def test_report_draws_speed_peak_logits_and_expert_load(tmp_path, glm, dataset):
    product.train(glm, dataset, tmp_path, "--log-max-logit --router-bias-rate 0")
    text = Page((tmp_path / "report.html").read_text()).text
    for title in ("Tokens a second", "Peak attention logit", "Busiest expert's load"):
        assert title in text


def test_saved_recipe_has_the_defaults_and_repeats_the_run_without_a_warning(tmp_path, output):
    recipe = output / "resolved-recipe.yaml"
    assert "lora-rank: 16\n" in recipe.read_text()
    assert "warning" not in product.messages("train", recipe, "--output-dir", tmp_path)
    checks.assert_same_bits(tmp_path / "final", output / "final")


def test_template_of_ones_own_goes_with_the_result(tmp_path, chat_model):
    template = tmp_path / "own.jinja"
    template.write_text("Mine." + (chat_model / "chat_template.jinja").read_text())
    dataset = tiny.write_dataset([{"query": "Q", "response": "A"}], tmp_path / "d.jsonl")
    product.train(chat_model, dataset, tmp_path / "out", "--tuner full --chat-template", template)
    assert template.read_text().rstrip() in (tmp_path / "out/final/chat_template.jinja").read_text()
