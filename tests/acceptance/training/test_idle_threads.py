"""Threads that share their cores with other programs sleep between loops, since to spin would hold up the whole run."""

import os
import re
import sys
from pathlib import Path

import pytest

import launching
import product

CORES = len(os.sched_getaffinity(0))
SLEEPS_A_STEP = 20  # A step has hundreds of loops. A thread that spins sleeps after hardly any of them.


def sleeps(pid):
    status = Path(f"/proc/{pid}/task/{pid}/status").read_text()
    return int(re.search(r"^voluntary_ctxt_switches:\s*(\d+)", status, re.MULTILINE)[1])


@pytest.mark.skipif(CORES < 2, reason="OpenMP never spins long on one core")
@pytest.mark.skipif(not Path("/proc/self/schedstat").exists(), reason="this system does not count waits for a core")
def test_threads_sleep_while_other_programs_want_the_cores(tmp_path, glm, dataset, monkeypatch):
    for name in ("GOMP_SPINCOUNT", "OMP_WAIT_POLICY"):
        monkeypatch.delenv(name, raising=False)
    two_cores = ["taskset", "--cpu-list", ",".join(map(str, sorted(os.sched_getaffinity(0))[:2]))]
    output = tmp_path / "out"
    training = product.command(*product.training(glm, dataset, output, "--max-steps 100000 --threads 2"))
    busy = [sys.executable, "-c", "while True: pass"]
    with launching.start(tmp_path, [two_cores + words for words in (training, busy, busy)]) as run:

        def sleeps_by(step):
            launching.wait_for(lambda: len(product.steps(output)) >= step, f"step {step}")
            return sleeps(run.processes[0].pid)

        def sleeps_often():
            step = len(product.steps(output)) + 1
            before = sleeps_by(step)
            return sleeps_by(step + 10) - before > 10 * SLEEPS_A_STEP

        launching.wait_for(sleeps_often, "the threads to sleep")
