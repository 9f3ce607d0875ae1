"""Brings a row of tokens down to `input_ids`, `labels` and `weights`, which the C++ side then checks."""

import itertools
import re
from typing import Any

from gloam_worker import cells, weights
from gloam_worker.errors import WorkerError, located
from gloam_worker.weights import NO_LOSS

# Each has a 1 for every token that carries loss.
MASKS = (
    *("assistant_masks", "assistant_mask", "completion_mask", "response_mask", "loss_mask", "loss_masks"),
    *("loss_weights", "loss_scale"),
)
SCALES = (*MASKS, "weights")
_BOUNDARY = re.compile(
    r"(n_|num_)?(prompt|context|prefix|source|response|answer|completion|target)_(len|length|tokens|start|end)(_.+)?"
)
_NUMBERS_IN_A_CELL = re.compile(r"\s*\[[-0\s,.]*[1-9][-\d\s,.]*\]\s*")


def take_lists(fields: dict[str, Any]) -> dict[str, Any]:
    """Removes from `fields` all that has an entry for each token."""
    lists = {}
    for key in ("input_ids", "labels", "attention_mask", "position_ids", "seq_lengths", *SCALES):
        with located(key):
            value = cells.unwrap_list(fields.get(key))
        if isinstance(value, list) or (key in fields and key not in SCALES):  # A mask's name may be the row's switch.
            lists[key] = value
            del fields[key]
    return lists


def ids_and_labels(lists: dict[str, Any], weight: float = 1.0) -> dict[str, Any]:
    """`weight` is that of the whole row."""
    given: dict[str, Any] = {key: lists[key] for key in ("input_ids", "labels") if key in lists}
    ids = lists["input_ids"]
    labels = lists.get("labels", ids)
    if not (isinstance(ids, list) and isinstance(labels, list) and 0 < len(ids) == len(labels)):
        return given
    if len(given) == len(lists) and weight == 1:
        return given

    for mask in (_checked_mask(lists[key], key, len(ids)) for key in MASKS if key in lists):
        labels = [label if on else NO_LOSS for label, on in zip(labels, mask, strict=True)]
    kept = _without_padding(lists["attention_mask"], len(ids)) if "attention_mask" in lists else slice(None)
    _refuse_packing(lists, kept)
    factors = _checked_weights(lists.get("weights", [1.0] * len(ids)), len(ids))
    return weights.weighted_sample(ids[kept], labels[kept], [weight * each for each in factors[kept]])


def checked_ids(ids: object, key: str = "input_ids") -> list[int]:
    """The C++ side knows the vocabulary."""
    if not (isinstance(ids, list) and ids and all(type(each) is int and abs(each) < 2**31 for each in ids)):
        raise WorkerError(f"{key} is {ids!r:.60}, but must be a list of token ids")
    return ids


def may_place_loss(key: str, value: object) -> bool:
    """For an unknown key beside tokens: other numbers for them, unless all are 0, or where an answer starts."""
    if isinstance(value, list):
        return any(isinstance(each, int | float) and each for each in value)
    return bool(_BOUNDARY.fullmatch(key) or _NUMBERS_IN_A_CELL.fullmatch(str(value)))


def _checked_mask(mask: object, key: str, length: int) -> list[Any]:
    if not isinstance(mask, list) or len(mask) != length:
        raise WorkerError(f'"{key}" must be a list with an entry for each of the {length} input_ids')
    for index, value in enumerate(mask):
        if value not in (0, 1):
            raise WorkerError(f'"{key}" takes 0 and 1, but its entry {index} is {value!r:.40}')
    return mask


def _checked_weights(values: list[object], length: int) -> list[float]:
    if len(values) != length:
        raise WorkerError(f'"weights" must be a list with an entry for each of the {length} input_ids')
    return [weights.checked(value, f'entry {index} of "weights"') for index, value in enumerate(values)]


def _without_padding(attention_mask: object, length: int) -> slice:
    mask = _checked_mask(attention_mask, "attention_mask", length)
    start = mask.index(1) if 1 in mask else 0
    kept = slice(start, start + mask.count(1))
    if 1 not in mask or 0 in mask[kept]:
        raise WorkerError('"attention_mask" must be one run of 1s, with padding only before and after it')
    return kept


def _refuse_packing(lists: dict[str, Any], kept: slice) -> None:
    """Read as one sample, the samples of a packed row would attend to each other."""
    positions, lengths = lists.get("position_ids", []), lists.get("seq_lengths", [])
    counts_up = isinstance(positions, list) and all(
        isinstance(before, int) and after == before + 1 for before, after in itertools.pairwise(positions[kept])
    )
    if not (counts_up and isinstance(lengths, list) and len(lengths) <= 1):
        raise WorkerError(
            f'"{"seq_lengths" if counts_up else "position_ids"}" packs several samples into this row; '
            "give each a row of its own, as gloam does the packing"
        )
