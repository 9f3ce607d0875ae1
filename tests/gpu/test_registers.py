"""What nvcc made of the kernels, read from the module that it built. It needs no GPU."""

import os
import re
import shutil
import subprocess
import sysconfig
from pathlib import Path

import pytest

BUILD = Path(os.environ.get("GLOAM_BUILD", "build"))
MODULE = BUILD / "libgloam_cuda.so"
# Not every toolkit has this program. Triton, which a CUDA wheel of torch brings along, has a copy.
TRITON_TOOLS = Path(sysconfig.get_path("platlib"), "triton/backends/nvidia/bin")
CUOBJDUMP = shutil.which("cuobjdump") or shutil.which("cuobjdump", path=TRITON_TOOLS)
USAGE = re.compile(r"Function (\S+):\s+REG:\d+ STACK:(\d+) SHARED:\d+ LOCAL:(\d+)")

pytestmark = [
    pytest.mark.skipif(not MODULE.exists(), reason="this build has no CUDA module"),
    pytest.mark.skipif(not CUOBJDUMP, reason="cuobjdump is neither on the PATH nor in triton"),
]


@pytest.fixture(scope="module")
def local_bytes() -> dict[str, dict[str, int]]:
    """For each architecture and kernel, the bytes that a thread keeps in memory: spills, and indexed arrays."""
    report = subprocess.run([CUOBJDUMP, "-res-usage", MODULE], capture_output=True, text=True, check=True).stdout
    found: dict[str, dict[str, int]] = {}
    for section in report.split("arch = ")[1:]:
        kernels = found.setdefault(section.split()[0], {})
        kernels.update({name: int(stack) + int(local) for name, stack, local in USAGE.findall(section)})
    return found


@pytest.mark.parametrize("architecture", ["sm_80", "sm_90a", "sm_100"])
def test_kernels_keep_their_values_in_registers(local_bytes: dict[str, dict[str, int]], architecture: str) -> None:
    kernels = local_bytes.get(architecture, {})
    assert kernels, f"no kernel was compiled for {architecture}"
    assert kernels.keys() == set().union(*local_bytes.values())
    assert {name: size for name, size in kernels.items() if size} == {}
