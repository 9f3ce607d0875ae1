"""Data, teachers and options that an objective cannot use are refused before any work, with the way out."""

import json
import shutil

import pytest

import objectives
import product
import reference
import tiny
from chats import say
from stand_in import StandIn, serving

pytestmark = pytest.mark.usefixtures("warm_worker")

GRPO = "--objective grpo --reward exact_match"
QUESTION, ANSWER = say("user", "What is dusk?"), say("assistant", "Late twilight.")
TOKENS = dict(input_ids=[5, 6, 7], labels=[-100, 6, 7])
ROWS = {
    "sample": dict(messages=[QUESTION, ANSWER]),
    "pair": dict(prompt=[QUESTION], chosen="Late twilight.", rejected="Early morning."),
    "verdict": dict(messages=[QUESTION, ANSWER], label=False),
    "prompt": dict(messages=[QUESTION]),
    "tokens": TOKENS,
    "token-pair": dict(chosen=TOKENS, rejected=TOKENS),
}


@pytest.fixture
def url(llama):
    """Of a server that a refusal must not have asked anything."""
    with serving(server := StandIn("vllm", llama)) as url:
        yield url
    assert server.routes == []


def refusal(work, model, *options, rows=(TOKENS, TOKENS), status=1):
    dataset = tiny.write_dataset(rows, work / "rows.jsonl")
    message = product.error(*product.training(model, dataset, work / "out", *options), status=status)
    assert not list((work / "out").glob("*"))
    return message


@pytest.mark.parametrize(
    ("objective", "row", "suits"),
    [
        ("sft", "pair", "dpo"),
        ("sft", "token-pair", "dpo"),
        ("sft", "prompt", "grpo"),
        ("dpo", "sample", "sft"),
        ("dpo", "tokens", "sft"),
        ("simpo", "verdict", "kto"),
        ("orpo", "prompt", "grpo"),
        ("kto", "sample", "sft"),
        ("kto", "tokens", "sft"),
        ("grpo", "token-pair", "dpo"),
    ],
)
def test_a_row_of_the_wrong_kind_names_the_objective_that_it_suits(tmp_path, chat_model, objective, row, suits):
    options = GRPO if objective == "grpo" else f"--objective {objective}"
    message = refusal(tmp_path, chat_model, options, rows=[ROWS[row]] * 2)
    assert "rows.jsonl:1" in message and f"suits --objective {suits}" in message


@pytest.mark.parametrize(
    ("options", "row", "cause"),
    [
        ("--objective dpo", dict(chosen=TOKENS, rejected=TOKENS | dict(labels=[-100] * 3)), "rejected"),
        ("--objective dpo", dict(chosen=TOKENS, rejected=dict(input_ids=[5, 256])), "256"),
        ("--objective dpo --max-length 2", ROWS["token-pair"], "--max-length"),
        ("--objective dpo", ROWS["token-pair"] | dict(weight=2), "weight"),
        ("", TOKENS | dict(weights=[1, 2]), "weights"),
    ],
    ids=["unlabelled-side", "beyond-vocabulary", "overlong", "weighted-pair", "too-few-weights"],
)
def test_a_row_that_cannot_be_trained_on_is_named(tmp_path, llama, options, row, cause):
    message = refusal(tmp_path, llama, options, rows=[row])
    assert "rows.jsonl:1" in message and cause in message.replace(str(tmp_path), "")


def test_a_pair_whose_answer_truncation_would_remove_is_dropped_whole_and_aloud(tmp_path, llama):
    late = dict(input_ids=[5] * 4, labels=[-100, -100, -100, 5])
    dataset = tiny.write_dataset([dict(chosen=TOKENS, rejected=late), ROWS["token-pair"]], tmp_path / "rows.jsonl")
    options = "--objective dpo --max-length 3 --overlong truncate"
    shown = product.attempt("preview --json --model", llama, "--dataset", dataset, options)
    assert [json.loads(line)["source"] for line in shown.stdout.splitlines()] == [f"{dataset}:2"] * 2
    assert "truncating left nothing of an answer" in shown.stderr


def test_a_teacher_with_another_vocabulary_size_is_refused(tmp_path, llama):
    teacher = tiny.write_model("llama", tmp_path / "teacher", vocab_size=300)
    message = refusal(tmp_path, llama, "--objective distill --nproc 2 --teacher", teacher)
    assert f"--teacher {teacher} has a vocabulary of 300 tokens" in message


@pytest.mark.parametrize("is_served", [False, True], ids=["folder", "server"])
def test_a_teacher_that_spells_a_token_otherwise_is_refused(tmp_path, chat_model, is_served):
    teacher = shutil.copytree(chat_model, tmp_path / "teacher")
    tokenizer = json.loads((teacher / "tokenizer.json").read_text())
    vocabulary = tokenizer["model"]["vocab"]
    vocabulary["a"], vocabulary["b"] = vocabulary["b"], vocabulary["a"]
    (teacher / "tokenizer.json").write_text(json.dumps(tokenizer))
    with serving(StandIn("vllm", teacher)) as url:
        message = refusal(tmp_path, chat_model, "--objective distill --teacher", url if is_served else teacher)
    assert "is 'b' there, and 'a' in the model" in message


def test_a_teacher_that_is_no_checkpoint_is_named_as_the_teacher(tmp_path, llama):
    (tmp_path / "empty").mkdir()
    assert f"--teacher {tmp_path}/empty" in refusal(
        tmp_path, llama, "--objective distill --teacher", tmp_path / "empty"
    )


def test_a_resume_with_another_teacher_is_refused(tmp_path, model, llama):
    prompts = objectives.write_prompts(tmp_path / "prompts.jsonl")
    words = product.training(llama, prompts, tmp_path / "out", "--objective distill --max-new-tokens 2 --save-steps 1")
    product.run(*words, "--teacher", model("granitemoehybrid"))
    assert "teacher" in product.error(*words, "--resume --max-steps 2 --teacher", llama).replace(str(tmp_path), "")


def test_a_missing_reward_function_is_refused_before_the_first_step(tmp_path, llama):
    assert "remainder" in refusal(tmp_path, llama, objectives.grpo(tmp_path, "def other(**rest): pass"))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--beta 0.1", "--beta is for --objective dpo"),
        ("--reward exact_match", "--reward is for --objective grpo. Name the objective"),
        ("--teacher other", "--teacher is for --objective distill"),
        ("--save-rollouts", "--save-rollouts is for --objective grpo"),
        ("--objective dpo --beta 0", "needs a --beta above 0"),
        ("--objective kto --batch-size 1", "needs a --batch-size above 1"),
        ("--objective dpo --mtp-loss-coef 0.1", "--mtp-loss-coef would teach the rejected answers"),
        ("--objective dpo --tuner indexer", "has no use for --objective dpo"),
        ("--objective grpo", "needs a --reward"),
        ("--objective distill", "--teacher"),
        (f"{GRPO} --reward-weights 1,2", "--reward-weights has 2 weights for 1 reward"),
        (f"{GRPO} --reward-weights much", "one of --reward-weights"),
        (f"{GRPO} --temperature 0", "a --temperature above 0"),
        (f"{GRPO} --num-generations 1", "--num-generations 2 or more"),
        (f"{GRPO} --sampler vllm", "must be a server's URL"),
        (f"{GRPO} --sampler URL --tuner full", "needs --tuner lora"),
        (f"{GRPO} --sampler URL --routing-replay", "needs gloam's own sampler"),
        ("--objective distill --teacher URL --temperature 0.7", "at temperature 1 only"),
    ],
)
def test_options_that_make_no_sense_are_usage_errors(tmp_path, llama, url, options, cause):
    assert cause in refusal(tmp_path, llama, options.replace("URL", url), status=2)


def test_routing_replay_needs_experts(tmp_path, llama):
    assert "have no experts" in refusal(
        tmp_path, llama, "--objective distill --routing-replay --teacher", llama, status=2
    )


def test_an_option_of_another_objective_only_warns_once_the_objective_is_named(llama):
    said = product.messages("plan --objective dpo --simpo-gamma 1 --num-generations 4 --model", llama)
    assert "--simpo-gamma" in said and "--num-generations" in said


def test_eval_has_no_logprobs_for_answers_that_it_draws(tmp_path, llama, dataset):
    words = "eval --model", llama, "--dataset", dataset, GRPO, "--logprobs", tmp_path / "logprobs.jsonl"
    assert "`gloam generate`" in product.error(*words, status=2)


def test_a_reference_that_a_shipped_reward_cannot_use_is_found_before_the_first_step(tmp_path, chat_model):
    rows = [{"question": "Q", "answer": answer} for answer in ("1", "2", r"\sqrt{36}")]
    options = "--objective grpo --reward numeric_answer --max-new-tokens 2 --batch-size 1 --no-shuffle"
    message = refusal(tmp_path, chat_model, options, rows=rows)
    assert "rows.jsonl:3" in message and "no plain number" in message and "saved" not in message
    steps = product.train(
        chat_model, tmp_path / "rows.jsonl", tmp_path / "run", options, "--bad-rows skip --max-steps 3"
    )
    assert len(steps) == 3


def test_a_resolved_recipes_defaults_are_not_handed_on_to_another_objective(tmp_path, llama):
    pairs = tiny.write_dataset([ROWS["token-pair"]], tmp_path / "pairs.jsonl")
    product.train(llama, pairs, tmp_path / "dpo", "--objective dpo")
    orpo = ["train", tmp_path / "dpo/resolved-recipe.yaml", "--objective orpo --output-dir", tmp_path / "orpo"]
    assert "Choose with --sft-coef" in product.error(*orpo, status=2)
    product.run(*orpo, "--sft-coef 1")


def test_an_adapter_is_no_teacher(tmp_path, llama):
    adapter = tiny.write_adapter(reference.load(llama), tmp_path / "adapter")
    assert "gloam export" in refusal(tmp_path, llama, "--objective distill --teacher", adapter)


def test_a_start_that_failed_in_its_first_step_leaves_the_folder_free(tmp_path, llama):
    prompts, reward = tiny.write_dataset([{"input_ids": [5, 6]}], tmp_path / "prompts.jsonl"), tmp_path / "mine.py"
    command = product.training(
        llama, prompts, tmp_path / "run", f"--objective grpo --max-new-tokens 2 --reward {reward}:f"
    )
    reward.write_text("def f(completion_ids):\n    raise ValueError\n")
    assert "ValueError" in product.error(*command)
    reward.write_text("def f(completion_ids):\n    return [sum(ids) for ids in completion_ids]\n")
    product.run(*command)
