"""The C++ Engine, driven by a program other than gloam, and held against transformers."""

import json
import os
from pathlib import Path

import pytest
import torch
from pytest import approx

import checks
import launching
import product
import reference
import tiny
from layouts import CP, EP, PP, TP

RATE = 1.0
PLAIN = "--dataset unread --output-dir unwritten --dtype float32 --device cpu --optimizer sgd --max-grad-norm 0"
MOCK = "--device cuda"
LAYOUTS = {
    "alone": (1, "--micro-batch-tokens 50 --recompute partial"),
    "dp2-zero0": (2, "--zero 0"),
    "dp3-zero3": (3, "--zero 3 --recompute layer"),
    "tp2-pp2-ep2": (4, f"{TP} 2 {PP} 2 {EP} 2 --micro-batch-tokens 50"),
    "cp2-dp2": (4, f"{CP} 2 --recompute nested"),
    "gpu-ep2": (2, f"{MOCK} {EP} 2 --offload optimizer,activations --micro-batch-tokens 50"),
}
on_layouts = pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)


@pytest.fixture
def drive(tmp_path):
    """drive(model, calls, *options) returns the result of each call."""
    if "GLOAM_BUILD" not in os.environ:
        pytest.skip("set GLOAM_BUILD to the build folder that holds gloam_engine_client")
    build = Path(os.environ["GLOAM_BUILD"])

    def run(model, calls, *options, layout=(1, "")):
        script = tmp_path / "calls.json"
        script.write_text(json.dumps({"calls": calls}, default=str))
        ranks, flags = layout
        words = product.command("--model", model, PLAIN, flags, *options)
        command = [build / "gloam_engine_client", script, *words[words.index("--model") :]]
        mock = {"GLOAM_GPU_MODULE": build / "gloam_mock_gpu.so"} if MOCK in flags else {}
        environments = [rank | mock for rank in (launching.by_hand(ranks) if ranks > 1 else [{}])]
        with launching.start(tmp_path, [command] * ranks, environments) as started:
            started.succeeds()
        lines = started.log.read_text().splitlines()
        return [json.loads(line.removeprefix("result ")) for line in lines if line.startswith("result ")]

    return run


def label_logprobs(model, sample, temperature=1):
    ids = torch.tensor(sample["input_ids"])
    with reference.Ties():
        logits = model(input_ids=ids[None], use_cache=False).logits[0, :-1] / temperature
    return logits.log_softmax(-1).gather(-1, ids[1:, None])[:, 0][torch.tensor(sample["labels"][1:]) != -100]


def token_weights(sample):
    return [position % 3 * 0.75 for position in range(len(sample["labels"]))]


def three_losses(model, samples):
    """What the three calls of `three_backwards` differentiate."""
    weights = [w for s in samples[:2] for w, label in zip(token_weights(s), s["labels"], strict=True) if label != -100]
    return [
        -(torch.cat([label_logprobs(model, s) for s in samples[:2]]) * torch.tensor(weights)).mean(),
        -label_logprobs(model, samples[2], temperature=0.8).exp().sum(),
        sum(label_logprobs(model, s).mean() ** 2 for s in samples[1:]),
    ]


def three_backwards(samples):
    """The hint that a call is the last is wrong once, and missing at the end."""
    return [
        dict(call="backward", samples=[s | {"weights": token_weights(s)} for s in samples[:2]]),
        dict(call="backward", samples=samples[2:3], objective="probability", temperature=0.8, last=True),
        dict(call="backward", samples=samples[1:], objective="squared means"),
    ]


@pytest.fixture(scope="module")
def summed(model):
    """summed(family) gives samples, their three losses, and transformers' gradients of the sum."""
    found = {}

    def gradients(family, samples):
        truth = reference.load(model(family))
        losses = three_losses(truth, samples)
        sum(losses).backward()
        return [loss.item() for loss in losses], reference.gradients_on_disk(truth)

    def get(family):
        if family not in found:
            found[family] = reference.without_ties(lambda samples: gradients(family, samples), longest=60)
        return found[family]

    return get


def assert_steps_by_the_sum(drive, work, source, expected, layout):
    samples, (losses, gradients) = expected
    calls = [*three_backwards(samples), dict(call="step", rate=RATE), dict(call="save", folder=work / "saved")]
    *found, norm, updates = drive(source, calls, "--tuner full", layout=layout)
    assert found == approx(losses, rel=1e-4)
    assert norm == approx(checks.flat(gradients).norm().item(), rel=1e-4)
    assert updates == 1
    moves = {name: -RATE * gradient for name, gradient in gradients.items()}
    checks.assert_moved(tiny.read_weights(source), tiny.read_weights(work / "saved"), moves, tolerance=2e-3)


@on_layouts
def test_backward_calls_add_up_to_the_gradient_of_their_summed_losses(tmp_path, drive, glm, summed, layout):
    assert_steps_by_the_sum(drive, tmp_path, glm, summed("glm_moe_dsa"), layout)


def test_a_tied_embedding_adds_up_over_calls_and_stages(tmp_path, drive, llama, summed):
    assert_steps_by_the_sum(drive, tmp_path, llama, summed("llama"), (4, f"{PP} 2 --zero 3"))


def test_an_adapters_gradients_add_up_over_an_offloaded_base(tmp_path, drive, glm):
    adapter = tiny.write_adapter(reference.load(glm), tmp_path / "adapter")
    factors = tiny.read_weights(adapter)

    def gradients(samples):
        leaves = {name: factor.clone().requires_grad_() for name, factor in factors.items()}
        sum(three_losses(reference.attach(reference.load(glm).requires_grad_(False), leaves), samples)).backward()
        return {name: -RATE * leaf.grad for name, leaf in leaves.items()}

    samples, moves = reference.without_ties(gradients, longest=60)
    calls = [*three_backwards(samples), dict(call="step", rate=RATE), dict(call="save", folder=tmp_path / "saved")]
    drive(glm, calls, "--adapter", adapter, layout=(2, f"{MOCK} {PP} 2 --offload base --micro-batch-tokens 50"))
    checks.assert_moved(factors, tiny.read_weights(tmp_path / "saved"), moves, tolerance=2e-3)


def test_qk_clip_and_router_balancing_go_by_all_calls_since_the_last_step(tmp_path, drive, glm):
    samples = tiny.make_samples(0)
    options = "--tuner full --qk-clip 2 --router-bias-rate 0.01"
    for name, batches in {"whole": [samples], "parts": [samples[:1], samples[1:]]}.items():
        calls = [dict(call="backward", samples=batch) for batch in batches]
        drive(glm, [*calls, dict(call="step", rate=0), dict(call="save", folder=tmp_path / name)], options)
    before, whole = tiny.read_weights(glm), tiny.read_weights(tmp_path / "whole")
    changed = {name.split(".")[-2] for name in before if not whole[name].equal(before[name])}
    assert changed == {"q_b_proj", "kv_b_proj", "gate"}
    torch.testing.assert_close(tiny.read_weights(tmp_path / "parts"), whole)


def assert_can_score_as_at_the_start(drive, source, *options, layout):
    samples = tiny.make_samples(0, longest=40)
    score = dict(call="logprobs", samples=samples)
    train = [dict(call="backward", samples=samples), dict(call="step", rate=0.5)]
    calls = [score, *train, score, score | {"starting_values": True}, score]
    first, _, _, trained, starting, trained_again = drive(source, calls, *options, layout=layout)
    assert starting == first
    assert trained_again == trained != approx(first, abs=1e-3)


@pytest.mark.parametrize(
    ("family", "options", "layout"),
    [
        ("glm_moe_dsa", "--tuner full --router-bias-rate 0.1", LAYOUTS["tp2-pp2-ep2"]),
        ("glm5_next", "--tuner full", LAYOUTS["dp3-zero3"]),
        ("llama", "--tuner full", (2, f"{PP} 2")),
        ("glm_moe_dsa", "--target-modules all-linear,experts --nora on --modules-to-save norm", LAYOUTS["gpu-ep2"]),
    ],
    ids=["routers", "sharded", "tied", "stacked-adapters"],
)
def test_starting_values_give_the_first_logprobs_after_training(drive, model, family, options, layout):
    assert_can_score_as_at_the_start(drive, model(family), options, layout=layout)


def test_a_stored_adapter_starts_from_its_own_files(tmp_path, drive, glm):
    settings = dict(target_modules=["o_proj", "kv_b_proj"], modules_to_save=["lm_head"])
    adapter = tiny.write_peft_adapter(reference.load(glm), tmp_path / "adapter", **settings)
    assert_can_score_as_at_the_start(drive, glm, "--adapter", adapter, layout=(1, f"{MOCK} --dtype bfloat16"))


@pytest.mark.parametrize(
    ("family", "layout"),
    [
        ("glm_moe_dsa", LAYOUTS["tp2-pp2-ep2"]),
        ("glm5_next", (4, f"{CP} 2 {TP} 2 --zero 3")),
        ("granitemoehybrid", (3, f"{PP} 3")),
        ("glm_moe_dsa", (2, f"{MOCK} {EP} 2 --offload base")),
    ],
    ids=["tp2-pp2-ep2", "cp2-tp2-zero3", "pp3", "gpu-offloaded"],
)
def test_generation_on_ranks_is_transformers_greedy_decoding(drive, model, family, layout):
    truth = reference.load(model(family))

    @torch.no_grad()
    def decode(samples):
        ids = samples[0]["input_ids"]
        for _ in range(6):
            with reference.Ties():
                ids = [*ids, truth(input_ids=torch.tensor([ids]), use_cache=False).logits[0, -1].topk(1).indices.item()]
        return ids[-6:]

    samples, expected = reference.without_ties(decode, longest=21)
    assert drive(model(family), [dict(call="generate", prompt=samples[0]["input_ids"], tokens=6)], layout=layout) == [
        expected
    ]


def test_a_saved_state_goes_on_as_if_it_had_not_stopped(tmp_path, drive, glm):
    step = [dict(call="backward", samples=tiny.make_samples(0, longest=40)), dict(call="step", rate=0.01)]
    state = dict(folder=tmp_path / "state", updates=1)
    drive(
        glm,
        [*step, dict(call="save_state", **state), *step, dict(call="save", folder=tmp_path / "straight")],
        "--optimizer adamw",
    )
    drive(
        glm,
        [step[0], dict(call="load_state", **state), *step, dict(call="save", folder=tmp_path / "resumed")],
        "--optimizer adamw",
    )
    checks.assert_same_bits(tmp_path / "resumed", tmp_path / "straight")


def test_wrong_calls_are_refused_and_leave_the_engine_usable(drive, llama):
    one = tiny.make_samples(0, longest=12)[0]
    calls = {
        "Call `backward` first": dict(call="step", rate=0.1),
        "has no samples": dict(call="logprobs", samples=[]),
        "12 tokens, but its column weights has 2": dict(call="backward", samples=[one | {"weights": [1, 1]}]),
        "has the id 256, but": dict(call="backward", samples=[one | {"labels": [256] * 12}]),
        "has the id -1, but": dict(call="logprobs", samples=[one | {"input_ids": [-1] * 12}]),
        "12 tokens and 2 labels": dict(call="logprobs", samples=[one | {"labels": [5, 5]}]),
        "0 tokens and 0 labels": dict(call="logprobs", samples=[dict(input_ids=[], labels=[])]),
        "has the id -3": dict(call="generate", prompt=[5, -3], tokens=1),
        "already holds files": dict(call="save", folder=llama),
        "must be above 0": dict(call="backward", samples=[one], objective="probability", temperature=0),
    }
    train = [dict(call="backward", samples=[one]), dict(call="step", rate=0.1)]
    *refusals, loss, norm, again = drive(llama, [*calls.values(), *train, train[1]])
    for cause, refusal in zip([*calls, "Call `backward` first"], [*refusals, again], strict=True):
        assert cause in refusal["error"]
    assert [loss, norm] == drive(llama, train)


def test_a_pattern_that_the_model_cannot_run_is_refused(drive, glm):
    patterns = ["FFSSF", "FFSSFF", "FFS", "FFFSF", "SFSSF"]
    calls = [dict(call="losses_under", patterns=[pattern], samples=tiny.make_samples(0)) for pattern in patterns]
    [loss], *refusals = drive(glm, calls)
    assert loss > 0
    assert all("is not the model's FFSSF" in refusal["error"] for refusal in refusals)


def test_a_partial_gradient_is_never_applied_and_the_weights_can_still_be_saved(tmp_path, drive, llama):
    good = dict(call="backward", samples=tiny.make_samples(0, longest=12))
    failing = good | dict(objective="probability", temperature=100)
    calls = [good, failing, dict(call="step", rate=1), good, dict(call="save", folder=tmp_path / "saved")]
    _, failure, *refusals, _ = drive(llama, calls, "--tuner full")
    assert failure == {"error": "the objective has failed."}
    assert all("halfway" in refusal["error"] for refusal in refusals)
    checks.assert_same_bits(tmp_path / "saved", llama)


def test_a_state_of_another_optimizer_is_refused_before_any_weight_changes(tmp_path, drive, llama):
    train = [dict(call="backward", samples=tiny.make_samples(0, longest=12)), dict(call="step", rate=1)]
    drive(llama, [*train, dict(call="save_state", folder=tmp_path / "state")], "--tuner full")
    calls = [
        dict(call="load_state", folder=tmp_path / "state", updates=1),
        dict(call="save", folder=tmp_path / "saved"),
    ]
    refusal, _ = drive(llama, calls, "--tuner full --optimizer adamw")
    assert "exp_avg" in refusal["error"]
    checks.assert_same_bits(tmp_path / "saved", llama)
