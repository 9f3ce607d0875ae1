"""What it costs a tiny model when idle threads spin, sleep, or adapt as gloam's do, on free cores and on shared ones.

    python benchmarks/idle_threads.py

The command under test is $GLOAM, or else `gloam`. Nothing else should be running.
"""

import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest.mock import patch

from jobs import CHAT, NARROW, train, write_data, write_model

POLICIES = {"adapting": {}, "spinning": {"GOMP_SPINCOUNT": "300000"}, "sleeping": {"OMP_WAIT_POLICY": "passive"}}
ROUNDS = 3


def compare(work: Path, cores: str) -> None:
    """The policies take turns, so that the machine's drift falls on all alike."""
    seconds: dict[str, list[float]] = {name: [] for name in POLICIES}
    for _ in range(ROUNDS):
        for name, variables in POLICIES.items():
            with patch.dict(os.environ, variables):
                steps = train(work, "run", f"--batch-size {len(CHAT)} --max-steps 40")
            seconds[name].append(sum(step["step_seconds"] for step in steps))
    medians = {name: statistics.median(times) for name, times in seconds.items()}
    for name, median in medians.items():
        print(f"{cores}, {name}: {median:.2f} s, {median / medians['adapting']:.2f} of adapting", flush=True)


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        work = Path(folder)
        write_model(work, NARROW)
        write_data(work, CHAT, vocabulary=256)
        compare(work, "free cores")
        with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as busy:
            try:
                compare(work, "one core shared")
            finally:
                busy.kill()


if __name__ == "__main__":
    main()
