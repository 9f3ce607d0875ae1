"""With no option, a command gives the right result, or refuses and names the cause. A warning is neither."""

import json
import os
import signal
import subprocess
import time

import pytest
import torch

import chats
import product
import tiny
from chats import ANSWER, CALL, QUESTION, THOUGHT, say, taught

pytestmark = pytest.mark.usefixtures("warm_worker")


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOAM_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def output_of(work, *words, or_refuses_naming):
    """None, if the command refuses with one of those causes. A warning or a path that holds the word does not count."""
    result = product.attempt(*words)
    if result.returncode == 0:
        return result.stdout
    said = [line.replace(str(work), "") for line in result.stderr.splitlines() if "warning:" not in line]
    assert result.returncode in (1, 2) and any(cause in "".join(said) for cause in or_refuses_naming), result.stderr
    return None


def preview(work, source, row, or_refuses_naming):
    file = tiny.write_dataset([row], work / "rows.jsonl")
    lines = output_of(work, "preview --json --model", source, "--dataset", file, or_refuses_naming=or_refuses_naming)
    assert lines != "", "the row was dropped"
    return [json.loads(line) for line in (lines or "").splitlines()]


def training(source, dataset, work, *options):
    return "train --model", source, "--dataset", dataset, "--output-dir", work / "run", *options


# What is taught


@pytest.mark.parametrize("layout", ["text", "messages"])
def test_the_end_of_a_long_sample_is_taught(tmp_path, chat, layout):
    source, tokenizer = chat
    text = "Dusk fell. " * 700 + ANSWER
    row = {"text": text} if layout == "text" else {"messages": [say("user", QUESTION), say("assistant", text)]}
    if samples := preview(tmp_path, source, row, or_refuses_naming=["--max-length"]):
        learned = len("".join(taught(tokenizer, sample) for sample in samples))
        assert learned >= len(text)


def test_an_answer_is_not_taught_without_its_reasoning(tmp_path, chat):
    source, tokenizer = chat
    messages = [
        say("user", QUESTION),
        say("assistant", ANSWER, reasoning_content=THOUGHT),
        say("user", "And low water?"),
        say("assistant", "At noon.", reasoning_content="Six hours on."),
    ]
    for sample in preview(tmp_path, source, {"messages": messages}, or_refuses_naming=["reasoning"]):
        learned = taught(tokenizer, sample)
        assert THOUGHT in learned or ANSWER not in learned


def test_a_passage_under_an_unknown_key_is_not_dropped(tmp_path, chat):
    """The layout of databricks-dolly-15k. Without the passage, the answer is taught as a guess."""
    source, tokenizer = chat
    row = {"instruction": QUESTION, "context": "High water is at 06:10.", "response": ANSWER}
    for sample in preview(tmp_path, source, row, or_refuses_naming=["context"]):
        assert row["context"] in tokenizer.decode(sample["input_ids"])


def test_an_answer_that_spells_a_role_marker_is_not_taught_to_stop_there(tmp_path, chat):
    source, tokenizer = chat
    row = {"messages": [say("user", "How does a turn start?"), say("assistant", "With <|user|> and then the text.")]}
    for sample in preview(tmp_path, source, row, or_refuses_naming=["<|user|>"]):
        stops = sample["labels"].count(tokenizer.convert_tokens_to_ids("<|user|>"))
        assert stops == 1


def test_a_tool_call_is_taught_with_an_end(tmp_path):
    """DeepSeek-V3's template writes no end token after a single call."""
    end = "<｜end▁of▁sentence｜>"
    tokenizer = chats.make_tokenizer(chats.read_template("DeepSeek-V3"))
    tokenizer.add_special_tokens({"eos_token": end, "additional_special_tokens": ["<｜User｜>", "<｜Assistant｜>"]})
    source = tiny.write_model(
        "deepseek_v3", tmp_path / "m", vocab_size=len(tokenizer), eos_token_id=tokenizer.eos_token_id
    )
    tokenizer.save_pretrained(source)
    row = {
        "messages": [say("user", QUESTION), say("assistant", "", tool_calls=[{"type": "function", "function": CALL}])]
    }
    for sample in preview(tmp_path, source, row, or_refuses_naming=["end token", "template"]):
        assert taught(tokenizer, sample).endswith(end)


# What is saved


def share_kept(before, exact, saved):
    """How much of the change to the bfloat16 matrices is in the saved ones. Rounding with no bias keeps all of it."""
    names = [name for name, tensor in tiny.read_weights(before).items() if tensor.dtype == torch.bfloat16]
    start, wanted, found = (
        torch.cat([weights[name].double().flatten() for name in names])
        for weights in map(tiny.read_weights, (before, exact, saved))
    )
    return ((found - start) @ (wanted - start) / (wanted - start).square().sum()).item()


def test_full_tuning_is_not_rounded_away_at_the_end(tmp_path, model, dataset):
    base = tiny.as_published(model("llama"), tmp_path / "base", "bfloat16")
    options = "--tuner full --max-steps 10"
    product.run(*training(base, dataset, tmp_path / "exact", options, "--save-dtype float32"))
    if output_of(tmp_path, *training(base, dataset, tmp_path, options), or_refuses_naming=["--save-dtype"]) is not None:
        kept = share_kept(base, tmp_path / "exact/run/final", tmp_path / "run/final")
        assert kept > 0.9


def test_a_merge_does_not_round_the_adapter_away(tmp_path, model, dataset):
    """As GLM-5.3-Flash is published: FP8, with its linear attention in bfloat16."""
    base = tmp_path / "base"
    product.run("export --save-dtype fp8 --model", model("glm5_next"), "--output-dir", base)
    product.run(*training(base, dataset, tmp_path, "--max-steps 2"))
    merge = "export --model", base, "--adapter", tmp_path / "run/final", "--output-dir"
    product.run(*merge, tmp_path / "exact", "--save-dtype float32")
    if output_of(tmp_path, *merge, tmp_path / "merged", or_refuses_naming=["--save-dtype"]) is not None:
        kept = share_kept(base, tmp_path / "exact", tmp_path / "merged")
        assert kept > 0.9


def test_an_adapter_keeps_the_index_pattern_it_was_trained_with(tmp_path, glm, dataset):
    pattern = "--index-pattern", "F" + "S" * (tiny.read_config(glm)["num_hidden_layers"] - 1)
    adapter = "--adapter", tmp_path / "run/final"
    for words in training(glm, dataset, tmp_path, *pattern), ("eval --model", glm, "--dataset", dataset, *adapter):
        if output_of(tmp_path, *words, or_refuses_naming=["pattern"]) is None:
            return
    torch.testing.assert_close(
        product.logprobs(glm, dataset, *adapter), product.logprobs(glm, dataset, *adapter, *pattern)
    )


# What servers make of it


@pytest.mark.parametrize("family", ["glm_moe_dsa", "glm5_next"])
def test_vllm_applies_all_of_a_new_adapter(tmp_path, model, dataset, family):
    """It loads factors on these modules, and computes without them."""
    product.run(*training(model(family), dataset, tmp_path))
    ignored = {
        module
        for name in tiny.read_weights(tmp_path / "run/final")
        for module in ("kv_b_proj", "forget_gate")
        if module in name
    }
    assert not ignored


def test_sglang_can_stack_the_experts_of_a_merged_model(tmp_path, glm, dataset):
    """It puts the shared expert among the routed ones, so they need one precision."""
    base = tiny.as_published(glm, tmp_path / "base", "fp8")
    product.run(*training(base, dataset, tmp_path))
    if (
        output_of(
            tmp_path,
            "export --model",
            base,
            "--adapter",
            tmp_path / "run/final",
            "--output-dir",
            tmp_path / "merged",
            or_refuses_naming=["--save-dtype", "shared"],
        )
        is not None
    ):
        weights = tiny.read_weights(tmp_path / "merged")
        routed, shared = (
            weights[f"model.layers.1.mlp.{part}.up_proj.weight"] for part in ("experts.0", "shared_experts")
        )
        assert shared.dtype == routed.dtype


@pytest.mark.parametrize("for_vllm", ["absent", "different"])
def test_vllm_reads_the_index_pattern_that_was_exported(tmp_path, glm, for_vllm):
    """It does not read indexer_types, and with no other key runs an indexer in every layer."""
    config = tiny.read_config(glm)
    every_layer = "F" * config["num_hidden_layers"]
    config["index_topk_pattern"] = None if for_vllm == "absent" else every_layer
    source = tiny.write_weights(tmp_path / "m", tiny.read_weights(glm), config)
    if (
        output_of(
            tmp_path,
            "export --model",
            source,
            "--output-dir",
            tmp_path / "out",
            or_refuses_naming=["index_topk_pattern"],
        )
        is not None
    ):
        saved = tiny.read_config(tmp_path / "out")
        pattern = "".join(kind[0].upper() for kind in saved["indexer_types"])
        assert (saved.get("index_topk_pattern") or every_layer) == pattern


def test_an_answer_is_not_cut_while_the_model_has_room(tmp_path, chat):
    source, tokenizer = chat
    weights, config = tiny.read_weights(source), tiny.read_config(source)
    weights["lm_head.weight"][config["eos_token_id"]] = 0  # Now it never stops by itself.
    tokenizer.save_pretrained(tiny.write_weights(tmp_path / "m", weights, config | {"max_position_embeddings": 400}))
    answer = json.loads(product.run("generate --json --prompt Hi --model", tmp_path / "m"))
    tokens = len(answer["prompt_ids"]) + len(answer["ids"])
    assert tokens >= 399


# Work that is lost, and data that others can read


def is_saved(output):
    return any(output.glob("[!.]*/*.safetensors"))


def test_a_run_outlives_its_terminal_or_saves(tmp_path, glm, dataset):
    with subprocess.Popen(
        product.command(*training(glm, dataset, tmp_path, "--max-steps 100")),
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        preexec_fn=lambda: signal.signal(signal.SIGHUP, signal.SIG_DFL),  # noqa: PLW1509
    ) as process:
        while len(product.steps(tmp_path / "run")) < 5:
            assert process.poll() is None, "the run ended before its fifth step"
            time.sleep(0.002)
        process.send_signal(signal.SIGHUP)
    assert is_saved(tmp_path / "run")


def test_a_run_that_gives_up_saves_its_good_steps(tmp_path, glm):
    weights = tiny.read_weights(glm)
    weights["model.embed_tokens.weight"][9] = torch.nan
    source = tiny.write_weights(tmp_path / "m", weights, tiny.read_config(glm))
    rows = tiny.write_dataset([{"input_ids": [5, 6, 7]}] * 5 + [{"input_ids": [5, 9, 7]}] * 20, tmp_path / "rows.jsonl")
    product.attempt(*training(source, rows, tmp_path, "--no-shuffle --batch-size 1"))
    steps = len(product.steps(tmp_path / "run"))
    assert steps == 0 or is_saved(tmp_path / "run")


def test_the_tokens_of_a_private_dataset_stay_private(tmp_path, chat, own_cache):
    rows = tiny.write_dataset([{"text": ANSWER}], tmp_path / "rows.jsonl")
    rows.chmod(0o600)
    subprocess.run(
        product.command("prepare --model", chat[0], "--dataset", rows),
        preexec_fn=lambda: os.umask(0o022),
        timeout=product.TIMEOUT,
        check=True,
    )
    for file in (path for path in own_cache.rglob("*") if path.is_file() and path.stat().st_size):
        reachable = all(folder.stat().st_mode & 0o011 for folder in file.parents if folder.is_relative_to(own_cache))
        is_open_to_others = reachable and file.stat().st_mode & 0o044
        assert not is_open_to_others, file.name
