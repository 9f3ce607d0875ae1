"""The objectives against TRL's own trainers, from the same adapter and on the same rows."""

import json
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
from pytest import approx

import checks
import files
import product
import reference
import tiny

pytest.importorskip("trl", reason="TRL, which these tests compare with, is not installed")

import trl_reference

pytestmark = [pytest.mark.usefixtures("warm_worker"), pytest.mark.filterwarnings("ignore:.*is an experimental feature")]

TOLERANCE = 2e-4

# Plain text, since under a chat template TRL also scores what follows the end token.
PAIRS = [
    dict(prompt=prompt, chosen=chosen, rejected=rejected)
    for prompt, chosen, rejected in [
        ("Dusk is", " the last of the twilight, when the first stars are out.", " noon."),
        ("After the sun has set, the sky", " darkens.", " is as bright as it was in the morning."),
        ("An owl hunts", " in the dark.", " in the day, with the larks."),
        ("When do the lamps come on?", " At dusk, or in the last of the light.", " Never."),
        ("The moon", " rises over the hills.", " is made of the finest cheese that there is."),
        ("What is the evening star?", " It is Venus.", " It is a lamp."),
    ]
]
PROMPTS = [dict(prompt=pair["prompt"], modulus=modulus) for modulus, pair in enumerate(PAIRS, 2)]
GENERATIONS = 4
REWARDS = """
def multiples(completion_ids, modulus, **rest):
    return [sum(token % m == 0 for token in ids) / len(ids) for ids, m in zip(completion_ids, modulus)]

def length(completion_ids, **rest):
    return [None if ids[0] % 3 == 0 else len(ids) / 10 for ids in completion_ids]

def height(completion_ids, **rest):
    return [None if ids[-1] % 2 == 0 else max(ids) / 100 for ids in completion_ids]

def lenient(completion_ids, modulus, **rest):
    return [1.0 if m % 3 == 0 else sum(ids) / 1000 for ids, m in zip(completion_ids, modulus)]
"""


@pytest.fixture(scope="module")
def start(tmp_path_factory) -> tuple[Path, Path]:
    """A model with a tokenizer, and an adapter. It is dense, so that several steps meet no near tie."""
    folder = tmp_path_factory.mktemp("start")
    config = tiny.read_config(files.TINY_GLM)
    model = tiny.write_model("llama", folder / "model", **{key: config[key] for key in ("vocab_size", "eos_token_id")})
    files.add_example_tokenizer(model)
    return model, tiny.write_adapter(reference.load(model), folder / "adapter")


def train(work: Path, start: tuple[Path, Path], rows: list[dict], *options: object) -> list[dict]:
    model, adapter = start
    dataset = tiny.write_dataset(rows, work / "rows.jsonl")
    return product.train(model, dataset, work / "out", "--optimizer sgd --adapter", adapter, *options)


def column(steps: list[dict], name: str) -> list[float]:
    return [step[name] for step in steps]


def assert_same_run(work: Path, start: tuple[Path, Path], steps: list[dict], truth: trl_reference.Run) -> None:
    """Where a step has several updates, gloam logs the loss and the gradient of the first."""
    firsts = truth.logs[:: len(truth.logs) // len(steps)]
    assert column(steps, "loss") == approx(column(firsts, "loss"), rel=1e-4, abs=1e-5)
    assert column(steps, "grad_norm") == approx(column(firsts, "grad_norm"), rel=TOLERANCE)
    checks.assert_moved(tiny.read_weights(start[1]), tiny.read_weights(work / "out/final"), truth.updates, TOLERANCE)


def preferences(
    work: Path, start: tuple[Path, Path], trainer: str, rows: list[dict], rate: float, options: str, settings: dict
) -> tuple[list[dict], list[dict]]:
    """Two epochs of two steps. Returns what gloam and TRL logged."""
    size = len(rows) // 2
    ordered = trl_reference.in_kto_order(rows) if trainer == "kto" else rows
    steps = train(work, start, ordered, options, "--max-steps 4 --batch-size", size, "--learning-rate", rate)
    settings = settings | dict(max_steps=4, per_device_train_batch_size=size, learning_rate=rate)
    truth = trl_reference.train(trainer, *start, rows, settings)
    assert_same_run(work, start, steps, truth)
    return steps, truth.logs


@pytest.mark.parametrize(
    ("options", "settings", "rate"),
    [
        ("dpo", {}, 0.01),
        ("dpo --beta 0.3 --sft-coef 0.4", dict(beta=0.3, loss_type=["sigmoid", "sft"], loss_weights=[1, 0.4]), 0.003),
        ("ipo --beta 0.25", dict(beta=0.25, loss_type=["ipo"]), 0.003),
    ],
    ids=["dpo", "dpo with sft", "ipo"],
)
def test_pairs_with_a_reference(tmp_path, start, options, settings, rate):
    steps, logs = preferences(tmp_path, start, "dpo", PAIRS, rate, f"--objective {options}", settings)
    for ours, theirs in dict(chosen_reward="chosen", rejected_reward="rejected", margin="margins").items():
        assert column(steps, ours) == approx(column(logs, f"rewards/{theirs}"), abs=1e-4)


@pytest.mark.parametrize(
    ("options", "settings"),
    [
        ("", dict(beta=2.0, cpo_alpha=0)),
        ("--beta 1.2 --simpo-gamma 1.5 --sft-coef 0.4", dict(beta=1.2, simpo_gamma=1.5, cpo_alpha=0.4)),
    ],
    ids=["default", "with sft"],
)
def test_simpo(tmp_path, start, options, settings):
    preferences(tmp_path, start, "cpo", PAIRS, 0.01, f"--objective simpo {options}", settings | dict(loss_type="simpo"))


@pytest.mark.parametrize(("options", "settings"), [("", {}), ("--beta 0.7", dict(beta=0.7))], ids=["default", "beta"])
def test_orpo(tmp_path, start, options, settings):
    """TRL's SFT term takes in the prompt, and gloam's does not. A prompt of one token has nothing to predict."""
    rows = [pair | dict(prompt=prompt) for pair, prompt in zip(PAIRS, "ATWIHS", strict=True)]
    preferences(tmp_path, start, "orpo", rows, 0.01, f"--objective orpo {options}", settings)


@pytest.mark.parametrize(
    ("options", "settings"),
    [
        ("", {}),
        (
            "--beta 0.2 --desirable-weight 1.5 --undesirable-weight 0.6",
            dict(beta=0.2, desirable_weight=1.5, undesirable_weight=0.6),
        ),
    ],
    ids=["default", "weights"],
)
def test_kto(tmp_path, start, options, settings):
    """The good answers end alike, so that they gain after other prompts too, and the baseline rises above 0."""
    ending = " That is what the night is like, and the stars are out."
    rows = [dict(prompt=pair["prompt"], completion=pair["chosen"] + ending, label=True) for pair in PAIRS]
    rows += [dict(prompt=pair["prompt"], completion=pair["rejected"], label=False) for pair in PAIRS[:4]]
    steps, logs = preferences(tmp_path, start, "kto", rows, 0.03, f"--objective kto {options}", settings)
    assert column(steps, "kl") == approx(column(logs, "kl"), abs=1e-3)
    assert max(column(steps, "kl")) > 1, "the baseline must count"


def grpo(
    work: Path, start: tuple[Path, Path], options: str, settings: dict, rewards: tuple[str, ...] = ("multiples",)
) -> tuple[list[dict], list[dict]]:
    """Three steps, in which TRL is given the answers that gloam drew. Returns what gloam and TRL logged."""
    (file := work / "rewards.py").write_text(REWARDS)
    rate, size = 0.02, len(PROMPTS) // 2
    steps = train(
        work,
        start,
        PROMPTS,
        "--objective grpo --save-rollouts --max-steps 3 --max-new-tokens 12",
        f"--num-generations {GENERATIONS} --batch-size {size} --learning-rate {rate}",
        *(product.Word(f"--reward={file}:{name}") for name in rewards),
        *(f"--stop-id {token}" for token in range(5, 640, 11)),
        options,
    )
    rollouts = [json.loads(line) for line in (work / "out/rollouts.jsonl").read_text().splitlines()]
    assert len({len(line["logprobs"]) for line in rollouts}) > 4, "only unequal lengths tell the means apart"
    functions = runpy.run_path(str(file))
    common = dict(
        max_steps=3 * settings.get("num_iterations", 1),
        num_generations=GENERATIONS,
        per_device_train_batch_size=size * GENERATIONS,
        learning_rate=rate,
        shuffle_dataset=False,
        epsilon_high=0.28,  # gloam's default is GLM-5's, and TRL's is 0.2.
    )
    truth = trl_reference.train(
        "grpo",
        *start,
        PROMPTS,
        common | settings,
        reward_funcs=[functions[name] for name in rewards],
        rollout_func=trl_reference.replaying(rollouts, PROMPTS),
    )
    assert_same_run(work, start, steps, truth)
    return steps, truth.logs


@pytest.mark.parametrize(
    ("options", "settings"),
    [
        ("", {}),
        ("--loss-mean sequence", dict(loss_type="grpo")),
        ("--scale-rewards batch", dict(scale_rewards="batch")),
        ("--scale-rewards none", dict(scale_rewards="none")),
        ("--temperature 1.6", dict(temperature=1.6)),
    ],
    ids=["default", "sequence mean", "batch scale", "no scale", "temperature"],
)
def test_grpo(tmp_path, start, options, settings):
    steps, logs = grpo(tmp_path, start, options, settings)
    assert column(steps, "reward") == approx(column(logs, "reward"), rel=1e-5)


@pytest.mark.parametrize(
    ("options", "settings"),
    [
        ("", {}),
        ("--clip-low 0.05 --clip-high 0.1", dict(epsilon=0.05, epsilon_high=0.1)),
        ("--beta 0.5 --temperature 1.3", dict(beta=0.5, temperature=1.3)),
        (
            "--importance-sampling-level sequence",
            dict(importance_sampling_level="sequence", loss_type="grpo", epsilon=3e-4, epsilon_high=4e-4),
        ),
        (
            "--importance-sampling-level sequence --loss-mean token --clip-low 0.1 --clip-high 0.15 --beta 0.5",
            dict(importance_sampling_level="sequence", epsilon=0.1, epsilon_high=0.15, beta=0.5),
        ),
    ],
    ids=["default", "clips", "kl", "gspo", "gspo with token mean and kl"],
)
def test_grpo_clips_later_updates(tmp_path, start, options, settings):
    steps, logs = grpo(tmp_path, start, f"--num-iterations 3 {options}", settings | dict(num_iterations=3))
    assert all(share > 0 for share in column(steps, "clipped_share"))
    assert all(max(column(logs, f"clip_ratio/{side}_mean")) > 0 for side in ("low", "high"))
    if "importance_sampling_level" not in settings:  # There TRL counts answers, and gloam their tokens.
        shares = column(logs, "clip_ratio/region_mean")
        assert column(steps, "clipped_share") == approx([sum(shares[at : at + 3]) / 3 for at in (0, 3, 6)], abs=1e-6)


def test_grpo_kl_term(tmp_path, start):
    steps, logs = grpo(tmp_path, start, "--beta 0.5", dict(beta=0.5))
    assert column(steps, "kl") == approx(column(logs, "kl"), rel=1e-3, abs=1e-6)


@pytest.mark.parametrize("scale", ["group", "batch"])
def test_grpo_weighs_rewards_that_may_abstain(tmp_path, start, scale):
    options, settings = f"--reward-weights=2,-0.5 --scale-rewards {scale}", dict(reward_weights=[2, -0.5])
    steps, _ = grpo(tmp_path, start, options, settings | dict(scale_rewards=scale), ("length", "height"))
    assert any("unscored" in step for step in steps)


@pytest.mark.parametrize(
    ("options", "settings"),
    [
        ("--scale-rewards batch", dict(scale_rewards="batch")),
        ("--loss-mean sequence", dict(loss_type="grpo")),
        ("--beta 0.5", dict(beta=0.5)),
    ],
    ids=["batch scale", "sequence mean", "kl"],
)
def test_grpo_counts_groups_with_equal_rewards(tmp_path, start, options, settings):
    """gloam may leave them out of its passes, but not out of the denominators or the KL term."""
    steps, _ = grpo(tmp_path, start, options, settings, ("lenient",))
    assert column(steps, "idle_groups") == [1, 1, 1]


@pytest.mark.slow
@pytest.mark.parametrize(("objective", "finding"), [("dpo", "largest difference"), ("grpo", "tokens an answer")])
def test_the_benchmark_runs(start, objective, finding):
    command = [sys.executable, files.REPO / "benchmarks/post_training.py", objective, "--model", start[0]]
    options = ["--steps=3", "--new-tokens=4", "--threads=1"]
    result = subprocess.run(command + options, capture_output=True, text=True, timeout=product.TIMEOUT, check=False)
    assert result.returncode == 0, result.stderr[-2000:]
    assert finding in result.stdout
