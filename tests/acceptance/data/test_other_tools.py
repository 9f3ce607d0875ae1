"""Data, adapters and checkpoints as other trainers write them. Each is an example of a kind."""

import json

import pytest
import torch
import transformers

import chats
import checks
import product
import reference
import tiny
from chats import (
    ANSWER,
    CALL,
    CHATML,
    QUESTION,
    RESULT,
    THOUGHT,
    TIDES,
    TOOLS,
    agent_trace,
    base_model,
    preview,
    say,
    taught,
    tuned_with_chatml,
)

pytestmark = pytest.mark.usefixtures("warm_worker")


def assert_rendered(tokenizer, sample, messages, tools=None):
    closing = "<|observation|>" if "tool_calls" in messages[-1] else "<|user|>"
    text = tokenizer.apply_chat_template(messages, tools=tools, tokenize=False) + closing
    assert tokenizer.decode(sample["input_ids"]) == text
    assert sample["input_ids"] == tokenizer.encode(text, add_special_tokens=False)
    labelled = taught(tokenizer, sample)
    assert all((m["content"] in labelled) == (m["role"] == "assistant") for m in messages if m["content"]), labelled


@pytest.mark.parametrize("key", ["assistant_masks", "completion_mask"])
def test_a_mask_in_place_of_labels_is_honoured_or_refused(tmp_path, glm, key):
    row = {"input_ids": [11, 12, 13, 14, 15], key: [0, 0, 0, 1, 1]}
    for sample in preview(tmp_path, glm, [row], or_refuses_naming=[key]):
        assert sample["labels"][1:] == [-100, -100, 14, 15]


def test_a_base_model_taught_to_chat_stops_elsewhere_too(tmp_path):
    source, _ = base_model(tmp_path / "m")
    final = tuned_with_chatml(tmp_path, source, "--tuner full --learning-rate 0.003 --max-steps 40")
    tokenizer = transformers.AutoTokenizer.from_pretrained(final)
    prompt = tokenizer.apply_chat_template([say("user", QUESTION)], add_generation_prompt=True, return_tensors="pt")
    ids = reference.load(final).generate(**prompt, max_new_tokens=30, do_sample=False)[
        0, prompt["input_ids"].shape[1] :
    ]
    assert tokenizer.decode(ids) == ANSWER + "<|im_end|>"


@pytest.mark.parametrize("use", ["export", "generate"])
def test_an_adapter_keeps_the_template_it_was_trained_with(tmp_path, use):
    source, tokenizer = base_model(tmp_path / "m", chats.read_template("tiny-glm"))
    final = tuned_with_chatml(tmp_path, source)
    assert (final / "chat_template.jinja").read_text() == CHATML
    if use == "export":
        product.run("export --model", source, "--adapter", final, "--output-dir", tmp_path / "merged")
        merged = transformers.AutoTokenizer.from_pretrained(tmp_path / "merged")
        found = merged.apply_chat_template([say("user", "Hi")], add_generation_prompt=True, tokenize=False)
    else:
        line = product.run("generate --json --max-new-tokens 1 --prompt Hi --model", source, "--adapter", final)
        found = tokenizer.decode(json.loads(line)["prompt_ids"])
    assert found == "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n"


@pytest.mark.parametrize("family", ["glm_moe_dsa", "glm5_next"])
def test_a_checkpoint_under_transformers_names_in_memory_gives_its_logprobs(tmp_path, model, family):
    reference.load(model(family)).save_pretrained(tmp_path / "m", save_original_format=False)
    assert any(name.endswith("experts.gate_up_proj") for name in tiny.read_weights(tmp_path / "m"))
    truth = reference.load(tmp_path / "m")
    torch.testing.assert_close(truth.state_dict(), reference.load(model(family)).state_dict(), atol=0, rtol=0)
    checks.logprobs_match(tmp_path, tmp_path / "m", truth)


def sharegpt(call):
    turns = [("human", QUESTION), ("function_call", call), ("observation", RESULT), ("gpt", ANSWER)]
    return {"conversations": [{"from": role, "value": text} for role, text in turns], "tools": json.dumps([TIDES])}


def test_reasoning_before_the_call_in_a_function_call_turn_is_kept(tmp_path, chat):
    source, tokenizer = chat
    [sample] = preview(tmp_path, source, [sharegpt(f"<think>{THOUGHT}</think>{json.dumps(CALL)}")])
    assert_rendered(tokenizer, sample, agent_trace(reasoning_content=THOUGHT), TOOLS)


def parts(**typed):
    return [{"type": kind, "value": value} for kind, value in typed.items()]


def test_typed_parts_with_a_loss_weight_render_as_plain_messages(tmp_path, chat):
    source, tokenizer = chat
    messages = [
        say("user", parts(text=QUESTION), loss_weight=0.0),
        say("assistant", parts(text=ANSWER), loss_weight=1.0),
    ]
    [sample] = preview(tmp_path, source, [{"messages": messages}])
    assert_rendered(tokenizer, sample, [say("user", QUESTION), say("assistant", ANSWER)])


def test_typed_parts_with_reasoning_and_calls_render_as_plain_messages(tmp_path, chat):
    source, tokenizer = chat
    messages = [
        say("user", parts(text=QUESTION)),
        say("assistant", parts(reasoning=THOUGHT, tool_call=json.dumps(CALL))),
        say("tool", parts(text=RESULT)),
        say("assistant", parts(text=ANSWER)),
    ]
    [sample] = preview(tmp_path, source, [{"messages": messages, "tools": json.dumps(TOOLS)}])
    assert_rendered(tokenizer, sample, agent_trace(reasoning_content=THOUGHT), TOOLS)


def test_typed_parts_for_a_call_and_its_result_render_as_plain_messages(tmp_path, chat):
    source, tokenizer = chat
    use = {"type": "tool_use", "id": "c1", "name": CALL["name"], "input": CALL["arguments"]}
    result = {"type": "tool_result", "tool_use_id": "c1", "content": RESULT}
    messages = [say("user", QUESTION), say("assistant", [use]), say("user", [result]), say("assistant", ANSWER)]
    [sample] = preview(tmp_path, source, [{"messages": messages}])
    assert_rendered(tokenizer, sample, agent_trace())


def test_an_answer_marked_as_bad_is_not_taught(tmp_path, chat):
    source, tokenizer = chat
    rows = [
        {"messages": [say("user", QUESTION), say("assistant", text)], "label": good}
        for text, good in [(ANSWER, True), ("Ask somebody else.", False)]
    ]
    for sample in preview(tmp_path, source, rows, or_refuses_naming=['"label"']):
        assert "somebody" not in taught(tokenizer, sample)


def test_a_part_of_an_answer_that_is_switched_off_is_not_taught(tmp_path, chat):
    source, tokenizer = chat
    answer = [
        {"type": "text", "text": "At noon.", "train": False},
        {"type": "text", "text": " No, at six.", "train": True},
    ]
    row = {"messages": [say("user", QUESTION), say("assistant", answer)]}
    for sample in preview(tmp_path, source, [row], or_refuses_naming=['"train"']):
        assert taught(tokenizer, sample) == " No, at six.<|user|>"
