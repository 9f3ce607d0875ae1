"""The installed `gloam` command: it tells the program where this environment's torch and Python are, and becomes it."""

import os
import signal
import sys
from pathlib import Path

from gloam_native import InstallationError, compiled_file, matching_torch


def program_environment(torch: Path) -> dict[str, str]:
    # Some builds of torch keep their OpenMP runtime in torch.libs.
    folders = [str(folder) for folder in (torch / "lib", torch.with_name("torch.libs")) if folder.is_dir()]
    if inherited := os.environ.get("LD_LIBRARY_PATH"):
        folders.append(inherited)
    python = os.environ.get("GLOAM_PYTHON") or sys.executable
    return os.environ | {"LD_LIBRARY_PATH": os.pathsep.join(folders), "GLOAM_PYTHON": python}


def main() -> None:
    # Python ignores these two as it starts, and the program would inherit that.
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    try:
        program = compiled_file("gloam")
        os.execve(program, [str(program), *sys.argv[1:]], program_environment(matching_torch()))
    except (InstallationError, OSError) as error:
        sys.exit(f"gloam: error: {error}")
