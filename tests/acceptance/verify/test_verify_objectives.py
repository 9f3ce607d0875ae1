"""`verify` proves each objective, and finds the faults that only objectives over several samples can have."""

import json

import pytest

import layouts
import mutants
import product
import tiny
from layouts import CP, EP, PP, TP, problems
from mutants import Patch

ANSWERS = "--num-generations 4 --max-new-tokens 8"

OTHER_SIDE_UNKNOWN = Patch(
    "engine/engine.cpp",
    "const Tensor weights = upload(weights_of_all(logprobs(batch, scoring)), compute_device());",
    """const Tensor own = zeros_on_device(batch.tokens());
       executor_.run(work_on(batch, scoring, nullptr, {own}, {}));
       const Tensor weights = weights_of_all(own);""",
)
OTHER_TOKENS_UNKNOWN = Patch("engine/engine.cpp", "= mesh_.context.all_reduce(at::zeros(", "= (at::zeros(")
ADVANTAGES_OF_A_SHARE = Patch(
    "methods/on_policy.cpp",
    "advantages_of(experience.rewards, ",
    """advantages_of(experience.rewards.view(
           {-1, experience.rewards.size(1) / scorer.engine().model().mesh().data.size()}), """,
)


@pytest.fixture
def data(tmp_path):
    """data(objective) is a dataset for it, and the options that it needs."""
    lines = layouts.write_samples(tmp_path / "samples.jsonl", [22, 7, 60, 41]).read_text().splitlines()
    samples = [json.loads(line) for line in lines]
    reward = tmp_path / "reward.py"
    reward.write_text("def odd(completion_ids):\n    return [sum(ids) % 7 for ids in completion_ids]\n")

    def write(objective):
        rows = [{"chosen": samples[at], "rejected": samples[at + 1]} for at in (0, 2)]
        if objective == "kto":
            rows = [sample | {"label": at % 2 == 0} for at, sample in enumerate(samples)]
        if objective in ("grpo", "distill"):
            rows = [{"input_ids": sample["input_ids"]} for sample in samples[:3]]
        needed = {"grpo": f"{ANSWERS} --reward {reward}:odd", "distill": ANSWERS}.get(objective, "")
        return tiny.write_dataset(rows, tmp_path / f"{objective}.jsonl"), f"--objective {objective} {needed}"

    return write


@pytest.mark.parametrize(
    ("objective", "options"),
    [
        ("dpo", "--nproc 2 --micro-batch-tokens 64 --dtype bfloat16"),
        ("dpo", f"--tuner full --nproc 2 {CP} 2 --sft-coef 0.5"),
        ("ipo", f"--nproc 2 {TP} 2"),
        ("simpo", "--recompute layer --dtype bfloat16"),
        ("orpo", f"--nproc 2 {PP} 2"),
        ("kto", "--nproc 2 --zero 3 --dtype bfloat16"),
        ("grpo", "--nproc 2 --beta 0.1 --temperature 0.8 --dtype bfloat16"),
        ("grpo", f"--tuner full --nproc 2 {EP} 2 --routing-replay --importance-sampling-level sequence"),
    ],
)
def test_a_sound_step_passes(glm, data, objective, options):
    layouts.verifies(glm, *data(objective), options)


def test_distillation_passes(glm, model, data):
    layouts.verifies(glm, *data("distill"), "--nproc 2 --dtype bfloat16 --teacher", model("glm5_next"))


def test_answers_with_equal_rewards_still_prove_a_gradient(tmp_path, glm, data):
    dataset, options = data("grpo")
    (tmp_path / "reward.py").write_text("def odd(completion_ids):\n    return [0] * len(completion_ids)\n")
    assert "ranked in their order" in product.messages(*layouts.verifying(glm, dataset, options))


@pytest.mark.parametrize(
    ("fault", "objective", "layout"),
    [
        (OTHER_SIDE_UNKNOWN, "dpo", "--nproc 2 --micro-batch-tokens 64"),
        (OTHER_TOKENS_UNKNOWN, "dpo", f"--nproc 2 {CP} 2"),
        (ADVANTAGES_OF_A_SHARE, "grpo", "--nproc 2"),
    ],
    ids=["a pair over data ranks", "a pair over context ranks", "a group over data ranks"],
)
def test_a_fault_between_ranks_is_found(tmp_path, monkeypatch, glm, data, fault, objective, layout):
    monkeypatch.setenv("GLOAM", str(mutants.build_with(fault, tmp_path)))
    layouts.verifies(glm, *data(objective))
    result = product.attempt(*layouts.verifying(glm, *data(objective), layout, "--json"))
    assert result.returncode == 1 and problems(json.loads(result.stdout), "gradients"), result.stderr
