"""Conversations, and tiny models with a tokenizer and a template to hold them."""

import json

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
TIDES = {
    "name": "tides",
    "description": "High water at a harbour",
    "parameters": {"type": "object", "properties": {"harbour": {"type": "string"}}, "required": ["harbour"]},
}
TOOLS = [{"type": "function", "function": TIDES}]
CALL = {"name": "tides", "arguments": {"harbour": "Northwick"}}
QUESTION, THOUGHT, RESULT, ANSWER = "When is high water?", "The table will know.", '{"at": "06:10"}', "Just after six."
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def say(role, content, **more):
    return {"role": role, "content": content, **more}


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


def agent_trace(**on_call):
    return [
        say("user", QUESTION),
        say("assistant", "", tool_calls=[{"type": "function", "function": CALL}], **on_call),
        say("tool", RESULT),
        say("assistant", ANSWER),
    ]


def chat_model(folder, template="tiny-glm", spare_rows=0):
    tokenizer = make_tokenizer(read_template(template))
    stops = tokenizer.convert_tokens_to_ids(["<|endoftext|>", "<|user|>", "<|observation|>"])
    tiny.write_model("glm_moe_dsa", folder, vocab_size=len(tokenizer) + spare_rows, eos_token_id=stops)
    tokenizer.save_pretrained(folder)
    return folder, tokenizer


def base_model(folder, template=None):
    """Its only end token is that of documents, and its tokenizer puts a start token before a text."""
    tokenizer = make_tokenizer(template)
    tokenizer.add_special_tokens({"bos_token": "<s>", "additional_special_tokens": ["<|im_start|>", "<|im_end|>"]})
    tokenizer.backend_tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        single="<s> $A", special_tokens=[("<s>", tokenizer.bos_token_id)]
    )
    tiny.write_model(
        "llama",
        folder,
        vocab_size=len(tokenizer),
        tie_word_embeddings=False,
        bos_token_id=tokenizer.bos_token_id,
        eos_token_id=tokenizer.eos_token_id,
    )
    tokenizer.save_pretrained(folder)
    return folder, transformers.AutoTokenizer.from_pretrained(folder)


def preview(work, source, rows, or_refuses_naming=()):
    """No samples, if gloam refuses the rows with one of those words."""
    file = tiny.write_dataset(rows, work / "rows.jsonl")
    result = product.attempt("preview --json --max-length 4096 --model", source, "--dataset", file)
    if result.returncode == 1 and any(word in result.stderr.replace(str(work), "") for word in or_refuses_naming):
        return []
    assert result.returncode == 0, result.stderr
    return [json.loads(line) for line in result.stdout.rstrip().split("\n")]


def taught(tokenizer, sample):
    return tokenizer.decode([label for label in sample["labels"] if label != -100])


def tuned_with_chatml(work, source, *options):
    (work / "chatml.jinja").write_text(CHATML)
    rows = tiny.write_dataset([{"messages": [say("user", QUESTION), say("assistant", ANSWER)]}], work / "rows.jsonl")
    product.train(source, rows, work / "out", "--chat-template", work / "chatml.jinja", *options)
    return work / "out/final"
