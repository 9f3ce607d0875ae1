"""Conversations become the tokens that transformers makes of them, with loss on the assistant's turns alone."""

import json

import pytest
import tokenizers
import transformers
from tokenizers import pre_tokenizers

import files
import product
import tiny

SPLIT = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
ROLES = ["<|system|>", "<|user|>", "<|assistant|>", "<|observation|>"]
THINK = ["<think>", "</think>"]
TAGS = [f"<{slash}{tag}>" for tag in ("tool_call", "arg_key", "arg_value", "tool_response") for slash in ("", "/")]

TEXTS = [
    "I'LL say it's 1234567.89, DON'T   you, O'Reilly?\r\n\r\n\tdef f(x):\n        return x**2  \n",
    "你好，世界！今天是２０２６年。日本語のテキスト、한국어\u3000그리고 ½ Ⅷ ٣٤٥٦٧",
    "Привет, мир! مرحبا بالعالم नमस्ते दुनिया cafe\u0301 café\u00a0naïve ǅ",
    '👩‍👩‍👧‍👦 🇩🇪🎉!!! "quoted" <b>&amp;</b> back\\slash {{ braces }} 𝒳',
]
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "weather",
            "description": "天气 <now> & 'later'",
            "parameters": {
                "type": "object",
                "properties": {"zone": {"type": "string"}, "days": {"type": "integer", "minimum": 1}},
            },
        },
    }
]
CALLS = [
    {"type": "function", "function": {"name": "weather", "arguments": arguments}}
    for arguments in ({"zone": "北京 🌧", "days": 3}, {"zone": "Köln", "area": {"r": 2.0, "at": [0.1, None], "é": True}})
]


def say(role, content, **more):
    return {"role": role, "content": content, **more}


ASKING = [say("user", TEXTS[1]), say("assistant", "", reasoning_content=TEXTS[0], tool_calls=CALLS)]
ROWS = [
    *({"messages": [say("user", text), say("assistant", text)]} for text in TEXTS),
    {
        "messages": [
            say("system", TEXTS[3]),
            say("user", "Hi"),
            say("assistant", TEXTS[2], reasoning_content="Early."),
            say("user", "And?"),
            say("assistant", f"<think>Late.</think>\n{TEXTS[1]}"),
        ]
    },
    {"tools": TOOLS, "messages": ASKING},
    {"tools": TOOLS, "messages": [*ASKING, say("tool", '{"°C": -3}'), say("tool", TEXTS[3]), say("assistant", "Cold")]},
]


def make_tokenizer(template: str) -> transformers.PreTrainedTokenizerFast:
    """A byte-level BPE like GLM's. It also learns merges across the splits, so that a wrong split shows."""
    split = pre_tokenizers.Split(tokenizers.Regex(SPLIT), "isolated")
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    bpe = tokenizers.Tokenizer(tokenizers.models.BPE(ignore_merges=True))
    bpe.pre_tokenizer, bpe.decoder = to_bytes, tokenizers.decoders.ByteLevel()
    pieces = [piece for text in TEXTS for piece, _ in split.pre_tokenize_str(text)]
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=700, initial_alphabet=to_bytes.alphabet(), show_progress=False)
    bpe.train_from_iterator([*TEXTS, *pieces, "'Reilly"], trainer)
    bpe.pre_tokenizer = pre_tokenizers.Sequence([split, to_bytes])
    bpe.add_special_tokens(["<|endoftext|>", "[gMASK]", "<sop>", *ROLES])
    bpe.add_tokens(THINK + TAGS)
    return transformers.PreTrainedTokenizerFast(tokenizer_object=bpe, eos_token="<|endoftext|>", chat_template=template)


def read_template(name: str) -> str:
    file = files.TINY_GLM / "chat_template.jinja" if name == "tiny-glm" else files.published(f"templates/{name}.jinja")
    return file.read_text(encoding="utf-8")


@pytest.mark.parametrize("template", ["tiny-glm", "GLM-5", "GLM-5.2", "GLM-5.3-Flash"])
def test_preview(tmp_path, template):
    tokenizer = make_tokenizer(read_template(template))
    stops = tokenizer.convert_tokens_to_ids(["<|endoftext|>", "<|user|>", "<|observation|>"])
    model = tiny.write_model("glm_moe_dsa", tmp_path / "model", vocab_size=len(tokenizer), eos_token_id=stops)
    tokenizer.save_pretrained(model)
    dataset = tiny.write_dataset(ROWS, tmp_path / "chat.jsonl")
    options = "--json --earlier-reasoning template"
    lines = product.run("preview", options, "--model", model, "--dataset", dataset).rstrip().split("\n")
    for row, found in zip(ROWS, map(json.loads, lines), strict=True):
        ids = tokenizer.apply_chat_template(row["messages"], tools=row.get("tools"), return_dict=False)
        ids += tokenizer.encode("<|observation|>" if "tool_calls" in row["messages"][-1] else "<|user|>")
        assert found["input_ids"] == ids, tokenizer.decode(ids)
        role = None
        for at, (token, label) in enumerate(zip(tokenizer.convert_ids_to_tokens(ids), found["labels"], strict=True)):
            allowed = [-100] if role != "<|assistant|>" else [ids[at], -100] if token in THINK else [ids[at]]
            assert label in allowed, f"the label of the last token in: {tokenizer.decode(ids[: at + 1])}"
            role = token if token in ROLES else role
