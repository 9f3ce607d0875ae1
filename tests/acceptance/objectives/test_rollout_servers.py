"""Runs whose sampler or teacher is a stand-in for vLLM or SGLang on the loopback."""

from pathlib import Path

import pytest

import checks
import objectives
import product
import tiny
from objectives import LAYOUTS, SAMPLING, check_on_policy, evaluations
from stand_in import StandIn, serving

pytestmark = pytest.mark.usefixtures("warm_worker")

both_kinds = pytest.mark.parametrize("kind", ["vllm", "sglang"])


@pytest.fixture
def training(tmp_path, llama):
    """training(url, *options) is the command of a GRPO run into out/, which draws 6 answers in each of 3 steps."""
    _, tuning = objectives.starting_point(tmp_path, llama, "lora")
    prompts = objectives.write_prompts(tmp_path / "prompts.jsonl", (5, 7))
    options = *tuning, objectives.grpo(tmp_path), SAMPLING, "--threads 1 --num-generations 3 --max-steps 3"
    return lambda url, *more: product.training(llama, prompts, tmp_path / "out", *options, "--sampler", url, *more)


def assert_nothing_is_left(server: StandIn, output: Path) -> None:
    assert not [entry.name for entry in output.glob("*sampler*")]
    assert not [folder for _, folder in server.loads if Path(folder).exists()]
    assert list(server.adapters) == []


@pytest.mark.parametrize(
    ("kind", "layout", "settings"),
    [("vllm", "one", {}), ("sglang", "tp2", dict(temperature=0.7, num_iterations=2, resume=True))],
    ids=["vllm", "sglang-tp2-tempered-resumed"],
)
def test_a_servers_answers_give_the_updates_of_the_formula(tmp_path, llama, kind, layout, settings):
    with serving(server := StandIn(kind, llama)) as url:
        output = check_on_policy(tmp_path, llama, "--sampler", url, LAYOUTS[layout], **settings)
    assert len({name for name, _ in server.loads}) == len({folder for _, folder in server.loads}) == 2
    assert_nothing_is_left(server, output)


def test_a_sampler_that_differs_is_corrected_for_and_masked_beyond_the_ratio(tmp_path, llama):
    with serving(StandIn("vllm", llama, scales={"v_proj": 0.8})) as url:
        settings = dict(max_sampler_gap=2, max_sampler_ratio=1.2, moduli=(5, 11, 7))
        output = check_on_policy(tmp_path, llama, "--sampler", url, **settings)
    assert all(0 < step["masked_share"] < 1 for step in product.steps(output))


@pytest.mark.parametrize(("kind", "layout"), [("vllm", "dp2"), ("sglang", "one")])
def test_a_teacher_at_a_server_gives_the_updates_of_the_formula(tmp_path, model, llama, kind, layout):
    teacher = model("granitemoehybrid")
    with serving(StandIn(kind, teacher)) as url:
        check_on_policy(tmp_path, llama, "--teacher", url, LAYOUTS[layout], teacher=teacher, num_generations=1)


def test_one_server_can_be_the_sampler_and_with_its_base_the_teacher(tmp_path, llama):
    with serving(server := StandIn("sglang", llama)) as url:
        output = check_on_policy(tmp_path, llama, "--teacher", url, "--sampler", url, teacher=llama, num_generations=1)
    assert_nothing_is_left(server, output)


def test_a_server_that_ignores_a_young_adapter_is_caught_and_the_run_saved(tmp_path, llama):
    """The first step's adapter is zero, and the second's is too close to the base for --max-sampler-gap."""
    prompts, output = objectives.write_prompts(tmp_path / "prompts.jsonl", (5, 7)), tmp_path / "out"
    with serving(server := StandIn("vllm", llama, ignores_adapters=True)) as url:
        options = objectives.grpo(tmp_path), "--max-new-tokens 6 --max-steps 3 --learning-rate 1e-5 --sampler", url
        message = product.error(*product.training(llama, prompts, output, *options))
    assert "has loaded the adapter but does not apply it" in message and "checkpoint-1" in message
    assert_nothing_is_left(server, output)


def test_a_server_of_another_model_is_caught_before_any_update(tmp_path, training):
    other = tiny.write_model("llama", tmp_path / "other", tie_word_embeddings=False)
    with serving(server := StandIn("sglang", other)) as url:
        assert "--max-sampler-gap" in product.error(*training(url))
    assert product.steps(tmp_path / "out") == []
    assert_nothing_is_left(server, tmp_path / "out")


@pytest.mark.parametrize(("kind", "layout"), [("vllm", "one"), pytest.param("sglang", "dp2", marks=pytest.mark.slow)])
def test_a_server_that_dies_ends_the_run_with_a_checkpoint_that_another_takes_up(
    tmp_path, llama, training, kind, layout
):
    output = tmp_path / "out"
    with serving(StandIn(kind, llama, dies_after=19)) as url:  # That is amid the third step's answers.
        message = product.error(*training(url, LAYOUTS[layout]))
    assert url in message and "checkpoint-2" in message
    assert not list(output.glob("*sampler*"))
    with serving(StandIn(kind, llama)) as url:
        product.run(*training(url, LAYOUTS[layout], "--resume"))
        product.run(*training(url, LAYOUTS[layout], "--output-dir", tmp_path / "unbroken"))
    checks.assert_same_bits(output / "final", tmp_path / "unbroken/final")


def test_a_teacher_that_dies_ends_the_run_with_a_checkpoint(tmp_path, model, llama):
    prompts = objectives.write_prompts(tmp_path / "prompts.jsonl", (5, 7))
    with serving(StandIn("vllm", model("granitemoehybrid"), dies_after=3)) as url:
        options = "--objective distill --max-steps 3 --nproc 2 --teacher", url, SAMPLING
        message = product.error(*product.training(llama, prompts, tmp_path / "out", *options))
    assert url in message and "checkpoint-1" in message


@pytest.mark.parametrize(
    ("kind", "options", "cause"),
    [
        ("vllm", "--target-modules o_proj,kv_b_proj", "kv_b_proj: vLLM"),
        ("sglang", "--target-modules o_proj,q_proj", "q_proj: SGLang"),
        ("vllm", "--modules-to-save lm_head", "whole modules"),
        ("vllm", "--temperature 0.7", "--logprobs-mode processed_logprobs"),
    ],
)
def test_what_a_server_would_get_wrong_is_refused_at_the_start(tmp_path, model, kind, options, cause):
    prompts, base = objectives.write_prompts(tmp_path / "prompts.jsonl"), model("deepseek_v3")
    with serving(server := StandIn(kind, base)) as url:
        words = product.training(base, prompts, tmp_path / "out", objectives.grpo(tmp_path), "--sampler", url, options)
        assert cause in product.error(*words)
    assert server.loads == [] and not list((tmp_path / "out").glob("*"))


@both_kinds
def test_the_default_targets_are_all_served(tmp_path, kind):
    base = tiny.write_model("deepseek_v3", tmp_path / "base", **tiny.NO_CHOICE)
    prompts = objectives.write_prompts(tmp_path / "prompts.jsonl", (5,))
    with serving(StandIn(kind, base)) as url:
        options = objectives.grpo(tmp_path), SAMPLING, "--num-generations 4 --max-steps 2 --learning-rate 0.01"
        steps = product.train(base, prompts, tmp_path / "out", *options, "--sampler", url)
    assert steps[0]["grad_norm"] > 0 and steps[1]["sampler_gap"] < 1e-4


def test_evaluation_goes_through_the_server_also_for_an_adapter_that_is_rounded_on_saving(tmp_path, llama, training):
    output = tmp_path / "out"
    options = "--save-dtype bfloat16 --eval-steps 2 --keep-best --eval-dataset", tmp_path / "prompts.jsonl"
    with serving(server := StandIn("vllm", llama)) as url:
        assert "as saved" in product.messages(*training(url, *options))
    assert list(evaluations(output, "eval_reward")) == [0, 2, 3]
    assert max(step["sampler_gap"] for step in product.steps(output)) < 1e-4, "the server gets unrounded adapters"
    assert len(server.loads) >= 6
    assert_nothing_is_left(server, output)


def test_a_run_removes_the_adapter_that_a_killed_one_left(tmp_path, llama, training):
    with serving(server := StandIn("vllm", llama)) as url:
        assert product.attempt(*training(url, "--time-limit 0.001s")).returncode == product.STOPPED
        assert_nothing_is_left(server, tmp_path / "out")
        [(_, folder)] = server.loads
        Path(folder).mkdir()
        Path(folder, "adapter_model.safetensors").write_text("half")
        product.run(*training(url, "--resume"))
    assert_nothing_is_left(server, tmp_path / "out")
