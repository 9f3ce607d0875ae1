"""Usage: prepare.py FOLDER < TEXT

Trains a small tokenizer on the text, and cuts the text into samples of equal length: most for training, some for the
search, and some that are held out.
"""

import json
import sys
from pathlib import Path

from tokenizers import ByteLevelBPETokenizer

VOCABULARY = 1024
SAMPLE_TOKENS = 256
SPLITS = ["held-out", "search"] + ["train"] * 48  # dealt out in turn


def main(folder: Path, text: str) -> None:
    tokenizer = ByteLevelBPETokenizer()
    tokenizer.train_from_iterator([text], VOCABULARY, show_progress=False, special_tokens=["<|endoftext|>"])
    ids = tokenizer.encode(text).ids
    lines: dict[str, list[str]] = {split: [] for split in SPLITS}
    for index in range(len(ids) // SAMPLE_TOKENS):
        sample = ids[index * SAMPLE_TOKENS : (index + 1) * SAMPLE_TOKENS]
        lines[SPLITS[index % len(SPLITS)]].append(json.dumps({"input_ids": sample}) + "\n")

    folder.mkdir(parents=True, exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<|endoftext|>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    for split, rows in lines.items():
        (folder / f"{split}.jsonl").write_text("".join(rows))


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.stdin.read())
