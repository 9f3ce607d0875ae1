"""A teacher scores the student's ids, so each id must be the same token to both."""

from pathlib import Path

from gloam_worker.errors import WorkerError
from gloam_worker.tokenizer import Tokenizer, has_tokenizer, load_tokenizer


def require_same(model: Path, teacher: Path) -> None:
    """Two models without tokenizers pass, and the C++ side compares their sizes."""
    if has_tokenizer(model) != has_tokenizer(teacher):
        raise WorkerError(
            f"{teacher if has_tokenizer(model) else model} has no tokenizer, so the teacher's vocabulary cannot be "
            "compared with the model's. Copy its tokenizer.json and tokenizer_config.json there"
        )
    if has_tokenizer(model):
        ours, theirs = load_tokenizer(model).vocabulary(), Tokenizer(teacher).vocabulary()
        for token in sorted(ours.keys() | theirs.keys()):
            if ours.get(token) != theirs.get(token):
                raise another_vocabulary(str(teacher), f"token {token}", ours.get(token), theirs.get(token))


def another_vocabulary(other: str, tokens: str, ours: str | None, theirs: str | None) -> WorkerError:
    here, there = (f"{text!r:.80}" if text else "absent" for text in (ours, theirs))
    return WorkerError(
        f"{other} has another vocabulary than the model: {tokens} is {there} there, and {here} in the model. "
        "Choose one with the same tokenizer"
    )
