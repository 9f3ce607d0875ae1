"""`python -m gloam_worker.trackers NAME`: reports one run to wandb, swanlab or mlflow.

The trainer writes these JSON lines, and never waits for a reply:

    first          {"folder": path, "name": text, "config": {option: value}, "resumes": true or false}
    any number     {"step": N, "scalars": {name: number}}
    last, perhaps  {"end": "finished", "stopped" or "failed"}; without it the run has failed

Out go a `{"note": …}` that says where the run can be seen, and an `{"error": …}` before the exit status 1.
"""

import contextlib
import importlib
import importlib.util
import json
import math
import os
import queue
import sys
import threading
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any, BinaryIO

from gloam_worker import replies
from gloam_worker.errors import WorkerError, summarize
from gloam_worker.stdio import claim_stdin, claim_stdout
from gloam_worker.stop_signals import outlive_stop_signals
from gloam_worker.trackers.run import End, Point, Run, Start, without_credentials

_TRACKERS = ("wandb", "swanlab", "mlflow")
_SECONDS_WITHOUT_TRAINER = 120
_PRIVATE_OPTIONS = ("on-checkpoint",)  # A shell command may hold anything.


class Inbox:
    """Reads ahead, so that a slow server never fills the socket and holds the trainer up."""

    def __init__(self, requests: BinaryIO) -> None:
        self._lines: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        threading.Thread(target=self._read, args=(requests,), daemon=True).start()

    def next(self) -> Any:
        return json.loads(self._lines.get())

    def waiting(self) -> list[Any]:
        """At least one."""
        return [self.next() for _ in range(max(1, self._lines.qsize()))]

    def _read(self, requests: BinaryIO) -> None:
        with contextlib.suppress(ConnectionError):  # The trainer has died, and left a note unread.
            for line in requests:
                if line.endswith(b"\n"):  # It may die within a line.
                    self._lines.put(line)
        self._lines.put(json.dumps({"end": End.FAILED}).encode())
        time.sleep(_SECONDS_WITHOUT_TRAINER)
        os._exit(1)  # Nobody else is left to end a client that hangs.


def report(tracker: str, inbox: Inbox, tell: Callable[[replies.Reply], None]) -> None:
    if "end" in (first := inbox.next()):
        return
    run = _open(tracker, first)
    outlive_stop_signals()  # SwanLab has taken Ctrl-C for itself.
    try:
        tell(replies.note(run.place))
        end = _follow(run, inbox)
    except Exception:
        with contextlib.suppress(Exception):  # The first failure is the cause.
            run.close(End.FAILED)
        raise
    run.close(end)


def _open(tracker: str, first: dict[str, Any]) -> Run:
    folder = Path(first["folder"])
    id_file = folder / f"{tracker}.id"
    if not first["resumes"]:  # If this start fails, a later resume must not find an earlier run.
        id_file.unlink(missing_ok=True)
    if tracker not in _TRACKERS:
        raise WorkerError(f'"{tracker}" is not a tracker; those are {", ".join(_TRACKERS)}')
    if importlib.util.find_spec(tracker) is None:
        raise WorkerError(f'{tracker} is not installed; run pip install "gloam[{tracker}]"')
    config = {option: value for option, value in first["config"].items() if option not in _PRIVATE_OPTIONS}
    earlier_id = id_file.read_text().strip() if id_file.exists() else ""
    start = Start(folder, first["name"], without_credentials(config), earlier_id)
    run: Run = importlib.import_module(f"gloam_worker.trackers.{tracker}_run").ClientRun(start)
    id_file.write_text(f"{run.id}\n")
    return run


def _follow(run: Run, inbox: Inbox) -> End:
    while True:
        lines = inbox.waiting()
        run.log([_point(line) for line in lines if "end" not in line])
        if ends := [line["end"] for line in lines if "end" in line]:
            return End(ends[0])


def _point(line: dict[str, Any]) -> Point:
    """JSON spells a number that is not finite as null."""
    scalars = without_credentials(line["scalars"])
    return Point(line["step"], {name: math.nan if value is None else value for name, value in scalars.items()})


def main() -> None:
    """torch is not hidden: no client imports it on sight, and MLflow takes a blocked module for a loaded one."""
    outlive_stop_signals()
    tracker, inbox, output = sys.argv[1], Inbox(claim_stdin()), claim_stdout()

    def tell(reply: replies.Reply) -> None:
        with contextlib.suppress(ConnectionError):  # The run is to be closed even if the trainer is gone.
            os.write(output.fileno(), json.dumps(reply).encode() + b"\n")

    try:
        report(tracker, inbox, tell)
    except WorkerError as error:
        tell(replies.error(str(error)))
        sys.exit(1)
    except Exception as error:  # noqa: BLE001  # Each client has errors of its own.
        traceback.print_exc()
        tell(replies.error(f"{tracker} failed with {type(error).__name__}: {without_credentials(summarize(error))}"))
        sys.exit(1)


if __name__ == "__main__":
    main()
