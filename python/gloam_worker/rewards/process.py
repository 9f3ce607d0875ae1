"""The worker's end of the reward process, which may crash or hang without taking the run's checkpoint with it."""

import contextlib
import fcntl
import multiprocessing
import os
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from typing import Any

from gloam_worker.errors import WorkerError
from gloam_worker.rewards.functions import Failure, Outcome

_LEAST_IMPORT_SECONDS = 600  # A file may load a model, however quick its function is.
_SECONDS_TO_EXIT = 5


class RewardProcess:
    """Imports the functions at once. After a hang or a crash, the next call starts a new process."""

    def __init__(self, specs: Sequence[str], timeout: float) -> None:
        self._specs = specs
        self._timeout = timeout
        self._is_async: dict[str, bool] = {}
        self._start()

    def rounds(self) -> list[list[str]]:
        """As in TRL, the plain functions run in turn, and then the asynchronous ones together."""
        together = [spec for spec in self._specs if self._is_async[spec]]
        return [[spec] for spec in self._specs if spec not in together] + ([together] if together else [])

    def call(self, specs: list[str], keywords: dict[str, Any]) -> dict[str, Outcome | Failure]:
        if self._child.returncode is not None:
            self._start()
        found: dict[str, Outcome | Failure] = {}
        deadline = time.monotonic() + self._timeout
        self._send((specs, keywords))
        while len(found) < len(specs):
            reply = self._receive(deadline - time.monotonic())
            if isinstance(reply, Failure):
                return dict.fromkeys(specs, reply) | found
            spec, found[spec] = reply
        return found

    def end(self) -> None:
        self._connection.close()
        self._lifeline.close()
        self._watched.close()  # Only now, so that what a dead child has started is killed too.
        self._child.wait()

    def _start(self) -> None:
        self._connection, theirs = multiprocessing.Pipe()
        self._watched, self._lifeline = multiprocessing.Pipe(duplex=False)
        with theirs:
            self._child = subprocess.Popen(
                [sys.executable, "-Pu", "-m", "gloam_worker.rewards", str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                stdout=sys.stderr,
                pass_fds=(theirs.fileno(), self._watched.fileno()),
                start_new_session=True,  # Ctrl-C must not reach the programs that a function has started.
            )
        _kill_at_close(self._watched.fileno(), self._child.pid)
        for spec in self._specs:
            self._send(spec)
            match self._receive(max(self._timeout, _LEAST_IMPORT_SECONDS)):
                case Failure(problem):
                    raise WorkerError(f"--reward {spec}: importing it {problem}")
                case WorkerError() as error:
                    self.end()
                    raise WorkerError(f"--reward {spec}: {error}")
                case is_async:
                    self._is_async[spec] = is_async

    def _send(self, message: object) -> None:
        with contextlib.suppress(ConnectionError):  # It has died, and `_receive` says how.
            self._connection.send(message)

    def _receive(self, seconds: float) -> Any:
        try:
            if self._connection.poll(max(seconds, 0)):
                return self._connection.recv()
            problem = f"did not finish in time; --reward-timeout is {self._timeout:g} seconds"
        except (EOFError, OSError):
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._child.wait(_SECONDS_TO_EXIT)
            self.end()
            problem = f"ended its process, which {_describe_exit(self._child.returncode)}"
        self.end()
        return Failure(problem, symptom=problem)


def _kill_at_close(pipe: int, group: int) -> None:
    """Has Linux kill the process group when the pipe's other end closes, as it does however the worker ends.

    A watching thread would not run while native code holds the GIL, and PR_SET_PDEATHSIG spares grandchildren.
    """
    fcntl.fcntl(pipe, fcntl.F_SETOWN, -group)
    fcntl.fcntl(pipe, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(pipe, fcntl.F_SETFL, os.O_ASYNC)


def _describe_exit(status: int) -> str:
    if status < 0:
        return f"was killed by signal {-status} ({signal.strsignal(-status)})"
    return f"exited with status {status}"
