"""Prompts, the ids that stop a generation, and decoding."""

import json

import pytest
import transformers

from worker_helpers import ask


@pytest.mark.parametrize(("thinking", "ending"), [(None, "<think>"), (True, "<think>"), (False, "<think></think>")])
def test_a_chat_prompt(glm, thinking, ending):
    ids = glm.prompt("Q", system="S", thinking=thinking).result["ids"]
    assert glm.decode(ids) == f"[gMASK]<sop><|system|>S<|user|>Q<|assistant|>{ending}"


@pytest.mark.parametrize("chat", [True, False])
def test_the_opening_token_comes_once(llama, chat):
    assert llama.decode(llama.prompt("Q", chat=chat).result["ids"]).count("<|begin_of_text|>") == 1


def test_glm_stops_at_its_role_tokens_even_if_no_config_names_them(make_model, glm):
    model = make_model((glm.folder / "chat_template.jinja").read_text(), eos="<|endoftext|>")
    assert model.decode(model.prompt("Q").result["stop_ids"]) == "<|endoftext|><|user|><|observation|>"


def test_every_end_id_stops(llama):
    own = transformers.AutoTokenizer.from_pretrained(llama.folder).eos_token_id
    (llama.folder / "config.json").write_text(json.dumps({"model_type": "llama", "eos_token_id": [0, own]}))
    (llama.folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [2, 1, own]}))
    stop_ids = llama.prompt("Q").result["stop_ids"]
    assert stop_ids[:3] == [0, 1, 2]
    assert llama.decode(stop_ids[3:]) == "<|eot_id|><|end_of_text|>"


def test_a_model_without_a_template_needs_no_chat(make_model):
    model = make_model(None)
    assert "--no-chat" in model.prompt("Q").error
    assert model.decode(model.prompt("Q", chat=False).result["ids"]) == "Q"


def test_options_that_would_do_nothing_are_refused(chatml):
    assert "cannot turn thinking on or off" in chatml.prompt("Q", thinking=True).error
    assert "cannot turn thinking on or off" in chatml.prompt("Q", thinking=False).error
    assert "need the chat template" in chatml.prompt("Q", chat=False, system="S").error
    assert "need the chat template" in chatml.prompt("Q", chat=False, thinking=False).error
    assert "no tokens" in chatml.prompt("", chat=False).error


def test_a_system_prompt_that_the_template_drops(make_model):
    model = make_model("{{ messages[-1].content }}")
    assert model.prompt("Q", system="S").error.startswith("the system prompt: ")


def test_decoding_keeps_special_tokens_and_spaces(glm):
    text = "<|user|> dusk , isn 't it ?"
    ids = glm.prompt(text, chat=False).result["ids"]
    assert ask(op="decode", model=str(glm.folder), ids=[ids, []]).result == {"texts": [text, ""]}
