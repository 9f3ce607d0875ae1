"""MLflow, with as much of it as mlflow-skinny has."""

import json
import os
import re
import time

import mlflow
from mlflow.entities import Metric
from mlflow.exceptions import MlflowException

from gloam_worker.trackers.run import PROJECT, End, Point, Start, fitted, set_defaults, without_credentials

_STATUSES = {End.FINISHED: "FINISHED", End.STOPPED: "KILLED", End.FAILED: "FAILED"}
_REFUSED = re.compile(r"[^/\w.\- :]|^[./]|[./]$")


class ClientRun:
    def __init__(self, start: Start) -> None:
        store = start.folder / "mlflow"
        # The client's own default is SQLite, which mlflow-skinny cannot write.
        set_defaults(MLFLOW_TRACKING_URI=store.as_uri(), MLFLOW_ALLOW_FILE_STORE="true")
        if not os.environ.get("MLFLOW_EXPERIMENT_ID"):
            set_defaults(MLFLOW_EXPERIMENT_NAME=PROJECT)
        self._client = mlflow.MlflowClient()
        if start.earlier_id and self._has_run(start.earlier_id):
            set_defaults(MLFLOW_RUN_ID=start.earlier_id)
        run = mlflow.start_run(run_name=None if os.environ.get("MLFLOW_RUN_ID") else start.name)
        self.id = run.info.run_id
        _log_config(start.config, run.data.params)
        uri = without_credentials(mlflow.get_tracking_uri())
        if uri.startswith(("http://", "https://")):
            page = f"{uri.rstrip('/')}/#/experiments/{run.info.experiment_id}/runs/{self.id}"
            self.place = f"mlflow shows the run at {page}"
        else:
            self.place = f"mlflow keeps the run {self.id} in {store if uri == store.as_uri() else uri}"

    def log(self, points: list[Point]) -> None:
        """In one batch, as each request waits for the server."""
        now = time.time_ns() // 10**6
        metrics = [Metric(_key(name), value, now, step) for step, scalars in points for name, value in scalars.items()]
        self._client.log_batch(self.id, metrics)

    def close(self, end: End) -> None:
        mlflow.end_run(_STATUSES[end])

    def _has_run(self, run_id: str) -> bool:
        """It may have been deleted, or be in another store."""
        try:
            return bool(self._client.get_run(run_id).info.lifecycle_stage == "active")
        except MlflowException as error:
            if error.error_code != "RESOURCE_DOES_NOT_EXIST":
                raise
            return False


def _log_config(config: dict[str, object], earlier: dict[str, str]) -> None:
    """A parameter can never change, so an option that a resume changes becomes a tag."""
    texts = {
        _key(option): value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
        for option, value in config.items()
    }
    mlflow.log_params({key: text for key, text in texts.items() if key not in earlier})
    mlflow.set_tags({f"resumed.{key}": text for key, text in texts.items() if earlier.get(key, text) != text})


def _key(name: str) -> str:
    """With one slash at most: the local store takes it for a path, where `a/b` cannot be beside `a/b/c`."""
    section, slash, rest = name.partition("/")
    return fitted(section + slash + rest.replace("/", ":"), _REFUSED)
