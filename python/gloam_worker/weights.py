"""Real numbers that multiply the terms of a loss."""

from collections.abc import Sequence
from typing import Any

from gloam_worker.errors import WorkerError

NO_LOSS = -100
_LARGEST = 3.4e38  # The trainer keeps weights in float32.


def checked(value: object, name: str) -> float:
    """`name` is what the error calls it."""
    if not (isinstance(value, int | float) and abs(value) <= _LARGEST):  # NaN fails the comparison too.
        raise WorkerError(f"{name} is {value!r:.40}, but must be a finite number that float32 can hold")
    return float(value)


def take_factor(fields: dict[str, Any]) -> float:
    """A `weight` is both a factor and a switch. This takes the factor, and leaves the switch in `fields`."""
    if "weight" not in fields:
        return 1.0
    weight = checked(fields["weight"], '"weight"')
    fields["weight"] = weight != 0
    return weight or 1.0  # A part may switch itself on in a message of weight 0.


def weighted_sample(ids: list[int], labels: list[int], weights: Sequence[float]) -> dict[str, Any]:
    """A token of weight 0 is not labelled. The sample has `weights` only if a labelled token's is not 1."""
    labels = [label if weight else NO_LOSS for label, weight in zip(labels, weights, strict=True)]
    used = [0.0 if label == NO_LOSS else weight for label, weight in zip(labels, weights, strict=True)]
    if set(used) <= {0, 1}:
        return {"input_ids": ids, "labels": labels}
    checked(max(used, key=abs), "the product of a token's weights")
    return {"input_ids": ids, "labels": labels, "weights": used}
