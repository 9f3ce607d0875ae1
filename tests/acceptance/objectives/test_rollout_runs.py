"""Whole runs on preferences and rewards: resuming, evaluating, their files, and the other commands on their recipes."""

import html
import json
import re
import shutil
import signal

import pytest
import torch
from pytest import approx
from torch.nn.functional import logsigmoid

import checks
import files
import launching
import objectives
import product
import tiny
from chats import say
from objectives import SAMPLING, Peer, evaluations, read_lines

pytestmark = pytest.mark.usefixtures("warm_worker")

LONG_RUN = "--threads 1 --learning-rate 0.01 --batch-size 2 --shuffle --max-steps 5 --eval-steps 2 --keep-best"
MARKUP = "<script>alert(1)</script>"

# In step 4 it raises or hangs, for as long as a file of that name lies beside it.
MOODY = """
import pathlib, time

def remainder(completion_ids, modulus, trainer_state, **rest):
    here = pathlib.Path(__file__).parent
    if trainer_state.global_step == 3:
        if (here / "raises").exists():
            raise ValueError("out of sorts")
        while (here / "hangs").exists():
            (here / "hanging").touch()
            time.sleep(0.01)
    return [float(sum(ids) % each) for ids, each in zip(completion_ids, modulus)]
"""


def write_pairs(file, seed=0):
    return tiny.write_dataset(objectives.as_pairs(tiny.make_samples(seed, lengths=[9, 20, 5, 14, 11, 7, 16, 8])), file)


@pytest.fixture(scope="module")
def work(tmp_path_factory):
    return tmp_path_factory.mktemp("work")


@pytest.fixture(scope="module")
def training(work, model):
    """training(objective, output, *options) is the command of a run of five steps with a held-out set."""
    _, tuning = objectives.starting_point(work, model("llama"), "lora")
    prompts = [objectives.write_prompts(work / f"prompts-{n}.jsonl", (5, 11, 1, 7, 101), n) for n in (0, 1)]
    pairs = [write_pairs(work / f"pairs-{n}.jsonl", n) for n in (0, 1)]
    grpo = objectives.grpo(work, MOODY), SAMPLING, "--num-generations 3 --num-iterations 2 --beta 0.1 --save-rollouts"

    def command(objective, output, *more):
        (dataset, dev), own = {"grpo": (prompts, grpo), "dpo": (pairs, ["--objective dpo"])}[objective]
        return product.training(model("llama"), dataset, output, *tuning, *own, LONG_RUN, "--eval-dataset", dev, *more)

    return command


@pytest.fixture(scope="module")
def unbroken(work, training):
    for objective in ("grpo", "dpo"):
        product.run(*training(objective, work / objective))
    return {objective: work / objective for objective in ("grpo", "dpo")}


@pytest.fixture
def mood(work, unbroken):
    """mood(name) makes the reward so, and returns the file whose removal ends that."""
    yield lambda name: (work / name).touch() or work / name
    for name in ("raises", "hangs", "hanging"):
        (work / name).unlink(missing_ok=True)


def assert_same_run(found, right):
    def lasting(output):
        lines = read_lines(output / "metrics.jsonl")
        return [{key: line[key] for key in line if not key.endswith(("_seconds", "_bytes"))} for line in lines]

    checks.assert_same_bits(found / "final", right / "final")
    assert lasting(found) == lasting(right)
    assert (found / "best").readlink() == (right / "best").readlink()
    if (right / "rollouts.jsonl").exists():
        assert (found / "rollouts.jsonl").read_text() == (right / "rollouts.jsonl").read_text()


@pytest.mark.parametrize("objective", ["grpo", "dpo"])
def test_a_run_that_is_stopped_twice_equals_the_unbroken_one(tmp_path, training, unbroken, objective):
    for _ in range(2):
        assert (
            product.attempt(*training(objective, tmp_path, "--resume --time-limit 0.001s")).returncode
            == product.STOPPED
        )
    product.run("train --resume --output-dir", tmp_path)
    assert_same_run(tmp_path, unbroken[objective])


def test_a_killed_grpo_run_draws_its_lost_answers_again(tmp_path, work, training, unbroken, mood):
    output, hangs = tmp_path / "out", mood("hangs")
    with launching.start(tmp_path, [product.command(*training("grpo", output, "--save-steps 2"))]) as run:
        launching.wait_for((work / "hanging").exists, "step 4")
        run.processes[0].kill()
        assert run.statuses() == [-signal.SIGKILL]
    hangs.unlink()
    assert read_lines(output / "rollouts.jsonl")[-1]["step"] == 3
    with (output / "rollouts.jsonl").open("a") as rollouts:
        rollouts.write('{"step": 4, "row"')
    product.run(*training("grpo", output, "--resume"))
    assert_same_run(output, unbroken["grpo"])


def test_a_dpo_run_that_lost_its_last_steps_takes_them_again(tmp_path, training, unbroken):
    product.run(*training("dpo", tmp_path, "--save-steps 3"))
    for lost in ("final", "checkpoint-4", "checkpoint-5"):
        shutil.rmtree(tmp_path / lost, ignore_errors=True)
    product.run(*training("dpo", tmp_path, "--resume"))
    assert_same_run(tmp_path, unbroken["dpo"])


@pytest.mark.parametrize(
    ("trouble", "cause"), [("raises", "raised ValueError at reward.py"), ("hangs", "--reward-timeout")]
)
def test_a_reward_that_fails_in_a_late_step_loses_no_work(tmp_path, training, unbroken, mood, trouble, cause):
    flag = mood(trouble)
    message = product.error(*training("grpo", tmp_path, "--reward-timeout 1s"))
    assert re.search(r"prompts-0\.jsonl:\d", message) and cause in message and "checkpoint-3" in message, message
    flag.unlink()
    assert "Resuming after step 3" in product.messages(*training("grpo", tmp_path, "--resume"))
    assert_same_run(tmp_path, unbroken["grpo"])


def test_a_reward_that_raises_lets_two_ranks_save_for_one_to_go_on(tmp_path, work, training, unbroken, mood):
    flag = mood("raises")
    assert "out of sorts" in product.error(*training("grpo", tmp_path, "--nproc 2"))
    flag.unlink()
    assert "Resuming after step 3" in product.messages(*training("grpo", tmp_path, "--resume"))
    found, right = (read_lines(output / "rollouts.jsonl") for output in (tmp_path, unbroken["grpo"]))
    assert [line["input_ids"] for line in found] == [line["input_ids"] for line in right]


def test_a_signal_amid_a_reward_lets_the_step_finish(tmp_path, work, training, unbroken, mood):
    output, hangs = tmp_path / "out", mood("hangs")
    with launching.start(tmp_path, [product.command(*training("grpo", output))]) as run:
        launching.wait_for((work / "hanging").exists, "step 4")
        run.processes[0].terminate()
        hangs.unlink()
        assert run.statuses() == [product.STOPPED]
    assert "Resuming after step 4" in product.messages(*training("grpo", output, "--resume"))
    assert_same_run(output, unbroken["grpo"])


def test_rollouts_name_their_rows_under_shuffling(work, unbroken):
    rollouts = read_lines(unbroken["grpo"] / "rollouts.jsonl")
    assert [line["step"] for line in rollouts] == [step for step in range(1, 6) for _ in range(6)]
    prompts = read_lines(work / "prompts-0.jsonl")
    for line in rollouts:
        assert line["input_ids"] == prompts[line["row"]]["input_ids"] + objectives.answer_of(line)


def test_evaluation_leaves_the_training_alone(tmp_path, unbroken):
    recipe = (unbroken["grpo"] / "resolved-recipe.yaml").read_text()
    (tmp_path / "recipe.yaml").write_text(
        re.sub(r"(?m)^(eval-dataset|eval-steps|keep-best):.*\n(\s+-.*\n)*", "", recipe)
    )
    product.run("train", tmp_path / "recipe.yaml", "--output-dir", tmp_path / "out")
    assert evaluations(tmp_path / "out", "eval_reward") == {}
    checks.assert_same_bits(tmp_path / "out/final", unbroken["grpo"] / "final")


def test_held_out_reward_is_that_of_eval_from_step_0_on(work, llama, unbroken):
    rewards = evaluations(unbroken["grpo"], "eval_reward")
    assert list(rewards) == [0, 2, 4, 5] and rewards[0] != rewards[5]
    options = objectives.grpo(work, MOODY), SAMPLING, "--model", llama, "--dataset", work / "prompts-1.jsonl"
    assert product.report("eval", *options, "--adapter", work / "adapter")["reward"] == approx(rewards[0])
    of_recipe = product.report("eval", unbroken["grpo"] / "resolved-recipe.yaml")
    assert (of_recipe["prompts"], of_recipe["reward"]) == (5, approx(rewards[5]))


def test_keep_best_keeps_the_highest_reward(tmp_path, llama):
    source = "def remainder(completion_ids, trainer_state, **rest):\n"
    source += "    return [sum(ids) % 2 / 10 - (trainer_state.global_step - 1.75) ** 2 for ids in completion_ids]\n"
    prompts = objectives.write_prompts(tmp_path / "prompts.jsonl")
    options = (
        objectives.grpo(tmp_path, source),
        SAMPLING,
        LONG_RUN,
        "--eval-steps 1 --keep-checkpoints 1 --eval-dataset",
    )
    said = product.messages(*product.training(llama, prompts, tmp_path / "out", *options, prompts))
    rewards = evaluations(tmp_path / "out", "eval_reward")
    best = max(rewards, key=rewards.get)
    assert 1 < best < 5 and str((tmp_path / "out/best").readlink()) == f"checkpoint-{best}"
    assert (tmp_path / "out/best/adapter_config.json").exists()
    assert f"The highest reward, {rewards[best]:.4f}" in said


def pair_metrics(now, start, dataset):
    samples = [side for pair in read_lines(dataset) for side in pair.values()]
    gains = torch.tensor([(a - b).sum() for a, b in zip(*(p.fixed_scores(samples) for p in (now, start)), strict=True)])
    margins = 0.1 * (gains[0::2] - gains[1::2])
    values = dict(loss=-logsigmoid(margins), margin=margins, accuracy=(margins > 0).float())
    return {f"eval_{key}": value.mean().item() for key, value in values.items()}


def test_held_out_pairs_are_held_against_the_starting_adapter(work, llama, unbroken):
    assert list(evaluations(unbroken["dpo"], "eval_accuracy")) == [0, 2, 4, 5]
    peers = Peer(llama, unbroken["dpo"] / "final"), Peer(llama, work / "adapter")
    last = read_lines(unbroken["dpo"] / "metrics.jsonl")[-1]
    objectives.assert_metrics([last], [pair_metrics(*peers, work / "pairs-1.jsonl")])


@pytest.mark.parametrize("more", ["", "--eval-steps 1 --nproc 2 --zero 3"], ids=["only-at-the-end", "each-step"])
def test_a_model_that_is_rounded_on_saving_is_evaluated_as_saved_against_its_start(tmp_path, llama, more):
    base = tiny.as_published(llama, tmp_path / "base", "bfloat16")
    pairs, output = write_pairs(tmp_path / "pairs.jsonl"), tmp_path / "out"
    options = "--objective dpo --tuner full --learning-rate 2e-4 --max-steps 2 --save-dtype bfloat16 --eval-dataset"
    assert "as saved" in product.messages(*product.training(base, pairs, output, options, pairs, more))
    expected = pair_metrics(Peer(output / "final"), Peer(base), pairs)
    assert expected["eval_margin"] > 0.01
    objectives.assert_metrics(read_lines(output / "metrics.jsonl")[-1:], [expected])


@pytest.mark.parametrize("objective", ["grpo", "distill"])
def test_answers_of_a_model_that_is_rounded_on_saving_are_evaluated_as_saved(tmp_path, glm, llama, objective):
    base, output = tiny.as_published(llama, tmp_path / "base", "bfloat16"), tmp_path / "out"
    prompts = objectives.write_prompts(tmp_path / "prompts.jsonl", (101, 103))
    own = [objectives.grpo(tmp_path)] if objective == "grpo" else ["--objective distill --teacher", glm]
    options = "--tuner full --learning-rate 1e-3 --save-dtype bfloat16 --nproc 2 --zero 3 --eval-dataset", prompts
    assert "as saved" in product.messages(*product.training(base, prompts, output, *own, SAMPLING, *options))
    measure = "reward" if objective == "grpo" else "teacher_kl"
    saved = product.report("eval", output / "resolved-recipe.yaml", "--nproc 1")[measure]
    found = evaluations(output, f"eval_{measure}")
    assert list(found) == [0, 1] and found[1] == approx(saved, rel=1e-4)


def test_kto_holds_out_a_share_of_its_rows(tmp_path, llama):
    rows = [sample | dict(label=at % 3 > 0) for at, sample in enumerate(tiny.make_samples(0, lengths=range(6, 26)))]
    dataset = tiny.write_dataset(rows, tmp_path / "rows.jsonl")
    options = "--objective kto --batch-size 3 --eval-share 0.3 --learning-rate 0"
    product.train(llama, dataset, tmp_path / "out", options)
    assert evaluations(tmp_path / "out", "eval_loss") == {0: approx(0.5), 1: approx(0.5)}


def test_a_users_own_rollouts_file_is_neither_removed_nor_replaced(tmp_path, training):
    own = tmp_path / "rollouts.jsonl"
    own.write_text('{"step": 9, "mine": true}\n')
    for options in ("", "--overwrite", "--resume"):
        assert str(own) in product.error(*training("grpo", tmp_path, options))
    for options in ("--max-steps 1", "--max-steps 1 --overwrite", "--max-steps 2 --resume"):
        product.run(*training("grpo", tmp_path, "--no-save-rollouts --save-steps 1", options))
    for options in ("--overwrite", "--resume"):
        assert str(own) in product.error(*training("grpo", tmp_path, options))
    assert own.read_text() == '{"step": 9, "mine": true}\n'


def test_overwrite_leaves_no_rollouts_of_the_earlier_run(tmp_path, training, unbroken):
    output = shutil.copytree(unbroken["grpo"], tmp_path / "out", symlinks=True)
    product.run(*training("dpo", output, "--overwrite --max-steps 1"))
    assert not (output / "rollouts.jsonl").exists()


@pytest.mark.parametrize("change", ["--beta 0.2", "--num-generations 4", "--temperature 0.9", "--stop-id 99"])
def test_a_resume_under_another_objective_setting_is_refused(tmp_path, training, unbroken, change):
    output = shutil.copytree(unbroken["grpo"], tmp_path / "out", symlinks=True)
    product.refuses(*training("grpo", output, "--resume --max-steps 6", change), naming=[change.split()[0]])


@pytest.fixture(scope="module")
def chatty(tmp_path_factory, chat_model):
    """The output of a GRPO run on questions, with two rewards."""
    work = tmp_path_factory.mktemp("chatty")
    (work / "length.py").write_text(
        "def length(completions, log_metric, **rest):\n"
        "    log_metric('answers', len(completions))\n"
        "    return [len(message['content']) for [message] in completions]\n"
    )
    rows = [dict(messages=[say("user", f"{MARKUP} {n}?")], answer="42") for n in range(3)]
    dataset = tiny.write_dataset(rows, work / "questions.jsonl")
    options = f"--objective grpo --reward {work}/length.py:length --reward exact_match --reward-weights 0.5,2"
    more = "--num-generations 4 --max-new-tokens 5 --max-steps 2 --template-args enable_thinking=false --save-rollouts"
    product.train(chat_model, dataset, work / "out", options, more)
    return work / "out"


def test_rewards_are_weighed_and_logged_by_name(chatty):
    for step in product.steps(chatty):
        assert step["reward"] == approx(0.5 * step["rewards/length"]) and step["reward"] > 0
        assert (step["rewards/exact_match"], step["logged/answers"]) == (0, 12)


def test_the_report_draws_rewards_and_shows_answers_as_text(chatty):
    page = (chatty / "report.html").read_text()
    for title in ("Reward", "Tokens in an answer", "Share of tokens clipped", "Gap to the sampler", "Some answers"):
        assert f">{title}<" in page
    assert "<script" not in page and MARKUP in html.unescape(page)
    best, worst = product.steps(chatty)[-1]["answers"]
    group = [line for line in read_lines(chatty / "rollouts.jsonl") if (line["step"], line["row"]) == (2, 0)]
    assert (best["reward"], worst["reward"]) == (
        max(line["reward"] for line in group),
        min(line["reward"] for line in group),
    )
    assert best["answer"] in [line["completion"] for line in group]


@pytest.mark.parametrize("objective", ["grpo", "dpo"])
def test_the_saved_recipe_repeats_the_run_without_a_warning_about_its_keys(tmp_path, unbroken, objective):
    said = product.messages("train", unbroken[objective] / "resolved-recipe.yaml", "--output-dir", tmp_path)
    assert not re.search(r"warning: --", said), said
    assert_same_run(tmp_path, unbroken[objective])


def test_the_other_commands_take_a_grpo_runs_recipe(tmp_path, chatty):
    recipe, before = chatty / "resolved-recipe.yaml", files.contents(chatty)
    drawn_from = [line["input_ids"][: line["labels"].count(-100)] for line in read_lines(chatty / "rollouts.jsonl")]
    shown = [json.loads(line) for line in product.run("preview --json", recipe).splitlines()]
    assert [sample["input_ids"] for sample in shown] == drawn_from[:12:4]
    assert f"a prompt of {len(drawn_from[0])} tokens" in product.run("preview", recipe)
    assert product.report("prepare", recipe)["tokens"]["total"] == sum(map(len, drawn_from[:12:4]))
    answers = [json.loads(line) for line in product.run("generate", recipe).splitlines()]
    assert len(answers) == 3 and all(0 < len(answer["ids"]) <= 5 for answer in answers)
    assert product.run("eval", recipe).startswith("reward ")
    assert "on 12 samples" in product.run("plan", recipe)
    product.run("export", recipe, "--output-dir", tmp_path / "merged")
    assert files.contents(chatty) == before


def test_the_other_commands_take_a_dpo_runs_recipe(work, llama, unbroken):
    recipe, peer = unbroken["dpo"] / "resolved-recipe.yaml", Peer(llama, unbroken["dpo"] / "final")
    pairs, dev = (read_lines(work / f"pairs-{n}.jsonl") for n in (0, 1))
    shown = [json.loads(line) for line in product.run("preview --json --limit 2", recipe).splitlines()]
    assert [(sample["side"], sample["labels"]) for sample in shown] == [
        (side, pair[side]["labels"]) for pair in pairs[:2] for side in ("chosen", "rejected")
    ]
    assert re.findall(r"jsonl:(\d), (\w+): ", product.run("preview --limit 1", recipe)) == [
        ("1", "chosen"),
        ("1", "rejected"),
    ]
    assert product.report("prepare", recipe)["samples"] == 8
    found = product.report("eval", recipe)
    for key, side in (("loss", "chosen"), ("rejected_loss", "rejected")):
        assert found[key] == approx(-torch.cat(peer.fixed_scores([pair[side] for pair in dev])).mean().item(), rel=1e-4)
    assert "on 4 samples" in product.run("plan", recipe)


def test_generate_answers_the_prompts_of_a_dpo_runs_pairs(tmp_path, chat_model):
    rows = [dict(prompt=[say("user", "What is dusk?")], chosen="Late twilight.", rejected="Early morning.")]
    product.train(chat_model, tiny.write_dataset(rows, tmp_path / "pairs.jsonl"), tmp_path / "out", "--objective dpo")
    asking = "generate", tmp_path / "out/resolved-recipe.yaml", "--temperature 0 --max-new-tokens 4"
    expected = product.report(*asking, "--prompt", product.Word("What is dusk?"))["ids"]
    assert json.loads(product.run(*asking))["ids"] == expected


def test_a_teacher_and_long_answers_raise_the_plan(tmp_path, glm, llama):
    def memory(*options):
        return product.report("plan --max-length 64 --model", llama, *options)["memory"]

    grpo = "--objective grpo --reward exact_match"
    short, long = memory(grpo, "--max-new-tokens 8"), memory(grpo, "--max-new-tokens 1900")
    assert long["activations"] > 2 * short["activations"]
    taught = memory("--objective distill --max-new-tokens 8 --teacher", glm)
    [frozen] = [key for key in taught if key.startswith("frozen")]
    sizes = [(folder / "model.safetensors").stat().st_size for folder in (glm, llama)]
    assert taught[frozen] / short[frozen] == approx(sum(sizes) / sizes[1], rel=0.1)
