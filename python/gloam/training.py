"""`gloam train`, from Python."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypedDict, cast

from gloam.program import Program, as_flags


class Summary(TypedDict):
    output: str  # final/, or the checkpoint of a run that has stopped
    steps: int
    loss: float | None  # of the last step
    finished: bool


def train(
    recipe: str | os.PathLike[str] | None = None,
    on_step: Callable[[dict[str, Any]], object] | None = None,
    **options: object,
) -> Summary:
    """Runs a training job to its end, and returns its summary.

    `options` are the flags of `gloam train`, with underscores, and win over the recipe. `on_step` is given each step's
    line of metrics.jsonl. The run does not wait for it. On Ctrl-C, or if `on_step` raises, the run saves a checkpoint
    and stops, and the exception then goes on. A second Ctrl-C ends the run at once.
    """
    recipes = [] if recipe is None else [str(Path(recipe).expanduser().absolute())]
    program = Program(["train", *recipes, *as_flags(options)])
    try:
        try:
            while "result" not in (message := program.receive()):
                if on_step is not None:
                    on_step(message["step"])
        except BaseException:
            program.interrupt()
            program.wait()
            raise
        program.finish()
    finally:
        program.kill()
    return cast("Summary", message["result"])
