"""What a row says about its loss as a whole: its switches, its weight, and KTO's verdict on its answer."""

import contextlib
from typing import Any

from gloam_worker import keys, weights
from gloam_worker.errors import WorkerError
from gloam_worker.notes import Note, Notes

_BAD_VERDICTS = ("0", "0.0", "-1", "no", "bad", "negative", "rejected", "undesirable", "incorrect", "wrong")
_TRUTHS = {"true": True, "false": False, "1": True, "0": False, "1.0": True, "0.0": False}


def truth_of(value: object) -> bool | None:
    """Of a boolean, a 1 or a 0, also as a table's cell spells them. None for anything else."""
    return _TRUTHS.get(str(value).strip().lower())


def take(fields: dict[str, Any], layout: str, notes: Notes) -> float:
    """Removes from `fields` what it uses. The weight is 0 if the row is switched off, or its answer marked as bad."""
    weight, switched_off_by = take_switches(fields)
    marked_by = _take_bad_verdict(fields, layout)
    notes.add(Note.BAD_ANSWERS_UNUSED, count=marked_by is not None and layout != "text")
    if key := marked_by or switched_off_by:
        notes.add(Note.ROWS_SWITCHED_OFF, key)
        return 0.0
    return weight


def take_switches(fields: dict[str, Any]) -> tuple[float, str | None]:
    """The row's factor, and the key that switches it off, if any."""
    switches = {key: _read_cell(fields.pop(key)) for key in (*keys.SWITCHES, *keys.FACTORS) if key in fields}
    remedy = f"--columns {','.join(f'{key}=' for key in switches)} leaves it out"
    try:
        weight = weights.take_factor(switches)
        switch = keys.take_switch(switches)
    except WorkerError as error:
        raise WorkerError(f"{error}; {remedy}") from error
    return weight, switch.key if switch and not switch.on else None


def _take_bad_verdict(fields: dict[str, Any], layout: str) -> str | None:
    """The key that marks the answer as bad, if any."""
    marked_by = None
    for key in (key for key in keys.VERDICTS if key in fields):
        verdict = str(fields[key]).strip().lower()
        if verdict in ("true", "false") or (key == "kto_tag" and verdict in _TRUTHS):
            del fields[key]
            marked_by = marked_by if _TRUTHS[verdict] else key
        elif verdict in _BAD_VERDICTS and layout != "text":  # That of a text is its class.
            raise WorkerError(
                f'"{key}" is {verdict}, which may mark the answer as bad. Such rows suit --objective kto. To teach '
                f"only the good answers, write true and false, or use --columns {key}=loss for 1 and 0. If it means "
                f"something else, --columns {key}= leaves it out"
            )
    return marked_by


def _read_cell(switch: object) -> object:
    if not isinstance(switch, str):
        return switch
    if (truth := truth_of(switch)) is not None:
        return truth
    with contextlib.suppress(ValueError):  # Whoever checks the switch quotes the text.
        return float(switch)
    return switch
