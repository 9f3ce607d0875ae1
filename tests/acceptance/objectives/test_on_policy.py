"""GRPO and distillation give the updates of their formulas on the answers that they drew."""

import pytest

import checks
import objectives
import product
import tiny
from objectives import LAYOUTS, OFFLOAD, check_on_policy, on_layouts

pytestmark = pytest.mark.usefixtures("warm_worker")

ALL_TEACH = (5, 11, 7)
VARIANTS = {
    "tempered-kl": dict(temperature=0.7, beta=0.5),
    "batch-scaled-sequence-mean": dict(scale_rewards="batch", loss_mean="sequence"),
    "unscaled": dict(scale_rewards="none"),
    "iterations": dict(num_iterations=3, clip_low=0.1, clip_high=0.15, beta=0.2),
    "gspo": dict(num_iterations=2, importance_sampling_level="sequence", moduli=ALL_TEACH),
}


@on_layouts("one alone-recomputed dp2 pp2 cp2-ep2 tp2", slow="dp2-ep2 dp2-zero3 dp2-pp2 cp2-pp2-ep2")
def test_no_layout_changes_grpo_whose_mean_counts_the_tokens_of_an_idle_group(tmp_path, glm, layout):
    output = check_on_policy(tmp_path, glm, layout)
    assert all(step["idle_groups"] in (1, 2) for step in product.steps(output))


@pytest.mark.parametrize("settings", VARIANTS.values(), ids=VARIANTS)
def test_each_variant_of_grpo_follows_its_formula(tmp_path, llama, settings):
    check_on_policy(tmp_path, llama, "--micro-batch-tokens 40 --answers-in-flight 4", **settings)


@on_layouts("dp2-zero3", slow="one pp2 tp2")
def test_the_kl_term_of_full_tuning_is_from_the_starting_weights_after_a_resume(tmp_path, llama, layout):
    check_on_policy(tmp_path, llama, layout, tuner="full", resume=True, beta=0.5, num_iterations=2)


@on_layouts("one pp2 cp2-ep2", slow="alone-recomputed dp2-ep2 tp2 cp2-pp2-ep2")
def test_routing_replay_keeps_the_samplers_experts_through_later_updates(tmp_path, model, layout):
    check_on_policy(tmp_path, model("deepseek_v3"), layout, routing_replay=True, num_iterations=2)


@pytest.mark.parametrize("family", ["deepseek_v3", pytest.param("glm5_next", marks=pytest.mark.slow)])
def test_routing_replay_follows_answers_that_are_drawn_in_pieces(tmp_path, model, family):
    pieces = "--answers-in-flight 2 --micro-batch-tokens 5"
    check_on_policy(tmp_path, model(family), pieces, routing_replay=True, num_iterations=2, moduli=(5, 7))


def test_one_teaching_group_is_enough_for_more_ranks_than_it_has_answers(tmp_path, llama):
    check_on_policy(tmp_path, llama, "--nproc 3", num_generations=2, moduli=(1, 1009, 1))


def test_a_run_of_only_equal_rewards_changes_nothing_and_says_so(tmp_path, llama):
    adapter, tuning = objectives.starting_point(tmp_path, llama, "lora")
    prompts = objectives.write_prompts(tmp_path / "prompts.jsonl", (1, 1))
    options = *tuning, objectives.grpo(tmp_path), objectives.SAMPLING, "--max-steps 4"
    said = product.messages(*product.training(llama, prompts, tmp_path / "out", *options))
    assert "the rewards are equal, so there is no gradient, for 4 steps now" in said
    assert [(step["idle_groups"], step["grad_norm"]) for step in product.steps(tmp_path / "out")] == [(2, 0)] * 4
    checks.assert_same_bits(tmp_path / "out/final", adapter)


def test_each_step_and_each_copy_of_a_prompt_draws_anew(tmp_path, llama):
    prompts = tiny.write_dataset([dict(input_ids=[5, 6], modulus=7)] * 2, tmp_path / "prompts.jsonl")
    options = "--num-generations 2 --max-new-tokens 6 --max-steps 2 --learning-rate 0 --save-rollouts --nproc 2"
    hot = "--temperature 20"  # The tiny model all but repeats its last token.
    product.train(llama, prompts, tmp_path / "out", objectives.grpo(tmp_path), options, hot)
    assert len({tuple(line["input_ids"]) for line in objectives.read_lines(tmp_path / "out/rollouts.jsonl")}) == 8


def test_an_answer_ends_with_the_models_context(tmp_path, llama):
    short = tiny.write_variant(llama, tmp_path / "short", max_position_embeddings=16)
    prompts = objectives.write_prompts(tmp_path / "prompts.jsonl", (5, 7))
    [step] = product.train(short, prompts, tmp_path / "out", objectives.grpo(tmp_path), "--save-rollouts")
    lines = objectives.read_lines(tmp_path / "out/rollouts.jsonl")
    assert {len(line["input_ids"]) for line in lines if line["input_ids"][-1] != 1} == {16}
    assert step["cut_share"] == sum(line["input_ids"][-1] != 1 for line in lines) / 16


def test_an_answer_that_no_reward_judges_counts_as_its_groups_mean(tmp_path, llama):
    prompts = objectives.write_prompts(tmp_path / "prompts.jsonl", (5, 7))
    for name, scores in dict(unjudged=[0, None, 2, None, None, None], mean=[0, 1, 2, 4, 4, 4]).items():
        reward = objectives.grpo(tmp_path, f"def remainder(**rest): return {scores}")
        options = objectives.SGD, objectives.SAMPLING, "--num-generations 3 --scale-rewards none --temperature 2"
        product.train(llama, prompts, tmp_path / name, reward, *options)
    [step] = product.steps(tmp_path / "unjudged")
    assert (step["reward"], step["unscored"], step["idle_groups"]) == (1, 4, 1) and step["grad_norm"] > 0
    checks.assert_same_bits(tmp_path / "unjudged/final", tmp_path / "mean/final")


def test_grpo_trains_on_an_fp8_base(tmp_path, glm):
    fp8, truth = objectives.fp8_and_its_truth(tmp_path, glm)
    check_on_policy(tmp_path, fp8, truth=truth)


@on_layouts("cp2-ep2", slow="one dp2 pp2 tp2 dp2-zero3")
def test_distillation_learns_from_a_teacher_of_another_family(tmp_path, model, layout):
    check_on_policy(tmp_path, model("glm5_next"), layout, teacher=model("glm_moe_dsa"), num_generations=1)


@on_layouts("dp2-ep2", slow="pp2")
def test_a_dense_teacher_serves_a_student_with_experts_at_a_temperature(tmp_path, glm, llama, layout):
    check_on_policy(tmp_path, glm, layout, teacher=llama, num_generations=2, temperature=0.8, num_iterations=2)


def test_offloading_changes_no_replayed_update(tmp_path, monkeypatch, model):
    objectives.use_a_gpu(monkeypatch)
    check_on_policy(tmp_path, model("deepseek_v3"), OFFLOAD, routing_replay=True, num_iterations=2)


def test_offloading_changes_neither_teacher_nor_reference(tmp_path, monkeypatch, glm, llama):
    objectives.use_a_gpu(monkeypatch)
    check_on_policy(tmp_path, llama, OFFLOAD, LAYOUTS["dp2"], teacher=glm, num_generations=1, beta=0.5)
