"""A checkpoint's tokenizer, as transformers loads it."""

import functools
import itertools
import json
from collections.abc import Collection
from pathlib import Path
from typing import Any, TypeAlias

from gloam_worker import strict_json
from gloam_worker.errors import SetupError, WorkerError, located, summarize
from gloam_worker.files.rows import LONGEST_ROW, TOO_LONG

# Given none of these, transformers may build a tokenizer with an empty vocabulary instead of failing.
_VOCABULARY_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json")
# `apply_chat_template` takes these for itself, or gloam sets them.
RESERVED_ARGUMENTS = frozenset(
    {"messages", "conversation", "tools", "chat_template", "add_generation_prompt", "continue_final_message"}
    | {"tokenize", "padding", "truncation", "max_length", "tokenizer_kwargs", "self"}
    | {"return_tensors", "return_dict", "return_assistant_tokens_mask"}
)

Ranges: TypeAlias = list[tuple[int, int]]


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
        self.added_tokens: dict[str, int] = self._backend.get_added_vocab()

    @property
    def chat_templates(self) -> list[str]:
        """A checkpoint may have a second one for conversations with tools."""
        templates = self._backend.chat_template
        return list(filter(None, templates.values() if isinstance(templates, dict) else [templates]))

    def render_chat(
        self, messages: list[dict[str, Any]], tools: list[dict[str, Any]], source: str | None, arguments: dict[str, Any]
    ) -> str:
        try:
            # As a batch of one, because transformers refuses a lone empty chat: the prompt of an opening answer.
            texts: list[str] = self._backend.apply_chat_template(
                [messages], tools or None, chat_template=source, tokenize=False, **arguments
            )
        except Exception as error:  # A template is a program, and may raise anything.
            raise WorkerError(f"the chat template rejects this conversation: {summarize(error)}") from error
        return texts[0]

    def encode_text(self, text: str) -> list[int]:
        """The ids of a plain text, with the special tokens that the tokenizer adds to one."""
        _require_encodable(text)
        ids: list[int] = self._backend.encode(text)
        return ids

    def encode_completion(self, prompt: str, completion: str) -> tuple[list[int], int]:
        """The ids of both as one plain text, and how many of them hold nothing of the completion."""
        ids, ranges = self._encode(prompt + completion, add_special_tokens=True)
        return ids, next((index for index, (_, end) in enumerate(ranges) if end > len(prompt)), len(ids))

    def encode_chat(self, text: str, plain_places: Collection[int] = ()) -> tuple[list[int], Ranges]:
        """The ids of a rendered chat, which has its special tokens already, and each token's range of characters.

        An added token that starts at one of `plain_places` is encoded as ordinary text.
        """
        ids, ranges = self._encode(text, add_special_tokens=False)
        if not plain_places:
            return ids, ranges
        added = set(self.added_tokens.values())

        def is_spelled(token: tuple[int, tuple[int, int]]) -> bool:
            return token[0] in added and any(place in plain_places for place in range(*token[1]))

        # A tokenizer encodes each stretch between added tokens by itself, so only those stretches change.
        tokens: list[tuple[int, tuple[int, int]]] = []
        stretches = itertools.groupby(
            zip(ids, ranges, strict=True), lambda each: each[0] in added and not is_spelled(each)
        )
        for stretch in (list(group) for _, group in stretches):
            if any(map(is_spelled, stretch)):
                start, end = stretch[0][1][0], stretch[-1][1][1]
                plain = self._without_added_tokens.encode(text[start:end], add_special_tokens=False)
                shifted = [(start + first, start + last) for first, last in plain.offsets]
                tokens += zip(plain.ids, shifted, strict=True)
            else:
                tokens += stretch
        return [token for token, _ in tokens], [characters for _, characters in tokens]

    def _encode(self, text: str, *, add_special_tokens: bool) -> tuple[list[int], Ranges]:
        _require_encodable(text)
        encoding = self._backend(text, add_special_tokens=add_special_tokens, return_offsets_mapping=True)
        return encoding["input_ids"], encoding["offset_mapping"]

    @functools.cached_property
    def _without_added_tokens(self) -> Any:
        whole = self._backend.backend_tokenizer
        return type(whole).from_str(json.dumps(json.loads(whole.to_str()) | {"added_tokens": []}))

    def decode(self, ids: list[int]) -> str:
        text: str = self._backend.decode(ids, skip_special_tokens=False, clean_up_tokenization_spaces=False)
        return text


@functools.lru_cache(maxsize=1)
def load_tokenizer(folder: Path) -> Tokenizer:
    return Tokenizer(folder)


def _load_backend(folder: Path) -> Any:
    if not any((folder / name).is_file() for name in _VOCABULARY_FILES):
        raise SetupError(
            f"{folder} has no tokenizer, and text needs one: copy the model's tokenizer.json and "
            "tokenizer_config.json there"
        )
    # Imported late: it takes about a second, which requests without text should not pay.
    from transformers import AutoTokenizer

    try:
        backend = AutoTokenizer.from_pretrained(folder, local_files_only=True, trust_remote_code=False)
    except Exception as error:  # The tokenizers library raises plain `Exception`.
        reason = "it needs the checkpoint's own code, which gloam never runs" if "custom code" in str(error) else ""
        raise SetupError(f"cannot load the tokenizer in {folder}: {reason or summarize(error)}") from error
    if not backend.is_fast:
        raise SetupError(f"the tokenizer in {folder} cannot map tokens to text: gloam needs a tokenizer.json")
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


def _require_encodable(text: str) -> None:
    if len(text) > LONGEST_ROW:
        raise WorkerError(TOO_LONG)
    try:
        text.encode()
    except UnicodeEncodeError as error:
        escape = f"\\u{ord(text[error.start]):04x}"
        raise WorkerError(f"the text holds {escape}, half of a surrogate pair; remove or complete it") from error
