"""SwanLab."""

import re

import swanlab

from gloam_worker.trackers.run import PROJECT, End, Point, Start, fitted, set_defaults

_STATES = {End.FINISHED: "success", End.STOPPED: "aborted", End.FAILED: "crashed"}
_REFUSED = re.compile(r"[\x00-\x1f\x7f]|^[ ./]|[ ./]$")


class ClientRun:
    def __init__(self, start: Start) -> None:
        set_defaults(SWANLAB_PROJ_NAME=PROJECT, SWANLAB_EXP_NAME=start.name, SWANLAB_LOGDIR=start.folder / "swanlab")
        if start.earlier_id:
            set_defaults(SWANLAB_RUN_ID=start.earlier_id, SWANLAB_RESUME="allow")
        self._run = swanlab.init(config=start.config)
        self.id = self._run.id
        match self._run.mode:
            case "online":
                self.place = f"swanlab shows the run at {self._run.url}"
            case "offline":
                self.place = f"swanlab is offline; upload the run with: swanlab sync {self._run.dir}"
            case "local":
                self.place = f"swanlab keeps the run locally; see it with: swanlab watch {self._run.dir.parent}"
            case _:
                self.place = "swanlab is disabled, and records nothing"

    def log(self, points: list[Point]) -> None:
        for step, scalars in points:
            self._run.log({fitted(name, _REFUSED): value for name, value in scalars.items()}, step=step)

    def close(self, end: End) -> None:
        self._run.finish(_STATES[end], error="the training failed" if end is End.FAILED else None)
