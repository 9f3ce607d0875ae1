"""The gloam program as a child process, spoken to in lines of JSON: src/cli/caller.h is the other end.

Threads do all the reading and writing, so Ctrl-C can come at any moment without cutting a line in two.
"""

import contextlib
import json
import os
import queue
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import Future
from typing import Any

from gloam.errors import Error, UsageError
from gloam_native import compiled_file, matching_torch
from gloam_native.command import program_environment

# Other options take a list with commas.
_REPEATED = ("dataset", "eval_dataset", "reward", "stop_token", "stop_id", "token_weights")
_ERROR_MARK = "gloam: error: "
_WRONG_USAGE = 2
_STOPPED = 75  # A run has saved and stopped before its end.


def as_flags(options: Mapping[str, object]) -> Iterator[str]:
    """None leaves an option out."""
    for name, value in options.items():
        flag = f"--{name.replace('_', '-')}"
        if name == "reward" and any(map(callable, value if isinstance(value, list | tuple) else [value])):
            raise UsageError('a reward runs in a process of its own, so name it as "FILE.py:FUNCTION".')
        match value:
            case None:
                pass
            case Mapping():
                yield f"{flag}={json.dumps(dict(value))}"
            case list() | tuple() if name in _REPEATED:
                if not value:
                    raise UsageError(f"{name} is an empty list. Name a file in it, or leave it out.")
                yield from (f"{flag}={each}" for each in value)
            case list() | tuple():
                yield f"{flag}={','.join(map(str, value))}"
            case str() | int() | float() | os.PathLike():
                yield f"{flag}={value}"
            case _:
                raise UsageError(f"{name} is a {type(value).__name__}, but must be a text, a path, a number or a list.")


def _as_json(value: Any) -> object:
    if hasattr(value, "tolist"):  # A tensor or an array.
        return value.tolist()
    if isinstance(value, Mapping):
        return dict(value)
    raise TypeError(f"a row holds a {type(value).__name__}, which JSON does not have")


class Program:
    def __init__(self, words: Iterable[str]) -> None:
        self._owner = os.getpid()
        self._error: list[str] = []
        self._sent: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        self._received: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        started: Future[subprocess.Popen[str]] = Future()
        self._keeper = threading.Thread(target=self._keep, args=(list(words), started), daemon=True)
        self._keeper.start()
        self._process = started.result()

    def send(self, message: Mapping[str, object]) -> None:
        self._sent.put(json.dumps(message, default=_as_json, allow_nan=False).encode() + b"\n")

    def receive(self) -> dict[str, Any]:
        """Raises the program's error if it has ended instead."""
        if (line := self._received.get()) is not None:
            message: dict[str, Any] = json.loads(line)
            return message
        self._received.put(None)
        raise self._failure()

    def finish(self) -> None:
        """Waits for its end, and raises its error if it has one."""
        self.wait()
        if self._process.returncode not in (0, _STOPPED):
            raise self._failure()

    def _failure(self) -> Error:
        status = self._process.returncode
        cause = "".join(self._error).strip()
        if not cause and status < 0:
            advice = " If nobody killed it, the machine ran out of memory." if status == -signal.SIGKILL else ""
            cause = f"gloam was ended by {signal.Signals(-status).name}.{advice}"
        return (UsageError if status == _WRONG_USAGE else Error)(cause or f"gloam exited with status {status}.")

    def interrupt(self) -> None:
        """A training run then saves and stops."""
        self._process.send_signal(signal.SIGINT)

    def wait(self) -> None:
        """Until all its processes have ended."""
        self._keeper.join()

    def kill(self) -> None:
        if os.getpid() == self._owner and self._keeper.is_alive():
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self.wait()

    def _keep(self, words: list[str], started: "Future[subprocess.Popen[str]]") -> None:
        """Linux ends the program with the thread that started it, so this one lasts as long as the program does."""
        ours, theirs = socket.socketpair()
        with ours:
            try:
                with theirs:
                    process = subprocess.Popen(
                        [compiled_file("gloam"), *words],
                        stdin=theirs.fileno(),
                        stdout=subprocess.PIPE,
                        stderr=subprocess.STDOUT,
                        env=program_environment(matching_torch()) | {"GLOAM_CALLER": str(self._owner)},
                        start_new_session=True,  # A terminal's Ctrl-C is for Python to handle.
                        encoding="utf-8",
                        errors="replace",
                    )
            except Exception as error:  # noqa: BLE001 - The constructor raises it.
                started.set_exception(error)
                return
            started.set_result(process)
            threads = [threading.Thread(target=work, args=(ours,), daemon=True) for work in (self._write, self._read)]
            for thread in threads:
                thread.start()
            with process:
                self._relay(process.stdout or ())
            self._sent.put(None)
            for thread in threads:
                thread.join()
        self._received.put(None)

    def _relay(self, lines: Iterable[str]) -> None:
        """Through `sys.stderr`, which in a notebook is not the process's own."""
        for line in lines:
            if self._error or line.startswith(_ERROR_MARK):
                self._error.append(line.removeprefix(_ERROR_MARK))
            else:
                with contextlib.suppress(OSError, ValueError):  # A closed stream must not stall the program.
                    print(line, end="", file=sys.stderr, flush=True)

    def _write(self, channel: socket.socket) -> None:
        with contextlib.suppress(OSError):  # It has ended, and `receive` says why.
            for line in iter(self._sent.get, None):
                channel.sendall(line, socket.MSG_NOSIGNAL)

    def _read(self, channel: socket.socket) -> None:
        with contextlib.suppress(OSError), channel.makefile("rb") as lines:
            for line in lines:
                if line.endswith(b"\n"):
                    self._received.put(line)
