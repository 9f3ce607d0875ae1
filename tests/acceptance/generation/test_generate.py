"""`gloam generate`, against transformers' greedy decoding."""

import json
import shutil

import pytest
import torch
import transformers

import files
import product
import reference
import tiny

pytestmark = pytest.mark.usefixtures("warm_worker")

TOKENS = 24
PROMPTS = [
    f"{opening} What is the gloaming, and why is the sky red then?"
    for opening in ("Hi!", "Say.", "Well?", "So:", "Now.", "Ah.")
]


@pytest.fixture(scope="module")
def tokenizer():
    return transformers.AutoTokenizer.from_pretrained(files.TINY_GLM)


@pytest.fixture(scope="module")
def chat_llama(tmp_path_factory, chat_model):
    """Its end tokens always have a middling logit, so neither greedy decoding nor a small nucleus takes one."""
    work, config = tmp_path_factory.mktemp("chat_llama"), tiny.read_config(chat_model)
    keys = {key: config[key] for key in ("vocab_size", "eos_token_id")}
    source = tiny.write_model("llama", work / "source", tie_word_embeddings=False, **keys)
    head = tiny.read_weights(source)["lm_head.weight"].index_fill(0, torch.tensor(config["eos_token_id"]), 0)
    folder = tiny.write_variant(source, work / "model", {"lm_head.weight": head})
    return files.add_example_tokenizer(folder)


def chat(tokenizer, prompt: str, *before: dict, **switches) -> list[int]:
    messages = [*before, {"role": "user", "content": prompt}]
    return tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False, **switches)


def greedy(model, encode) -> tuple[str, list[int]]:
    """The first prompt whose answer has all its TOKENS and meets no near tie, and that answer."""
    for prompt in PROMPTS:
        ids = torch.tensor([encode(prompt)])
        try:
            with reference.Ties():
                out = model.generate(
                    input_ids=ids,
                    max_new_tokens=TOKENS,
                    do_sample=False,
                    output_logits=True,
                    return_dict_in_generate=True,
                )
                torch.cat(out.logits).topk(1)
        except reference.NearTieError:
            continue
        if (answer := out.sequences[0, ids.shape[1] :].tolist())[-1] not in model.generation_config.eos_token_id:
            return prompt, answer
    raise RuntimeError("every answer ends early or meets a near tie")


def generate(model, prompt: str, *options) -> dict:
    return product.report(
        "generate --max-new-tokens", TOKENS, "--model", model, "--prompt", product.Word(prompt), *options
    )


@pytest.mark.parametrize("attention", ["auto", "absorbed", "expanded"])
def test_adapted_glm_answers_as_in_peft_beyond_the_top_k(tmp_path, chat_model, tokenizer, attention):
    adapter = tiny.write_adapter(reference.load(chat_model), tmp_path / "adapter")
    prompt, answer = greedy(reference.adapted(chat_model, adapter), lambda text: chat(tokenizer, text))
    assert len(chat(tokenizer, prompt)) > tiny.read_config(chat_model)["index_topk"]
    found = generate(chat_model, prompt, "--adapter", adapter, "--attention", attention)
    assert len(found.pop("logprobs")) == TOKENS
    assert found == {
        "prompt_ids": chat(tokenizer, prompt),
        "ids": answer,
        "text": tokenizer.decode(answer),
        "finish_reason": "length",
    }


def test_selection_sets_in_when_a_bare_text_grows_past_the_top_k(chat_model, tokenizer):
    prompt, answer = greedy(reference.load(chat_model), lambda text: tokenizer.encode(text[:8]))
    found = generate(chat_model, prompt[:8], "--no-chat")
    assert len(found["prompt_ids"]) < tiny.read_config(chat_model)["index_topk"] < TOKENS
    assert (found["prompt_ids"], found["ids"]) == (tokenizer.encode(prompt[:8]), answer)


def test_llama_streams_the_text_of_transformers_after_a_system_message(chat_llama, tokenizer):
    system = {"role": "system", "content": "Be brief."}
    prompt, answer = greedy(
        reference.load(chat_llama), lambda text: chat(tokenizer, text, system, enable_thinking=False)
    )
    words = ["--system", product.Word(system["content"]), "--no-thinking --prompt", product.Word(prompt)]
    assert (
        product.run("generate --model", chat_llama, "--max-new-tokens", TOKENS, *words)
        == tokenizer.decode(answer) + "\n"
    )


def test_any_end_id_of_the_generation_config_stops_the_answer(tmp_path, chat_llama, tokenizer):
    prompt, answer = greedy(reference.load(chat_llama), lambda text: chat(tokenizer, text))
    end = list(dict.fromkeys(answer))[2]
    model = shutil.copytree(chat_llama, tmp_path / "model")
    (model / "generation_config.json").write_text(json.dumps({"eos_token_id": [tokenizer.eos_token_id, end]}))
    found = generate(model, prompt)
    assert (found["ids"], found["finish_reason"]) == (answer[: answer.index(end)], "stop")


def test_sampling_follows_its_seed(chat_llama):
    first, again, other = (generate(chat_llama, PROMPTS[0], "--temperature 1 --seed", seed) for seed in (1, 1, 2))
    assert first == again != other


def test_samples_come_from_the_nucleus_of_transformers(chat_llama):
    found = generate(chat_llama, PROMPTS[0], "--temperature 0.5 --top-p 0.2")
    ids = torch.tensor([found["prompt_ids"] + found["ids"]])
    logits = reference.load(chat_llama)(ids).logits[0, len(found["prompt_ids"]) - 1 : -1].detach()
    nucleus = transformers.TopPLogitsWarper(0.2)(ids, logits / 0.5).isfinite()
    assert len(found["ids"]) == TOKENS
    assert nucleus[range(len(logits)), found["ids"]].all()
    assert found["ids"] != logits.argmax(-1).tolist()
