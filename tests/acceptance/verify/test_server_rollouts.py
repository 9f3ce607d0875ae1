"""The worker's requests for a sampler or a teacher at a server."""

import json
import shutil

import pytest
import torch
from pytest import approx

import reference
import tiny
from gloam_worker import protocol, servers
from gloam_worker.errors import WorkerError
from gloam_worker.remote_model import remote_model
from stand_in import BASE, StandIn, serving

PROMPTS = [[5, 6, 7], [9, 8]]
DRAW = dict(
    prompts=PROMPTS, answers_per_prompt=3, max_new_tokens=[6] * len(PROMPTS), temperature=1, stop_ids=[], seed=2**64 - 1
)

both_kinds = pytest.mark.parametrize("kind", ["vllm", "sglang"])


@pytest.fixture(autouse=True)
def fresh_worker():
    """A later stand-in may get the port of an earlier one."""
    remote_model.cache_clear()


@pytest.fixture
def adapter(tmp_path, llama):
    return tiny.write_adapter(reference.load(llama), tmp_path / "adapter")


def ask(op, url=None, timeout=60, **fields):
    request = dict(op=op, **fields, **(dict(url=url, timeout=timeout) if url else {}))
    *_, last = protocol.answer(json.dumps(request, default=str).encode())
    if "error" in last:
        raise WorkerError(last["error"])
    return last["result"]


def logprobs(model, ids, temperature=1):
    with torch.no_grad():
        logits = model(input_ids=torch.tensor([ids])).logits[0, :-1] / temperature
    return logits.log_softmax(-1)[range(len(ids) - 1), ids[1:]].tolist()


@both_kinds
def test_answers_come_in_order_from_the_adapter_at_the_temperature(kind, llama, adapter):
    stops = list(range(0, tiny.read_config(llama)["vocab_size"], 4))
    wanted = DRAW | dict(adapter=adapter, temperature=0.7, stop_ids=stops)
    with serving(StandIn(kind, llama, tempers=True)) as url:
        answers = ask("draw", url, **wanted)["answers"]
        assert ask("draw", url, **wanted)["answers"] == answers
        assert ask("draw", url, **wanted | {"seed": 1})["answers"] != answers
    assert len({tuple(answer["ids"]) for answer in answers[:3]}) == 3
    assert any(len(answer["ids"]) < 6 and answer["ids"][-1] in stops for answer in answers)
    model = reference.adapted(llama, adapter)
    for prompt, answer in zip([prompt for prompt in PROMPTS for _ in range(3)], answers, strict=True):
        assert answer["logprobs"] == approx(logprobs(model, prompt + answer["ids"], 0.7)[len(prompt) - 1 :], abs=1e-4)


@both_kinds
def test_each_draw_loads_anew_and_scoring_reuses_that(kind, llama, adapter):
    with serving(server := StandIn(kind, llama)) as url:
        for _ in range(2):
            ask("draw", url, **DRAW, adapter=adapter)
        adapted, base = (ask("score", url, adapter=each, sequences=PROMPTS)["logprobs"] for each in (adapter, None))
        _, (latest, folder) = server.loads
        assert (list(server.adapters), folder) == ([latest], str(adapter))
        ask("close_server", url)
    assert not server.adapters
    assert adapted == [approx(logprobs(reference.adapted(llama, adapter), ids), abs=1e-4) for ids in PROMPTS]
    assert base == [approx(logprobs(reference.load(llama), ids), abs=1e-4) for ids in PROMPTS]


def test_an_ignored_adapter_shows_in_the_scores(llama, adapter):
    with serving(StandIn("vllm", llama, ignores_adapters=True)) as url:
        adapted, base = (ask("score", url, adapter=each, sequences=PROMPTS) for each in (adapter, None))
    assert adapted == base


@pytest.mark.parametrize(
    ("kind", "name", "remedy"), [("vllm", "vLLM", "processed_logprobs"), ("sglang", "SGLang", "ORIGINAL_LOGPROB")]
)
def test_a_temperature_needs_tempered_logprobs(llama, kind, name, remedy):
    with serving(server := StandIn(kind, llama, tempers=False)) as url:
        assert ask("open_server", url, temperature=1) == {"server": name, "model": BASE}
        with pytest.raises(WorkerError, match=f"before the temperature.*{remedy}"):
            ask("open_server", url, temperature=0.99)
        server.tempers = True
        ask("open_server", url, temperature=0.99)


def test_a_server_that_cannot_load_is_told_how(llama, adapter):
    with serving(StandIn("vllm", llama, allows_loading=False)) as url, pytest.raises(WorkerError) as raised:
        ask("draw", url, **DRAW, adapter=adapter)
    assert "--enable-lora" in str(raised.value) and "--served-adapter" not in str(raised.value)


def test_a_dead_server_is_named_and_asked_no_more(monkeypatch, llama, adapter):
    monkeypatch.setattr(servers, "ANSWERS_AT_ONCE", 1)
    with serving(server := StandIn("sglang", llama, dies_after=3)) as url:
        with pytest.raises(WorkerError, match=f"^{url}/generate: .*check that the server is running"):
            ask("draw", url, **DRAW, adapter=adapter)
        assert len(server.routes) == 3 + 4  # One request, and its repeats.


def test_a_server_that_hangs_is_named(llama):
    with serving(server := StandIn("vllm", llama)) as url:
        ask("open_server", url, 0.5, temperature=1)
        server.mishaps = [None] * 24
        with pytest.raises(WorkerError, match=r"no reply within 0\.5 seconds"):
            ask("draw", url, 0.5, **DRAW, adapter=None)


@pytest.fixture
def swapped(tmp_path, chat_model):
    """The chat model, with the ids of two tokens exchanged."""
    folder = shutil.copytree(chat_model, tmp_path / "swapped")
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    vocabulary = tokenizer["model"]["vocab"]
    vocabulary["a"], vocabulary["b"] = vocabulary["b"], vocabulary["a"]
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    return folder


def test_a_teacher_in_a_folder_needs_the_same_tokens(chat_model, swapped, llama, glm):
    assert ask("same_vocabulary", model=chat_model, teacher=chat_model) == {}
    assert ask("same_vocabulary", model=glm, teacher=llama) == {}
    with pytest.raises(WorkerError, match=r"token \d+ is 'b' there, and 'a' in the model"):
        ask("same_vocabulary", model=chat_model, teacher=swapped)
    with pytest.raises(WorkerError, match=f"{llama} has no tokenizer"):
        ask("same_vocabulary", model=chat_model, teacher=llama)


@both_kinds
def test_a_teacher_at_a_server_needs_the_same_tokens(kind, chat_model, swapped, llama):
    with serving(StandIn(kind, chat_model)) as url:
        assert ask("same_vocabulary", url, model=chat_model) == {}
        assert ask("same_vocabulary", url, model=llama) == {}
        with pytest.raises(WorkerError, match=r"token \d+ is 'a' there, and 'b' in the model"):
            ask("same_vocabulary", url, model=swapped)
