"""Weights & Biases."""

from pathlib import Path

import wandb

from gloam_worker.trackers.run import PROJECT, End, Point, Start, set_defaults

_EXIT_CODES = {End.FINISHED: 0, End.STOPPED: 255, End.FAILED: 1}  # The client itself gives 255 for Ctrl-C.
_AXIS = "global_step"  # wandb drops a point whose own step is not new, as after a resume.


class ClientRun:
    def __init__(self, start: Start) -> None:
        files = start.folder / "wandb"
        set_defaults(WANDB_PROJECT=PROJECT, WANDB_NAME=start.name)
        set_defaults(WANDB_DIR=start.folder, WANDB_CACHE_DIR=files / "cache", WANDB_DATA_DIR=files / "data")
        if start.earlier_id:
            set_defaults(WANDB_RUN_ID=start.earlier_id, WANDB_RESUME="allow")
        self._run = wandb.init(config=start.config)
        self._run.define_metric(_AXIS, hidden=True)
        self._run.define_metric("*", step_metric=_AXIS)
        self.id = self._run.id
        if self._run.disabled:
            self.place = "wandb is disabled, and records nothing"
        elif self._run.offline:
            self.place = f"wandb is offline; upload the run with: wandb sync {Path(self._run.dir).parent}"
        else:
            self.place = f"wandb shows the run at {self._run.url}"

    def log(self, points: list[Point]) -> None:
        for step, scalars in points:
            self._run.log({**scalars, _AXIS: step})

    def close(self, end: End) -> None:
        self._run.finish(_EXIT_CODES[end])
