"""A checkpoint's tokenizer, as transformers loads it."""

import functools
import importlib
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
# transformers takes these for itself, or gloam sets them.
RESERVED_ARGUMENTS = frozenset(
    {"messages", "conversations", "tools", "chat_template", "add_generation_prompt", "continue_final_message"}
    | {"return_assistant_tokens_mask", "self"}
)

Ranges: TypeAlias = list[tuple[int, int]]


class Tokenizer:
    """The few operations that gloam needs. No other module touches transformers."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._backend = _load_backend(folder)
        own_end = [] if self._backend.eos_token_id is None else [self._backend.eos_token_id]
        configured = configured_end_ids(folder)
        _require_same_ends(self._backend, configured)
        # Every id that the checkpoint declares as an end. The first is the one that closes a plain text.
        self.end_ids: list[int] = list(dict.fromkeys(own_end + [token for _, token in configured]))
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
        """Lets through whatever the template raises.

        This is the inside of `apply_chat_template`, which would first drop the null content that DeepSeek's need.
        """
        template = self._backend.get_chat_template(source, tools or None)
        variables = self._backend.special_tokens_map | arguments
        texts, _ = _templating().render_jinja_template([messages], tools or None, chat_template=template, **variables)
        return str(texts[0])

    def encode_text(self, text: str) -> list[int]:
        """The ids of a plain text, with the special tokens that the tokenizer adds to one, unless it has them."""
        _require_encodable(text)
        encoding = self._backend(text, return_special_tokens_mask=True)
        ids: list[int] = encoding["input_ids"]
        return ids[_without_repeats(ids, encoding["special_tokens_mask"])]

    def encode_completion(self, prompt: str, completion: str) -> tuple[list[int], int]:
        """The ids of both as one plain text, and how many of them hold nothing of the completion."""
        _require_encodable(prompt + completion)
        encoding = self._backend(prompt + completion, return_special_tokens_mask=True, return_offsets_mapping=True)
        kept = _without_repeats(encoding["input_ids"], encoding["special_tokens_mask"])
        ids, ranges = encoding["input_ids"][kept], encoding["offset_mapping"][kept]
        return ids, next((index for index, (_, end) in enumerate(ranges) if end > len(prompt)), len(ids))

    def is_ended(self, ids: list[int]) -> bool:
        """Whether nothing but white space follows an end token."""
        last = next((token for token in reversed(ids) if token in self.end_ids or self.decode([token]).strip()), None)
        return last in self.end_ids

    def encode_chat(self, text: str, plain_places: Collection[int] = ()) -> tuple[list[int], Ranges]:
        """The ids of a rendered chat, which has its special tokens already, and each token's range of characters.

        An added token that starts at one of `plain_places` is encoded as ordinary text.
        """
        _require_encodable(text)
        encoding = self._backend(text, add_special_tokens=False, return_offsets_mapping=True)
        ids, ranges = encoding["input_ids"], encoding["offset_mapping"]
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

    @functools.cached_property
    def _without_added_tokens(self) -> Any:
        whole = self._backend.backend_tokenizer
        return type(whole).from_str(json.dumps(json.loads(whole.to_str()) | {"added_tokens": []}))

    def decode(self, ids: list[int]) -> str:
        text: str = self._backend.decode(ids, skip_special_tokens=False, clean_up_tokenization_spaces=False)
        return text

    def decode_as_served(self, ids: list[int]) -> str:
        """A server leaves it to the tokenizer's config whether spaces before punctuation are dropped."""
        text: str = self._backend.decode(ids, skip_special_tokens=False)
        return text

    def vocabulary(self) -> dict[int, str]:
        return {token: spelling for spelling, token in self._backend.get_vocab().items()}


def has_tokenizer(folder: Path) -> bool:
    return any((folder / name).is_file() for name in _VOCABULARY_FILES)


@functools.lru_cache(maxsize=1)
def load_tokenizer(folder: Path) -> Tokenizer:
    return Tokenizer(folder)


def template_environment() -> Any:
    """Jinja, with the tags and filters that transformers gives a chat template."""
    return _templating()._compile_jinja_template("").environment


def _templating() -> Any:
    return importlib.import_module("transformers.utils.chat_template_utils")


def _load_backend(folder: Path) -> Any:
    if not has_tokenizer(folder):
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


def _without_repeats(ids: list[int], is_added: list[int]) -> slice:
    """All but those tokens that the tokenizer added before or after a text which has them already."""
    if 0 not in is_added:
        return slice(None)
    start, end = is_added.index(0), len(ids) - is_added[::-1].index(0)
    opening, text, closing = ids[:start], ids[start:end], ids[end:]
    return slice(start if text[:start] == opening else 0, end if text[-len(closing) :] == closing else None)


def configured_end_ids(folder: Path) -> list[tuple[Path, int]]:
    """Each with the file that names it."""
    ids: list[tuple[Path, int]] = []
    for path in (folder / "config.json", folder / "generation_config.json"):
        if path.is_file():
            with located(str(path)):
                ids += [(path, token) for token in _end_ids_in(strict_json.parse(path.read_bytes()))]
    return ids


def _require_same_ends(backend: Any, configured: list[tuple[Path, int]]) -> None:
    """Texts are closed with the tokenizer's end token, while a server stops at those of the configs."""
    own = backend.eos_token_id
    advice = "correct it" if own is None else f"the tokenizer's end token is {backend.eos_token}, with the id {own}"
    for path, token in configured:
        if type(token) is not int or not 0 <= token < len(backend):
            raise SetupError(f"{path}: eos_token_id has {token!r:.40}, which is no token of the tokenizer; {advice}")
        # Beside the tokenizer's own end, ordinary text is a further place to stop.
        if own is not None and (path, own) not in configured and token not in backend.added_tokens_decoder:
            spelling = backend.decode([token])
            raise SetupError(f"{path}: eos_token_id has {token}, which is the ordinary text {spelling!r}; {advice}")
    # The generation config comes last, and transformers stops at its tokens alone.
    if configured and own is not None and (configured[-1][0], own) not in configured:
        raise SetupError(f"{configured[-1][0]}: {advice}, but eos_token_id lacks it; add it there")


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
