"""What a user does, on models in their published precisions: train, stop, resume, evaluate, generate, export, and load
the results in transformers and PEFT.

GLOAM_JOURNEYS=FIRST-LAST chooses the seeds of the journeys that draw their options.
"""

import json
import os
import random
import re
import signal
import subprocess
import sys
from pathlib import Path

import huggingface_hub
import pytest
import torch
import transformers
from pytest import approx

import checks
import files
import launching
import product
import reference
import tiny

pytestmark = pytest.mark.usefixtures("warm_worker")

FIRST_SEED, LAST_SEED = map(int, os.environ.get("GLOAM_JOURNEYS", "0-2").split("-"))
FAMILIES = ["glm_moe_dsa", "glm5_next", "glm4_moe_lite"]
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION = "What is 3 and 4?"
CHOICES = [
    ["", "--tuner full", "--target-modules all-linear", "--target-modules all-linear,experts", "--lora-rank 1"],
    ["", "--optimizer muon", "--weight-decay 0.1 --warmup-ratio 0.1"],
    ["", "--recompute layer", "--micro-batch-tokens 48", "--attention absorbed"],
    ["", "", "--nproc 2", "--nproc 2 --tensor-parallel 2", "--nproc 2 --expert-parallel 2 --zero 3"],
    ["", "--eval-share 0.1", "--save-steps 5", "--template-args clear_thinking=false"],
]


def write_sums(file, count):
    pairs = [(f"What is {n % 13} and {n // 13}?", f"That makes {n % 13 + n // 13}.") for n in range(count)]
    rows = [[{"role": "user", "content": q}, {"role": "assistant", "content": a}] for q, a in pairs]
    return tiny.write_dataset([{"messages": row} for row in rows], file)


def write_published(work, family, precision):
    """Every expert and every key is taken, so that the noise of rounding turns no choice."""
    keys = {key: tiny.read_config(files.TINY_GLM)[key] for key in ("vocab_size", "eos_token_id")}
    keys |= {key: value for key, value in tiny.NO_CHOICE.items() if key in tiny.FAMILIES[family]}
    source = tiny.write_model(family, work / "float32", max_position_embeddings=64, **keys)
    files.add_example_tokenizer(source)
    product.run("export --model", source, "--output-dir", work / "base", "--save-dtype", precision)
    return work / "base"


def train_with_a_stop(work, *words):
    with launching.start(work, [product.command(*words)]) as run:
        launching.wait_for(lambda: product.steps(work / "run") or run.processes[0].poll() is not None, "a step")
        run.processes[0].send_signal(signal.SIGTERM)
        assert run.statuses() == [product.STOPPED], run.log.read_text()
    assert not (work / "run/final").exists()
    product.run(*words, "--resume")
    return work / "run/final"


def widened(folder, work):
    """transformers reads FP8 only on a GPU."""
    config = tiny.read_config(folder)
    if config.pop("quantization_config", None) is None:
        return folder
    return tiny.write_weights(work, tiny.dequantize(tiny.read_weights(folder)), config)


@torch.no_grad()
def loss_in(model, samples):
    def terms(sample):
        logits = model(input_ids=torch.tensor([sample["input_ids"]]), use_cache=False).logits[0, :-1]
        labels = torch.tensor(sample["labels"][1:])
        return torch.nn.functional.cross_entropy(logits, labels, reduction="none")[labels != -100]

    return torch.cat([terms(sample) for sample in samples]).mean().item()


def travel(work, base, rows, options=""):
    dataset, trial = write_sums(work / "sums.jsonl", rows), write_sums(work / "trial.jsonl", 8)
    training = "train --model", base, "--dataset", dataset, options, "--output-dir"
    final = train_with_a_stop(work, *training, work / "run")
    product.run(*training, work / "unbroken")
    checks.assert_same_bits(final, work / "unbroken/final")

    is_adapter = (final / "adapter_config.json").exists()
    tuned = ("--model", base, "--adapter", final) if is_adapter else ("--model", final)
    product.run("export", *tuned, "--output-dir", work / "exported")
    models = ("--model", base), tuned, ("--model", work / "exported")
    before, after, exported = (product.report("eval --dataset", trial, *model)["loss"] for model in models)
    assert after < before
    assert exported == approx(after, abs=0.2 * (before - after))

    samples = product.preview(base, trial)
    exported_model = reference.load(widened(work / "exported", work / "exported-widened"))
    assert loss_in(exported_model, samples) == approx(exported, abs=1e-3)
    if is_adapter:
        adapted = reference.adapted(widened(base, work / "base-widened"), final)
        assert loss_in(adapted, samples) == approx(after, abs=1e-3)

    answer = product.report("generate --prompt", product.Word(QUESTION), *tuned)
    tokenizer = transformers.AutoTokenizer.from_pretrained(work / "exported")
    asked = [{"role": "user", "content": QUESTION}]
    prompt = tokenizer.apply_chat_template(asked, add_generation_prompt=True, return_dict=False)
    row = json.dumps({"messages": [*asked, {"role": "assistant", "content": "Seven."}]})
    (work / "one.jsonl").write_text(row)
    [taught] = product.preview(base, work / "one.jsonl")
    assert answer["prompt_ids"] == prompt == taught["input_ids"][: len(prompt)]
    assert taught["labels"][len(prompt)] != -100
    return answer


@pytest.mark.parametrize(("family", "precision"), [("glm_moe_dsa", "fp8"), ("glm5_next", "bfloat16")])
def test_tiny_glm_completes_the_journey_with_no_options(tmp_path, family, precision):
    base = write_published(tmp_path, family, precision)
    travel(tmp_path, base, rows=160)


@pytest.mark.parametrize("seed", range(FIRST_SEED, LAST_SEED + 1))
def test_tiny_glm_completes_the_journey_with_drawn_options(tmp_path, seed):
    draw = random.Random(seed)
    base = write_published(tmp_path, draw.choice(FAMILIES), draw.choice(["bfloat16", "fp8"]))
    travel(tmp_path, base, rows=160, options=" ".join(map(draw.choice, CHOICES)))


@pytest.fixture
def smollm2():
    """At the commit that its config is served from, since a mirror may have no listing of the latest."""
    try:
        config = Path(huggingface_hub.hf_hub_download(SMOLLM2, "config.json"))
    except OSError as error:
        pytest.skip(f"{SMOLLM2} is not to be had: {error}")
    patterns = ["*.json", "*.txt", "model.safetensors"]
    return Path(huggingface_hub.snapshot_download(SMOLLM2, revision=config.parent.name, allow_patterns=patterns))


@pytest.mark.slow
def test_smollm2_completes_the_journey_with_no_options(tmp_path, smollm2):
    assert travel(tmp_path, smollm2, rows=64)["finish_reason"] == "stop"


@pytest.mark.slow
@pytest.mark.parametrize("tuner", ["full", "lora"])
def test_smollm2_keeps_its_fall_in_loss_in_bfloat16(tmp_path, smollm2, tuner):
    inputs = "--model", smollm2, "--dataset", (dataset := write_sums(tmp_path / "sums.jsonl", 64))
    product.run("train --save-steps 8 --tuner", tuner, *inputs, "--output-dir", run := tmp_path / "run")
    exact, saved = ("--model", run / "checkpoint-8"), ("--model", run / "final")
    if tuner == "lora":
        exact, saved = ("--model", smollm2, "--adapter", run / "final"), ("--model", tmp_path / "merged")
        product.run("export", *exact, "--output-dir", saved[1])
    before, best, found = (product.report("eval --dataset", dataset, *m)["loss"] for m in (inputs[:2], exact, saved))
    print(f"{tuner}: {before:.4f} falls to {best:.4f} in float32, and to {found:.4f} as saved")
    assert before - found >= 0.98 * (before - best) > 0


@pytest.mark.slow
def test_the_example_with_its_own_loss_makes_smollm2_brief(tmp_path, smollm2):
    command = [sys.executable, files.REPO / "examples/own_loss.py", smollm2, tmp_path / "brief"]
    output = subprocess.check_output(command, env=os.environ | {"PYTHONPATH": str(files.REPO / "python")}, text=True)
    first, *_, last = map(float, re.findall(r"([\d.]+) tokens an answer", output))
    assert last < 0.7 * first
    answer = product.report(
        "generate --model", smollm2, "--adapter", tmp_path / "brief", "--prompt", product.Word("What is the gloaming?")
    )
    assert output.endswith(f"{answer['text']}\n")
