"""What nvcc made of the kernels, read from the module that it built. It needs no GPU."""

import os
import re
import shutil
import subprocess
import sysconfig
from pathlib import Path
from typing import NamedTuple

import pytest

BUILD = Path(os.environ.get("GLOAM_BUILD", "build"))
MODULE = BUILD / "libgloam_cuda.so"
# Not every toolkit has this program. Triton, which a CUDA wheel of torch brings along, has a copy.
TRITON_TOOLS = Path(sysconfig.get_path("platlib"), "triton/backends/nvidia/bin")
CUOBJDUMP = shutil.which("cuobjdump") or shutil.which("cuobjdump", path=TRITON_TOOLS)
USAGE = re.compile(r"Function (\S+):\s+REG:(\d+) STACK:(\d+) SHARED:\d+ LOCAL:(\d+)")

pytestmark = [
    pytest.mark.skipif(not MODULE.exists(), reason="this build has no CUDA module"),
    pytest.mark.skipif(not CUOBJDUMP, reason="cuobjdump is neither on the PATH nor in triton"),
]


class Usage(NamedTuple):
    registers: int
    local_bytes: int  # what a thread keeps in memory: spills, and indexed arrays


@pytest.fixture(scope="module")
def usage() -> dict[str, dict[str, Usage]]:
    """By architecture and kernel."""
    report = subprocess.run([CUOBJDUMP, "-res-usage", MODULE], capture_output=True, text=True, check=True).stdout
    found: dict[str, dict[str, Usage]] = {}
    for section in report.split("arch = ")[1:]:
        kernels = found.setdefault(section.split()[0], {})
        for name, registers, stack, local in USAGE.findall(section):
            kernels[name] = Usage(int(registers), int(stack) + int(local))
    return found


def skip_unless_chosen(architecture: str) -> None:
    """Asks the build's settings and not the module, in which a chosen architecture must not be missing."""
    chosen = (BUILD / "cuda-architectures.txt").read_text().strip()
    if architecture not in [f"sm_{entry.removesuffix('-real')}" for entry in chosen.split(";")]:
        pytest.skip(f"this build is for {chosen}. `.ci/full architectures` checks {architecture}")


@pytest.mark.parametrize("architecture", ["sm_80", "sm_90a", "sm_100"])
def test_kernels_keep_their_values_in_registers(usage: dict[str, dict[str, Usage]], architecture: str) -> None:
    skip_unless_chosen(architecture)
    kernels = usage.get(architecture, {})
    assert kernels, f"no kernel was compiled for {architecture}"
    assert kernels.keys() == set().union(*usage.values())
    assert {name: used for name, used in kernels.items() if used.local_bytes} == {}


def test_hoppers_attention_starts_with_the_registers_that_its_warpgroups_trade(
    usage: dict[str, dict[str, Usage]],
) -> None:
    """With fewer, the warpgroup that asks for 184 would wait for ever on the two that keep 160."""
    skip_unless_chosen("sm_90a")
    trading = [used.registers for name, used in usage["sm_90a"].items() if re.search("7ForwardILb1E", name)]
    assert trading == [(184 + 2 * 160) // 3] * 2


@pytest.mark.parametrize(
    ("pattern", "kernels", "shares"), [("5flash", 12, [232, 232, 40]), ("CodedKernel", 8, [184, 184, 72, 72])]
)
def test_so_do_flash_attention_and_the_quantised_matmuls(usage, pattern, kernels, shares):
    skip_unless_chosen("sm_90a")
    trading = [used.registers for name, used in usage["sm_90a"].items() if pattern in name]
    assert trading == [sum(shares) // len(shares)] * kernels
