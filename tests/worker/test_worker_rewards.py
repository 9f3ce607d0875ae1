"""Rewards: users' functions in their process, and the shipped ones."""

import json
import os
import signal
import textwrap

import pytest

from gloam_worker.errors import WorkerError
from gloam_worker.rewards.groups import Group
from gloam_worker.rewards.scoring import Rewards
from gloam_worker.tokenizer import load_tokenizer
from worker_helpers import TINY_GLM, TOOLS, ask_process, assistant, call, chat, start_worker, user

STOP = 1
OSLO = "<tool_call>sunset<arg_key>city</arg_key><arg_value>Oslo</arg_value></tool_call>"


def encode(text):
    return load_tokenizer(TINY_GLM).encode_chat(text)[0]


def group(*texts, row=1, prompt="Q", **facts):
    answers = [{"ids": [*encode(text), STOP], "stopped": True} for text in texts]
    facts = {"context": [user("Q")], "columns": {}} | facts
    return {"source": f"rows.jsonl:{row}", "prompt_ids": encode(prompt), "facts": facts, "answers": answers}


def numbered_groups(count=3):
    """Two answers each, for a model without a tokenizer."""
    answers = [{"ids": [7, STOP], "stopped": True}, {"ids": [8], "stopped": False}]
    return [
        dict(source=f"rows.jsonl:{n}", prompt_ids=[n], facts={"context": None, "columns": {"n": n}}, answers=answers)
        for n in range(1, count + 1)
    ]


class Trainer:
    """Its model has no tokenizer unless a test gives it one, so the worker starts quickly."""

    def __init__(self, worker, folder):
        self.worker, self.model, self.file = worker, folder, folder / "mine.py"
        (folder / "config.json").write_text('{"eos_token_id": [1, 2]}')

    def begin(self, source, *specs, timeout=60, stop_tokens=()):
        self.file.write_text(textwrap.dedent(source))
        rewards = [f"{self.file}{spec}" if spec.startswith(":") else spec for spec in specs]
        return self._ask("begin_rollouts", stop_tokens=stop_tokens, rewards=rewards, reward_timeout=timeout)

    def reward(self, groups=None):
        return self._ask("reward", step=4, max_steps=9, groups=groups or numbered_groups())

    def _ask(self, op, **fields):
        return ask_process(self.worker, op=op, model=str(self.model), options={}, **fields)


@pytest.fixture
def trainer(tmp_path):
    with start_worker() as worker:
        yield Trainer(worker, tmp_path)
        worker.kill()


def test_functions_get_what_trl_gives_them(trainer):
    source = """
        import json

        def show(trainer_state, log_metric, log_extra, **rest):
            print(json.dumps(rest | vars(trainer_state)))
            log_metric("size", 1), log_metric("size", 2), log_metric("none", float("nan")), log_extra("mine", [])
            return [True, None, 2]
    """
    trainer.model = TINY_GLM
    begun = trainer.begin(source, ":show", stop_tokens=["a"]).result
    assert begun["reward_names"] == ["show"]
    assert {*encode("a<|user|>")} <= {*begun["stop_ids"]}
    groups = [
        group(f"Hm.</think>{OSLO}", prompt="Q<think>", tools=TOOLS, columns={"level": 3}),
        group("one", context="Count:", reference="two"),
        group("ids", prompt="Raw", context=None),
    ]
    found = trainer.reward(groups)
    assert found.result == {
        "scores": [[1, None, 2]],
        "metrics": {"size": 1.5},
        "questions": ["Q", "Count:", "Raw"],
        "texts": [f"Hm.</think>{OSLO}", "one", "ids"],
    }
    assert json.loads(trainer.worker.stderr.readline()) == {
        "prompts": [[user("Q")], "Count:", "Raw"],
        "completions": [[assistant("", reasoning_content="Hm.", tool_calls=[call({"city": "Oslo"})])], "one", "ids"],
        "completion_ids": [each["answers"][0]["ids"] for each in groups],
        "tools": [TOOLS, None, None],
        "level": [3, None, None],
        "reference": [None, "two", None],
        "global_step": 4,
        "max_steps": 9,
    }
    assert "log_extra" in found.notes[0] and not trainer.reward(groups).notes


def test_a_model_without_a_tokenizer_and_a_run_without_rewards(trainer):
    assert trainer.begin("", stop_tokens=[5]).result == {"stop_ids": [1, 2, 5], "reward_names": []}
    assert trainer.reward().result == {"scores": [], "metrics": {}, "questions": [None] * 3, "texts": [None] * 6}
    trainer.begin("def f(prompts, completions): return [each is None for each in prompts[:3] + completions[3:]]", ":f")
    assert trainer.reward().result["scores"] == [[1] * 6]


def test_every_form_of_function_and_of_result(trainer, tmp_path):
    (tmp_path / "beside.py").write_text("def tensor(n, **rest): return (-each for each in n)")
    source = """
        import asyncio, functools, multiprocessing, numpy, torch
        import beside

        both = asyncio.Barrier(2)

        def double(n): return 2 * n
        def tensor(n, **rest): return torch.tensor(n, dtype=torch.bfloat16)
        def scalars(n, absent=0): return [numpy.True_, torch.tensor(2.0), numpy.float32(3), absent, False, None]

        def pooled(n):
            with multiprocessing.Pool(2) as pool:
                return numpy.array(pool.map(double, n))

        async def meet(n, factor=1):
            await both.wait()
            return [factor * each for each in n]

        tripled = functools.partial(meet, factor=3)
        def wrapped(n): return asyncio.sleep(0, n)
    """
    other = f"{tmp_path}/beside.py:tensor"
    names = trainer.begin(source, ":meet", ":tensor", ":scalars", ":pooled", ":tripled", ":wrapped", other)
    assert names.result["reward_names"][:3] == ["meet", f"{trainer.file}:tensor", "scalars"]
    n = [1, 1, 2, 2, 3, 3]
    expected = [n, n, [1, 2, 3, 0, 0, None], [2 * i for i in n], [3 * i for i in n], n, [-i for i in n]]
    assert trainer.reward().result["scores"] == trainer.reward().result["scores"] == expected


@pytest.mark.parametrize(
    ("source", "specs", "message"),
    [
        ("", ["absent.py:f"], "there is no file"),
        ("", ["numeric"], "Did you mean numeric_answer?"),
        ("", ["mine.py"], "must be FILE.py:FUNCTION"),
        ("", ["exact_match", "exact_match"], "given twice"),
        ("def brevity(): ...", [":brevty"], "no function brevty. Did you mean brevity?"),
        ("from os import getpid\ndef brevity(): ...", [":f"], "It defines brevity"),
        ("\nimport absent", [":f"], "ModuleNotFoundError at mine.py:2 (`import absent`): No module named 'absent'"),
        ("\ndef f(:", [":f"], "(mine.py, line 2)"),
        ("import os; os._exit(3)", [":f"], "importing it ended its process, which exited with status 3"),
    ],
)
def test_a_bad_spec_fails_at_the_start(trainer, source, specs, message):
    assert message in trainer.begin(source, *specs).error


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ("1 / 0", "raised ZeroDivisionError at mine.py:4 (`"),
        ("sys.exit(1)", "raised SystemExit"),
        ("float('nan')", "returned nan for an answer"),
        ("-float('inf')", "returned -inf for an answer"),
        ("'1'", "returned '1' for an answer"),
        ("re.match('(a*)*b', 'a' * 99)", "did not finish in time; --reward-timeout is 1 seconds"),
        ("os.kill(os.getpid(), 9)", "ended its process, which was killed by signal 9"),
    ],
)
@pytest.mark.parametrize("kind", ["def", "async def"])
def test_a_failure_names_the_function_and_the_row(trainer, kind, value, message):
    source = f"""\
        import os, re, sys
        async def good(n): return n
        {kind} bad(n):
            return [{value} if each == 2 else 0 for each in n]
    """
    assert trainer.begin(source, ":good", ":bad", timeout=1).result
    assert trainer.reward().error.startswith(f"rows.jsonl:2: the reward bad {message}")
    assert trainer.reward(numbered_groups(1)).result["scores"] == [[1, 1], [0, 0]]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("def f(n): return n[1:]", "returned 5 values for 6 answers"),
        ("def f(n): return 1.0", "returned 1.0, but must return a list"),
        ("def f(solution, **rest): ...", "takes solution, which is a column of no row"),
        ("def f(n): return n[5] / 0", "raised ZeroDivisionError"),  # With one row, it fails in another way.
    ],
)
def test_no_row_is_blamed_for_what_none_has_caused(trainer, source, message):
    trainer.begin(source, ":f")
    assert trainer.reward().error.startswith(f"the reward f {message}")


def test_a_column_may_not_hide_a_keyword(trainer):
    trainer.begin("def f(n): return n", ":f")
    groups = numbered_groups()
    groups[1]["facts"]["columns"]["completions"] = []
    assert trainer.reward(groups).error.startswith('rows.jsonl:2: the column "completions"')


def test_both_processes_outlive_the_signals_that_stop_a_run(trainer):
    source = """
        import multiprocessing, os, time

        def f(n):
            helper = multiprocessing.Process(target=time.sleep, args=(99,))
            helper.start(), time.sleep(0.2), helper.terminate(), helper.join()
            return [os.getpid() for _ in n]
    """
    trainer.begin(source, ":f", timeout=20)
    before = trainer.reward().result
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGHUP):
        trainer.worker.send_signal(number)
        os.kill(int(before["scores"][0][0]), number)
    assert trainer.reward().result == before


@pytest.mark.parametrize("killed", [True, False], ids=["killed", "input-closed"])
def test_nothing_outlives_the_worker(trainer, killed):
    source = """
        import re, subprocess, threading

        def f(n):
            subprocess.Popen(["sleep", "99"])
            threading.Timer(0.1, lambda: print("busy") or re.match("(a*)*b", "a" * 99)).start()
            return n
    """
    trainer.begin(source, ":f")
    assert trainer.reward().result
    assert trainer.worker.stderr.readline() == b"busy\n"
    if killed:
        trainer.worker.kill()
    trainer.worker.communicate(timeout=30)  # They hold its stderr open.


def shipped(name, *groups):
    rewards = Rewards()
    rewards.begin([name], 60)
    [reply] = rewards.score([Group.read(each, TINY_GLM, {}) for each in groups], 0, 1)
    return reply["result"]["scores"][0]


@pytest.mark.parametrize(
    ("facts", "right", "wrong"),
    [
        ({"columns": {"answer": "Oslo"}}, [" Oslo\n", "<think>Bergen?</think>Oslo"], ["oslo", "<think>Oslo", "Oslo!"]),
        ({"columns": {"Solution": r"So \boxed{x^{2}}."}}, ["It is <answer> x^{2} </answer>", "#### x^{2}"], ["x"]),
        ({"columns": {"answers": ["A", 0]}, "reference": "B"}, ["A", "0"], ["B", ""]),
        ({"columns": {"reward_model": {"ground_truth": "A"}}}, ["A"], ["B"]),
        ({"columns": {"answer": None}, "reference": "<think>A</think>B"}, ["B"], ["A"]),
        ({"context": "Say:", "reference": " yes"}, ["yes"], ["no"]),
    ],
)
def test_exact_match(facts, right, wrong):
    assert shipped("exact_match", group(*right, *wrong, **facts)) == [1] * len(right) + [0] * len(wrong)


@pytest.mark.parametrize(
    ("reference", "right", "wrong"),
    [
        (
            "3 * 400 = 1200\n#### 1,200",
            ["It costs $1,200.00.", r"\boxed{\$1{,}200} for 3", "#### Step 1\nSo 1200", r"\boxed{1200 \text{ cm}}"],
            ["1200 or 5", "-1200", r"\boxed{5, 1200}", "<think>1200</think>No idea", r"\boxed{1200\pi}", "1,2001"],
        ),
        (-0.5, ["-1/2", r"\boxed{-\frac{1}{2}}", "x = -.5", "-5e-1", "\N{MINUS SIGN}0.50"], ["3-0.5", "-1/0"]),
        (0, ["0", "It is 0."], ["", "9" * 5000]),
        (10**30, [str(10**30)], [str(10**30 + 1)]),
    ],
)
def test_numeric_answer(reference, right, wrong):
    scores = shipped("numeric_answer", group(*right, *wrong, columns={"answer": reference}))
    assert scores == [1] * len(right) + [0] * len(wrong)


@pytest.mark.parametrize(
    "facts",
    [
        {"reference": assistant("", tool_calls=[call({"city": "Oslo"})])},
        {"reference": OSLO, "tools": TOOLS},
        {"columns": {"answers": '[{"name": "sunset", "arguments": {"city": "Oslo"}}]'}},
    ],
)
def test_tool_call(facts):
    texts = f"Let me see.{OSLO}", OSLO * 2, OSLO.replace("Oslo", "Rome"), f"<think>{OSLO}</think>", "Oslo"
    assert shipped("tool_call", group(*texts, **facts)) == [1, 0.5, 0, 0, 0]


@pytest.mark.parametrize(
    ("name", "row", "right"),
    [
        ("exact_match", chat(user("Q"), assistant("A")), "A"),
        ("numeric_answer", {"question": "2 + 2?", "answer": "Add 2.\n#### 4"}, "It is 4."),
        ("tool_call", chat(user("Q"), assistant("", tool_calls=[call({"city": "Oslo"})]), tools=TOOLS), OSLO),
    ],
)
def test_the_facts_of_a_tokenized_row_serve(glm, name, row, right):
    [sample] = glm.tokenize(row, objective="grpo").rows
    assert shipped(name, group(right, "2", **sample["facts"])) == [1, 0]


def test_numeric_answer_takes_only_a_closed_mark_from_a_cut_answer():
    cut = group("Ann has 1", "#### 1", r"\boxed{1}, and 2", "<answer>1</answer> or", r"\boxed{1 1}", reference="1")
    for answer in cut["answers"]:
        answer.update(ids=answer["ids"][:-1], stopped=False)
    assert shipped("numeric_answer", cut) == [0, 0, 1, 1, 0]


def test_tool_call_rewards_no_call_where_none_is_due():
    assert shipped("tool_call", group("Hello.", OSLO, reference="Hi.", tools=TOOLS)) == [1, 0]


@pytest.mark.parametrize(
    ("name", "facts", "message"),
    [
        ("exact_match", {"columns": {"label": "A"}}, "the row has nothing to compare with.*and has label"),
        ("exact_match", {"columns": {"answer": {"text": "A"}}}, "the reference is .*must be a text"),
        ("numeric_answer", {"columns": {"answer": r"\sqrt{2}"}}, "the reference .* gives no plain number"),
        ("tool_call", {}, "the row has nothing to compare with"),
        ("tool_call", {"context": "Q", "reference": "A"}, "tool calls are read in conversations"),
    ],
)
def test_a_row_that_cannot_be_judged_is_named(name, facts, message):
    with pytest.raises(WorkerError, match=f"^rows.jsonl:7: the reward {name}: {message}"):
        shipped(name, group("1", reference="1"), group("1", row=7, **facts))
