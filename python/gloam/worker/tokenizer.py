"""A checkpoint's tokenizer, as transformers loads it."""

import functools
from pathlib import Path
from typing import Any

from gloam.worker import strict_json
from gloam.worker.errors import WorkerError, located, summarize

# Given none of these, transformers may build a tokenizer with an empty vocabulary instead of failing.
_VOCABULARY_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json")


class Tokenizer:
    """The few operations that gloam needs. No other module touches transformers."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._backend = _load_backend(folder)
        own_end = [] if self._backend.eos_token_id is None else [self._backend.eos_token_id]
        # Every id that the checkpoint declares as an end. The first is the one that closes a plain text.
        self.end_ids: list[int] = list(dict.fromkeys(own_end + _configured_end_ids(folder)))
        # The tokens that give a text its structure, by spelling. Each is always one token, whatever surrounds it.
        self.control_tokens: dict[str, int] = {
            token.content: token_id
            for token_id, token in self._backend.added_tokens_decoder.items()
            if token.special or token_id in self.end_ids
        }

    @property
    def has_chat_template(self) -> bool:
        return bool(self._backend.chat_template)

    def render_chat(self, messages: list[dict[str, Any]], tools: list[dict[str, Any]], **options: bool) -> str:
        try:
            # As a batch of one, because transformers refuses a lone empty chat: the prompt of an opening answer.
            texts: list[str] = self._backend.apply_chat_template([messages], tools or None, tokenize=False, **options)
        except Exception as error:  # A template is a program, and may raise anything.
            raise WorkerError(f"the chat template rejects this conversation: {summarize(error)}") from error
        return texts[0]

    def encode_text(self, text: str) -> list[int]:
        """The ids of a plain text, with the special tokens that the tokenizer adds to one."""
        _require_unicode(text)
        ids: list[int] = self._backend.encode(text)
        return ids

    def encode_chat(self, text: str) -> tuple[list[int], list[tuple[int, int]]]:
        """The ids of a rendered chat, which has its special tokens already, and each token's range of characters."""
        _require_unicode(text)
        encoding = self._backend(text, add_special_tokens=False, return_offsets_mapping=True)
        return encoding["input_ids"], encoding["offset_mapping"]

    def decode(self, ids: list[int]) -> str:
        text: str = self._backend.decode(ids, skip_special_tokens=False, clean_up_tokenization_spaces=False)
        return text


@functools.lru_cache(maxsize=1)
def load_tokenizer(folder: Path) -> Tokenizer:
    return Tokenizer(folder)


def _load_backend(folder: Path) -> Any:
    if not any((folder / name).is_file() for name in _VOCABULARY_FILES):
        raise WorkerError(
            f"{folder} has no tokenizer, and text needs one: copy the model's tokenizer.json and "
            "tokenizer_config.json there"
        )
    # Imported late: it takes about a second, which requests without text should not pay.
    from transformers import AutoTokenizer

    try:
        backend = AutoTokenizer.from_pretrained(folder, local_files_only=True, trust_remote_code=False)
    except Exception as error:  # The tokenizers library raises plain `Exception`.
        reason = "it needs the checkpoint's own code, which gloam never runs" if "custom code" in str(error) else ""
        raise WorkerError(f"cannot load the tokenizer in {folder}: {reason or summarize(error)}") from error
    if not backend.is_fast:
        raise WorkerError(f"the tokenizer in {folder} cannot map tokens to text: gloam needs a tokenizer.json")
    return backend


def _configured_end_ids(folder: Path) -> list[int]:
    ids: list[int] = []
    for path in (folder / "config.json", folder / "generation_config.json"):
        if path.is_file():
            with located(str(path)):
                ids += _end_ids_in(strict_json.parse(path.read_bytes()))
    return ids


def _end_ids_in(config: object) -> list[int]:
    if not isinstance(config, dict):
        return []
    own = config.get("eos_token_id")
    listed = own if isinstance(own, list) else [] if own is None else [own]
    return listed + _end_ids_in(config.get("text_config"))


def _require_unicode(text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        escape = f"\\u{ord(text[error.start]):04x}"
        raise WorkerError(f"the text holds {escape}, half of a surrogate pair; remove or complete it") from error
