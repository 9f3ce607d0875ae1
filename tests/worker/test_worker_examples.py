"""The sample model and conversations fit each other and transformers."""

import json

import transformers

from worker_helpers import CONVERSATIONS, TINY_GLM


def test_the_config_matches_the_tokenizer():
    config = transformers.AutoConfig.from_pretrained(TINY_GLM)
    tokenizer = transformers.AutoTokenizer.from_pretrained(TINY_GLM)
    assert config.model_type == "glm_moe_dsa"
    assert config.vocab_size == len(tokenizer)
    assert tokenizer.convert_ids_to_tokens(config.eos_token_id) == ["<|endoftext|>", "<|user|>", "<|observation|>"]


def test_the_conversations_get_the_tokens_of_transformers_and_no_notes(glm):
    tokenizer = transformers.AutoTokenizer.from_pretrained(TINY_GLM)
    answer = glm.tokenize_bytes(CONVERSATIONS.read_bytes())
    assert answer.notes == []
    for row, line in zip(answer.rows, CONVERSATIONS.read_text().splitlines(), strict=True):
        source = json.loads(line)
        expected = tokenizer.apply_chat_template(source["messages"], tools=source.get("tools"), return_dict=False)
        assert row["input_ids"] == [*expected, tokenizer.convert_tokens_to_ids("<|user|>")]


def test_the_first_answer_is_taught_right_after_its_prompt_with_thinking_off(glm):
    first = glm.tokenize_bytes(CONVERSATIONS.read_bytes()).rows[0]
    prompt = glm.prompt("What is the gloaming?", thinking=False).result["ids"]
    assert first["input_ids"] == prompt + [label for label in first["labels"] if label != -100]
