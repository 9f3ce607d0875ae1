"""What a key of a row, a message or a part says, where no layout gives it a place.

Every trainer has names of its own, so a key that gloam does not know is judged by its words and by its value. One that
may say what not to teach, or hold what the model should see, must never be passed over.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from gloam_worker.errors import WorkerError

SWITCHES = ("loss", "weight", "train", "training", "trainable", "loss_mask", "loss_weight", "sample_weight")
# slime's and ms-swift's. They scale the loss that a message has anyway, so a 1 switches nothing on.
FACTORS = ("step_loss_mask", "loss_scale")
MEDIA = ("images", "image", "image_url", "videos", "video", "audios", "audio")
VERDICTS = ("label", "kto_tag")  # Of KTO: whether the answer is a good one.


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


_LOSS_WORDS = _words(
    "loss mask masks masked unmask weight weights train training trainable learn supervise supervised ignore ignored "
    "skip exclude excluded desirable undesirable kto"
)
# A key's last word says what it is: `context_id` is an id, and `source_text` a text.
_CONTENT_WORDS = _words(
    "context contexts passage passages document documents docs article paragraph paragraphs background evidence table "
    "schema code choices options hint text content question problem query prompt instruction instructions input inputs "
    "system history messages answer answers response output completion solution target chosen reasoning thinking "
    "think thought thoughts cot rationale explanation effort tool tools functions call calls observation"
)
_METADATA_WORDS = _words(
    "id ids uid uuid idx index source sources origin dataset subset split category categories topic topics subject "
    "domain type tag tags keywords title name url link file filename path license licence author date time timestamp "
    "language lang model generator score scores rating difficulty level hash version channel label meta metadata "
    "header signature annotations citations logprobs at fingerprint"
)
_NEVER_TAUGHT = ("rejected", "negative", "score_")
_COUNTS_AND_SETTINGS = re.compile(
    r"(n|num|total|has)_.+|(lang|language|country)_code|extra_info|parallel_tool_calls|tool_choice"
)
_ABOUT_CONTENT = ("system_", "tool_", "tools_", "reasoning_", "thinking_")
_NESTED_CONTENT = ("tools", "tool_calls", "reasoning_content")
_CHOICE = re.compile(r"(op|(option|choice|answer)_?)?[a-e]|(option|choice)_?\d")
# Four words, or as much of a script that is written without spaces.
_PROSE = re.compile(r"\S\s+\S+\s+\S+\s+\S|[\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff]{8}")


@dataclass(frozen=True)
class Switch:
    key: str
    on: bool


def take_switch(fields: dict[str, Any]) -> Switch | None:
    """Removes the loss switches from `fields`. Of several, one that is off counts."""
    switches = []
    for key in (key for key in (*SWITCHES, *FACTORS) if key in fields):
        if (value := fields.pop(key)) not in (0, 1):
            raise WorkerError(
                f'loss is on or off here, so "{key}" takes true, false, 1 or 0, and not {value!r:.40}. Other numbers '
                'go into the "weight" of a row or of a whole message'
            )
        if not value or key in SWITCHES:
            switches.append(Switch(key, bool(value)))
    return min(switches, key=lambda switch: switch.on, default=None)


def is_empty(value: object) -> bool:
    return value in (None, "", [], {})


def may_steer_loss(key: str, value: object) -> bool:
    if key in VERDICTS:
        return value is False or (isinstance(value, list) and any(each is False for each in value))
    nested = [value.get(name) for name in (*SWITCHES, *FACTORS)] if isinstance(value, dict) else []
    if any(each == 0 or (isinstance(each, list) and 0 in each) for each in nested):
        return True
    return not (is_empty(value) or _LOSS_WORDS.isdisjoint(key.split("_")))


def names_content(key: str, value: object) -> bool:
    is_about = key.startswith(_ABOUT_CONTENT) and any(strings_in(value))
    is_named = is_about or key.rstrip("_0123456789").rpartition("_")[2] in _CONTENT_WORDS
    return is_named and not is_empty(value) and _may_be_read(key)


def may_hold_content(key: str, value: object) -> bool:
    if _CHOICE.fullmatch(key) and not is_empty(value):
        return True
    # The tools in a row's metadata are read.
    nested = value if isinstance(value, dict) and not key.startswith(("metadata", *_NEVER_TAUGHT)) else {}
    if any(strings_in([nested.get(name) for name in _NESTED_CONTENT])):
        return True
    return names_content(key, value) or (_may_be_read(key) and any(map(_PROSE.search, strings_in(value))))


def repeats(value: object, text: str) -> bool:
    """Whether `text` has all that `value` says. Datasets often keep the source of their messages beside them."""
    strings = [str(value)] if isinstance(value, int | float) else list(strings_in(value))
    return bool(strings) and all(string.strip() in text for string in strings)


def strings_in(value: object) -> Iterator[str]:
    match value:
        case str():
            yield value
        case list() | tuple():
            yield from (text for item in value for text in strings_in(item))
        case dict():
            yield from strings_in(list(value.values()))


def _may_be_read(key: str) -> bool:
    is_metadata = key.rpartition("_")[2] in _METADATA_WORDS or _COUNTS_AND_SETTINGS.fullmatch(key)
    return not (is_metadata or key.startswith(_NEVER_TAUGHT))
