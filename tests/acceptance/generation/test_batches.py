"""Many answers at once: against transformers, against single prompts, against `eval`, and on every layout."""

import functools
import json
from pathlib import Path

import pytest
import torch
from pytest import approx

import gpus
import product
import reference
import tiny
from layouts import CP, EP, PP, TP

pytestmark = pytest.mark.usefixtures("warm_worker")

# Prompts lie on both sides of index_topk, and the answers to the short ones pass it. They outnumber the places, and
# the stop ids end some early, so prefills and decoding share steps.
LENGTHS = [3, 41, 9, 70, 1, 18, 16]
PLAIN = "--dtype float32 --threads 1 --max-new-tokens 24 --batch-size 4 --stop-id 7 --stop-id 8 --stop-id 9"
SAMPLED = "--temperature 1 --num-generations 2 --seed 5"
GPU = f"{gpus.CUDA} --micro-batch-tokens 32"


def prompts(seed: int = 0) -> list[dict]:
    return [{"input_ids": sample["input_ids"]} for sample in tiny.make_samples(seed, lengths=LENGTHS)]


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    return tiny.write_dataset(prompts(), tmp_path_factory.mktemp("prompts") / "prompts.jsonl")


@functools.cache
def answers(model: Path, dataset: Path, *options: object) -> list[dict]:
    output = product.run("generate --model", model, "--dataset", dataset, PLAIN, *options)
    return [json.loads(line) for line in output.splitlines()]


def whole(line: dict) -> tiny.Sample:
    return {"input_ids": line["prompt_ids"] + line["ids"]}


@torch.no_grad()
def distributions(peer: torch.nn.Module, line: dict, temperature: float = 1) -> torch.Tensor:
    """Transformers' log-probabilities of the whole vocabulary, before each token of the answer."""
    logits = peer(input_ids=torch.tensor([whole(line)["input_ids"]]), use_cache=False).logits[0]
    return (logits[len(line["prompt_ids"]) - 1 : -1] / temperature).log_softmax(-1)


def assert_all_agree(peer: torch.nn.Module, lines: list[dict], agree: list[bool]) -> None:
    """Rounding may turn a router's or an indexer's choice. That excuses one answer, if it does meet a near tie."""
    assert len(agree) == len(lines) > 0
    differing = [line for line, agrees in zip(lines, agree, strict=True) if not agrees]
    assert len(differing) <= 1, agree
    for line in differing:
        with pytest.raises(reference.NearTieError):
            reference.logprobs(peer, whole(line))


def has_logprobs(line: dict, expected: torch.Tensor) -> bool:
    return line["logprobs"] == approx(expected.tolist(), abs=2e-4)


def is_alike(line: dict, other: dict) -> bool:
    return line == other | {"logprobs": approx(other["logprobs"], abs=1e-4)}


def assert_as_transformers(peer: torch.nn.Module, lines: list[dict], temperature: float = 0) -> None:
    def agrees(line: dict) -> bool:
        expected = distributions(peer, line, temperature or 1)
        is_chosen_rightly = temperature > 0 or line["ids"] == expected.argmax(-1).tolist()
        return is_chosen_rightly and has_logprobs(line, expected[range(len(expected)), line["ids"]])

    assert_all_agree(peer, lines, list(map(agrees, lines)))


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_greedy_answers_are_those_of_transformers_and_of_single_prompts(model, dataset, family):
    peer, lines = reference.load(model(family)), answers(model(family), dataset)
    assert [line["prompt_ids"] for line in lines] == [row["input_ids"] for row in prompts()]
    assert any(len(line["prompt_ids"]) < tiny.DSA["index_topk"] < len(whole(line)["input_ids"]) for line in lines)
    assert_as_transformers(peer, lines)
    assert_all_agree(peer, lines, list(map(is_alike, lines, answers(model(family), dataset, "--batch-size 1"))))


# The prompts are cut into several prefills, and the answers outgrow their first rows of the KV cache.
@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_sampled_logprobs_are_those_of_eval(tmp_path, model, dataset, family):
    lines = answers(model(family), dataset, SAMPLED, "--micro-batch-tokens 13 --max-new-tokens 90")
    assert {line["finish_reason"] for line in lines} == {"stop", "length"}
    lines = [line for line in lines if line["ids"]]
    scored = product.logprobs(model(family), tiny.write_dataset(list(map(whole, lines)), tmp_path / "answers.jsonl"))
    agree = [has_logprobs(line, row[-len(line["ids"]) :]) for line, row in zip(lines, scored, strict=True)]
    assert_all_agree(reference.load(model(family)), lines, agree)


@pytest.mark.parametrize(
    ("family", "layout"),
    [
        ("glm_moe_dsa", "--nproc 3 --zero 3 --micro-batch-tokens 32"),
        ("glm_moe_dsa", f"--nproc 4 {TP} 2 {PP} 2 {EP} 2 --micro-batch-tokens 32"),
        ("glm_moe_dsa", f"--nproc 2 {CP} 2 {EP} 2"),
        ("glm_moe_dsa", "--kernels reference --attention expanded"),
        ("glm5_next", f"--nproc 2 {TP} 2 --sequence-parallel --micro-batch-tokens 32"),
        ("glm5_next", f"--nproc 4 {CP} 2 {PP} 2 {EP} 2"),
        ("granitemoehybrid", f"--nproc 4 {TP} 2 --batch-size 1"),
        ("glm_moe_dsa", f"{GPU} --nproc 2 {EP} 2 --offload base"),
        ("glm5_next", f"{GPU} --offload base"),
        ("granitemoehybrid", f"{GPU} --nproc 2 {PP} 2"),
    ],
)
def test_draws_are_the_same_on_every_layout(monkeypatch, model, dataset, family, layout):
    if not gpus.HAS_GPU or "--nproc" in layout:
        gpus.use_mock(monkeypatch)
    expected = answers(model(family), dataset, SAMPLED, "--device cpu")
    found = answers(model(family), dataset, SAMPLED, "--device cpu", layout)
    assert_all_agree(reference.load(model(family)), expected, list(map(is_alike, found, expected)))


@pytest.mark.parametrize("device", ["--device cpu", f"{GPU} --offload base"])
def test_an_adapter_on_an_fp8_base_samples_at_the_temperature(monkeypatch, tmp_path, glm, dataset, device):
    if not gpus.HAS_GPU:
        gpus.use_mock(monkeypatch)
    base = tiny.write_fp8(glm, tmp_path / "fp8", block=32)
    plain = tiny.write_weights(tmp_path / "plain", tiny.dequantize(tiny.read_weights(base), 32), tiny.read_config(glm))
    adapter = tiny.write_adapter(reference.load(glm), tmp_path / "adapter")
    lines = answers(base, dataset, "--temperature 0.7 --top-k 20 --adapter", adapter, device)
    peer = reference.adapted(plain, adapter)
    assert_as_transformers(peer, lines, temperature=0.7)
    ranks = [(-distributions(peer, line)).argsort().argsort()[range(len(line["ids"])), line["ids"]] for line in lines]
    assert 10 < torch.cat(ranks).max() < 20


# In bfloat16 a GPU runs its own kernels on the KV cache, and float32 never reaches most of them.
@pytest.mark.parametrize("family", ["glm_moe_dsa", "glm5_next", "llama"])
@pytest.mark.parametrize("device", ["--device cpu", GPU])
def test_bfloat16_answers_stay_near_transformers(monkeypatch, model, dataset, family, device):
    if not gpus.HAS_GPU:
        gpus.use_mock(monkeypatch)
    lines = answers(model(family), dataset, "--dtype bfloat16 --limit 3 --batch-size 2 --max-new-tokens 10", device)
    peer = reference.load(model(family))
    expected = torch.cat([distributions(peer, line)[range(len(line["ids"])), line["ids"]] for line in lines])
    found = torch.tensor([logprob for line in lines for logprob in line["logprobs"]])
    assert 0 < (found - expected).abs().median() < 0.06


def test_an_answer_depends_on_the_seed_and_its_index_and_not_on_its_neighbours(tmp_path, llama, dataset):
    rows = prompts(seed=1)
    rows[2] = rows[3] = prompts()[2]
    among_others = answers(llama, tiny.write_dataset(rows, tmp_path / "others.jsonl"), SAMPLED, "--num-generations 3")
    lines, reseeded = answers(llama, dataset, SAMPLED), answers(llama, dataset, SAMPLED, "--seed 6")
    assert [line["generation"] for line in lines] == [0, 1] * len(LENGTHS)
    assert [line["ids"] for line in among_others[6:8]] == [line["ids"] for line in lines[4:6]]
    to_one_prompt = [tuple(line["ids"]) for line in among_others[6:12] + reseeded[4:6]]
    assert len(set(to_one_prompt)) == len(to_one_prompt)


def test_a_stop_id_ends_an_answer_and_no_other(llama, dataset):
    free = answers(llama, dataset, SAMPLED)
    stop = max(free, key=lambda line: len(line["ids"]))["ids"][5]
    for line, before in zip(answers(llama, dataset, SAMPLED, "--stop-id", stop), free, strict=True):
        if stop in before["ids"]:
            assert (line["ids"], line["finish_reason"]) == (before["ids"][: before["ids"].index(stop)], "stop")
        else:
            assert is_alike(line, before)


@pytest.mark.parametrize(
    ("ids", "options", "cause"),
    [
        ([5, 256], "", "d.jsonl:2: the prompt has the id 256"),
        ([], "", "d.jsonl:2"),
        ([5], "--stop-id 256", "the stop token has the id 256"),
        ([5, -1], "--nproc 2", "d.jsonl:2: the prompt has the id -1"),
    ],
)
def test_bad_ids_are_named_before_anything_is_generated(tmp_path, llama, ids, options, cause):
    rows = tiny.write_dataset([{"input_ids": [3]}, {"input_ids": ids}], tmp_path / "d.jsonl")
    assert cause in product.error("generate --model", llama, "--dataset", rows, PLAIN, options)


def test_logits_that_are_not_finite_are_an_error(tmp_path, llama, dataset):
    broken = tiny.write_variant(llama, tmp_path / "broken", {"model.norm.weight": torch.full([96], torch.nan)})
    assert "logits are not finite" in product.error("generate --model", broken, "--dataset", dataset, PLAIN)
