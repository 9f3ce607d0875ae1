"""The trackers' process, with each client offline. What it logged is read back from the client's own files."""

import json
import math
import os
import re
import signal
import socket
import struct
import subprocess
import sys
from dataclasses import dataclass

import pytest
import yaml

from worker_helpers import REPO

OFFLINE = {
    "WANDB_MODE": "offline",
    "WANDB_ERROR_REPORTING": "false",
    # Its probes of the machine may ask a cloud's metadata server.
    **dict.fromkeys(("WANDB_X_DISABLE_META", "WANDB_X_DISABLE_STATS", "WANDB_X_DISABLE_MACHINE_INFO"), "true"),
    "SWANLAB_MODE": "offline",
    "SWANLAB_PROBE_HARDWARE": "false",
    "SWANLAB_PROBE_MONITOR": "false",
    "SWANLAB_PROBE_REQUIREMENTS": "false",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "DO_NOT_TRACK": "true",
}
CONFIG = {
    "lr": 0.5,
    "seed": None,
    "sampler": "http://me:hunter2@localhost:1/v1?key=hunter2",
    "dataset": ["a.jsonl", {"url": "https://hunter2@localhost:1/b"}],
    "on-checkpoint": "upload --key hunter2",
}
ODD_NAMES = ["eval/a", "eval/a/b c.jsonl", "eval/../(a)\n.", "eval/../[a]\n.", "eval/..", "eval/" + "黄昏" * 200]


@dataclass
class Logged:
    project: str
    name: str
    config: dict
    points: list  # Of name, step and value.
    end: str


class Trainer:
    """The other end of the process, as the C++ side holds it."""

    def __init__(self, tracker, root):
        self.tracker, self.root, self.folder = tracker, root, root / "my run/trackers"
        self.folder.mkdir(parents=True)
        (root / "cwd").mkdir()

    def start(self, *, resumes=False, config=CONFIG, flags=(), **environment):
        path = os.pathsep.join(filter(None, (str(REPO / "python"), os.environ.get("PYTHONPATH"))))
        base = {"PATH": os.environ["PATH"], "HOME": str(self.root / "home"), "PYTHONPATH": path}
        self.socket, theirs = socket.socketpair()
        self.socket.settimeout(60)
        with theirs, (self.root / "log").open("wb") as log:
            self.process = subprocess.Popen(
                [sys.executable, "-P", *flags, "-m", "gloam_worker.trackers", self.tracker],
                env=base | OFFLINE | environment,
                cwd=self.root / "cwd",
                stdin=theirs,
                stdout=theirs,
                stderr=log,
                process_group=0,
            )
        self.replies = self.socket.makefile("rb")
        self.send(folder=str(self.folder), name="my run", config=config, resumes=resumes)
        return json.loads(self.replies.readline())

    def send(self, **line):
        self.socket.sendall(json.dumps(line).encode() + b"\n")

    def wait(self):
        """The exit status, and the remaining replies."""
        with self.socket, self.replies:
            self.socket.shutdown(socket.SHUT_WR)
            return self.process.wait(60), list(map(json.loads, self.replies))

    @property
    def run_id(self):
        return (self.folder / f"{self.tracker}.id").read_text().strip()

    def logged(self):
        return READERS[self.tracker](self.folder / self.tracker, self.run_id)


def records_in(files, kind):
    """wandb and SwanLab both write LevelDB's log, after a header of seven bytes."""
    for file in sorted(files):
        data, at, record = file.read_bytes(), 7, b""
        while at + 7 <= len(data):
            _, size, part = struct.unpack_from("<IHB", data, at)
            record, at = record + data[at + 7 : at + 7 + size], at + 7 + size
            if part in (1, 4):  # The whole of a record, or its last part.
                yield kind.FromString(record)
                record = b""
            at += left if (left := -at % 2**15) < 7 else 0


def read_wandb(folder, run_id):
    from wandb.proto.wandb_internal_pb2 import Record

    def values(items):
        return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}

    records = list(records_in(folder.glob(f"offline-run-*/run-{run_id}.wandb"), Record))
    run = [each.run for each in records if each.HasField("run")][-1]
    rows = [values(each.history.item) for each in records if each.HasField("history")]
    points = [(name, row["global_step"], value) for row in rows for name, value in row.items() if "/" in name]
    end = {0: "finished", 255: "stopped", 1: "failed"}[
        [each for each in records if each.HasField("exit")][-1].exit.exit_code
    ]
    return Logged(run.project, run.display_name, values(run.config.update), points, end)


def read_swanlab(folder, run_id):
    from swanlab.proto.swanlab.record.v1.record_pb2 import Record
    from swanlab.proto.swanlab.run.v1.run_pb2 import RunState

    records = list(records_in(folder.glob(f"run-*-{run_id}/*.swanlab"), Record))
    start = [each.start for each in records if each.HasField("start")][-1]
    state = [each.finish.state for each in records if each.HasField("finish")][-1]
    scalars = [each.scalar for each in records if each.HasField("scalar")]
    config = yaml.safe_load(max(folder.glob(f"run-*-{run_id}/files/config.yaml")).read_text())
    ends = {"RUN_STATE_FINISHED": "finished", "RUN_STATE_ABORTED": "stopped", "RUN_STATE_CRASHED": "failed"}
    points = [(each.key, each.step, each.value.number) for each in scalars]
    config = {key: each["value"] for key, each in config.items()}
    return Logged(start.project, start.name, config, points, ends[RunState.Name(state)])


def read_mlflow(folder, run_id):
    (run,) = folder.glob(f"*/{run_id}")
    experiment, meta = (yaml.safe_load((each / "meta.yaml").read_text()) for each in (run.parent, run))
    points = [
        (str(file.relative_to(run / "metrics")), int(step), float(value))
        for file in run.glob("metrics/*/*")
        for _, value, step in map(str.split, file.read_text().splitlines())
    ]
    files = [*run.glob("params/*"), *run.glob("tags/resumed.*")]
    config = {file.name.removeprefix("resumed."): yaml.safe_load(file.read_text()) for file in files}
    end = {3: "finished", 4: "failed", 5: "stopped"}[meta["status"]]
    return Logged(experiment["name"], meta["run_name"], config, points, end)


READERS = {"wandb": read_wandb, "swanlab": read_swanlab, "mlflow": read_mlflow}
PROJECT_VARIABLES = {"wandb": "WANDB_PROJECT", "swanlab": "SWANLAB_PROJ_NAME", "mlflow": "MLFLOW_EXPERIMENT_NAME"}


@pytest.fixture(params=READERS)
def trainer(request, tmp_path):
    return Trainer(request.param, tmp_path)


def test_a_run_is_stopped_resumed_and_replaced(trainer):
    assert str(trainer.folder) in trainer.start(flags=("-X", "importtime"))["note"]
    trainer.send(step=0, scalars=dict.fromkeys(ODD_NAMES, 7))
    for number in (signal.SIGINT, signal.SIGTERM):
        os.killpg(trainer.process.pid, number)
    trainer.send(step=2, scalars={"train/loss": 1.5})
    trainer.send(step=2, scalars={"eval token_accuracy/held-out": 0.25, "train/norm": None})
    trainer.send(end="stopped")
    assert trainer.wait() == (0, [])
    first_id, logged = trainer.run_id, trainer.logged()
    assert (logged.project, logged.name, logged.end) == ("gloam", "my run", "stopped")
    assert logged.config["sampler"] == "http://localhost:1/v1"
    assert logged.config["dataset"] == ["a.jsonl", {"url": "https://localhost:1/b"}]
    assert len({name for name, step, value in logged.points if (step, value) == (0, 7)}) == len(ODD_NAMES)
    assert {("train/loss", 2, 1.5), ("eval token_accuracy/held-out", 2, 0.25)} <= set(logged.points)
    assert [math.isnan(float(value)) for name, _, value in logged.points if name == "train/norm"] == [True]
    assert not any(b"hunter2" in file.read_bytes() for file in trainer.root.rglob("*") if file.is_file())
    assert not re.search(rb"\| +torch\.", (trainer.root / "log").read_bytes())

    assert "note" in trainer.start(resumes=True, config=CONFIG | {"lr": 0.25})
    trainer.send(step=2, scalars={"train/loss": 1.5})
    trainer.send(step=3, scalars={"train/loss": 1.25})
    trainer.send(end="finished")
    assert trainer.wait() == (0, [])
    logged = trainer.logged()
    assert (trainer.run_id, logged.config["lr"], logged.end) == (first_id, 0.25, "finished")
    assert [point[1:] for point in logged.points if point[0] == "train/loss"] == [(2, 1.5), (2, 1.5), (3, 1.25)]

    assert "note" in trainer.start(**{PROJECT_VARIABLES[trainer.tracker]: "dusk"})
    trainer.send(step=1, scalars={"train/loss": 2.0})
    trainer.socket.sendall(b'{"step": 2, "sca')
    assert trainer.wait() == (0, [])
    logged = trainer.logged()
    assert trainer.run_id != first_id
    assert (logged.project, logged.points, logged.end) == ("dusk", [("train/loss", 1, 2.0)], "failed")
    assert not any((trainer.root / "cwd").iterdir())


@pytest.mark.parametrize("trainer", ["wandb", "swanlab"], indirect=True)
def test_a_disabled_client(trainer):
    assert "disabled" in trainer.start(WANDB_MODE="disabled", SWANLAB_MODE="disabled")["note"]
    trainer.send(step=1, scalars={"train/loss": 2.0})
    assert trainer.wait() == (0, [])


@pytest.mark.parametrize("tracker", READERS)
def test_a_missing_client(tracker, tmp_path):
    trainer = Trainer(tracker, tmp_path)
    (stale := trainer.folder / f"{tracker}.id").write_text("earlier\n")
    assert f'pip install "gloam[{tracker}]"' in trainer.start(flags=["-S"], PYTHONPATH=str(REPO / "python"))["error"]
    assert trainer.wait() == (1, [])
    assert not stale.exists()


def test_a_client_that_prints_prompts_and_fails(tmp_path):
    (tmp_path / "wandb.py").write_text("def init(**_):\n    input('Your key:')\n")
    trainer = Trainer("wandb", tmp_path)
    assert trainer.start(PYTHONPATH=f"{tmp_path}:{REPO / 'python'}")["error"].startswith("wandb failed with EOFError")
    assert trainer.wait() == (1, [])
    assert "Your key:" in (tmp_path / "log").read_text()


def test_mlflow_replaces_a_run_that_is_gone_and_closes_it_after_a_failure(tmp_path):
    trainer = Trainer("mlflow", tmp_path)
    (trainer.folder / "mlflow.id").write_text("0" * 32)
    assert "note" in trainer.start(resumes=True)
    trainer.send(step=1, scalars={"train/loss": "high"})
    status, (reply,) = trainer.wait()
    assert (status, trainer.logged().end) == (1, "failed")
    assert reply["error"].startswith("mlflow failed with ") and "high" in reply["error"]
