"""Runs of several ranks that a test can watch, stop and kill."""

import fcntl
import os
import signal
import socket
import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import product

PATIENCE = 90  # These seconds guard against hangs, and are far below the 1800 of --timeout.

Environment = dict[str, object]


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def by_hand(size: int) -> list[Environment]:
    """The variables of each rank, for ranks that no launcher watches over."""
    shared = dict(WORLD_SIZE=size, MASTER_ADDR="127.0.0.1", MASTER_PORT=free_port())
    return [shared | dict(RANK=rank) for rank in range(size)]


def state_of(pid: int) -> str:
    """As in ps: T is stopped, Z has ended, and X is gone."""
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0]
    except (FileNotFoundError, ProcessLookupError):
        return "X"


def wait_for(condition: Callable[[], object], what: str) -> None:
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, f"still waiting for {what}"
        time.sleep(0.001)


@dataclass
class Run:
    """The processes that a test started, which share one log as they would a terminal."""

    processes: list[subprocess.Popen]
    log: Path

    def ranks(self) -> list[int]:
        """Process ids, by rank. A lone process is taken to be `--nproc`, whose children they are."""
        if len(self.processes) > 1:
            return [process.pid for process in self.processes]
        pid = self.processes[0].pid
        return [int(child) for child in Path(f"/proc/{pid}/task/{pid}/children").read_text().split()]

    def signal(self, number: int) -> None:
        for pid in self.ranks():
            with suppress(ProcessLookupError):
                os.kill(pid, number)

    def freeze_when(self, moment: Callable[[], bool]) -> None:
        """Leaves all ranks stopped, at an instant when `moment` holds."""

        def caught() -> bool:
            assert all(process.poll() is None for process in self.processes), f"it ended first:\n{self.log.read_text()}"
            if not moment():
                return False
            self.signal(signal.SIGSTOP)
            wait_for(lambda: all(state_of(pid) == "T" for pid in self.ranks()), "the ranks to stop")
            if moment():
                return True
            self.signal(signal.SIGCONT)
            return False

        wait_for(caught, "the moment to stop the ranks")

    def statuses(self) -> list[int]:
        return [process.wait(PATIENCE) for process in self.processes]

    def succeeds(self) -> None:
        assert set(self.statuses()) == {0}, self.log.read_text()

    def only_error(self) -> str:
        """The one message of a failed run, whose log must have no other and nothing from torch."""
        text = self.log.read_text()
        errors = [line for line in text.splitlines() if line.startswith("gloam: error:")]
        assert len(errors) == 1, text
        assert text.endswith(errors[0] + "\n"), text
        assert not any(noise in text for noise in ("c10d", "gloo", "Gloo", ".cpp:", "frame #", "terminate")), text
        return errors[0]


@contextmanager
def start(work: Path, commands: list[list[str]], environments: list[Environment] | None = None) -> Iterator[Run]:
    """Starts the commands side by side, and leaves none of their processes behind."""
    run = Run([], work / "log.txt")
    try:
        with run.log.open("w") as log:
            for command, additions in zip(commands, environments or [{}] * len(commands), strict=True):
                variables = os.environ | {name: str(value) for name, value in additions.items()}
                run.processes.append(subprocess.Popen(command, env=variables, stdout=log, stderr=log))
        yield run
    finally:
        for process in run.processes:
            process.terminate()  # This lets a launcher end its own ranks.
            process.send_signal(signal.SIGCONT)
            process.wait(PATIENCE)


def start_ranks(work: Path, launcher: str, size: int, words: list[object]):
    """`launcher` is "nproc" or "by-hand"."""
    if launcher == "nproc":
        return start(work, [product.command(*words, "--nproc", size)])
    return start(work, [product.command(*words)] * size, by_hand(size))


@contextmanager
def leased(path: Path, kind: int = fcntl.F_WRLCK) -> Iterator[Callable]:
    """A rank that opens the file waits in `open`: under F_RDLCK, only if it opens it for writing.

    `with opened()` begins once one does, and lets it go at its end.
    """

    @contextmanager
    def opened() -> Iterator[None]:
        wait_for(lambda: fcntl.fcntl(file, fcntl.F_GETLEASE) != kind, f"a rank to open {path.name}")
        yield
        fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_UNLCK)

    with path.open() as file:
        fcntl.fcntl(file, fcntl.F_SETSIG, signal.SIGURG)  # SIGURG is ignored, where SIGIO would end the test.
        fcntl.fcntl(file, fcntl.F_SETLEASE, kind)
        yield opened
