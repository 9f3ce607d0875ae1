"""Builds gloam with one source file patched, so that a test can plant a bug that the shipped program cannot have."""

import json
import os
import re
import shlex
import subprocess
from dataclasses import dataclass
from pathlib import Path

import pytest


@dataclass(frozen=True)
class Patch:
    file: str  # The path is relative to src/.
    old: str
    new: str


def call(words: list[str], folder: Path) -> str:
    result = subprocess.run(words, cwd=folder, capture_output=True, text=True, check=False)
    assert result.returncode == 0, f"{shlex.join(words)}\n{result.stderr[-4000:]}"
    return result.stdout


def with_output(words: list[str], output: Path) -> list[str]:
    at = words.index("-o") + 1
    return [*words[:at], str(output), *words[at + 1 :]]


def compile_patched(patch: Patch, build: Path, work: Path) -> Path:
    entries = json.loads((build / "compile_commands.json").read_text())
    [entry] = [entry for entry in entries if entry["file"].endswith(f"/src/{patch.file}")]
    text = Path(entry["file"]).read_text()
    assert text.count(patch.old) == 1, f"src/{patch.file} has changed. Plant this bug anew, in place of: {patch.old}"
    source = work / Path(patch.file).name
    source.write_text(text.replace(patch.old, patch.new))
    words = [str(source) if word == entry["file"] else word for word in shlex.split(entry["command"])]
    call([*with_output(words, source.with_suffix(".o")), "-w"], Path(entry["directory"]))
    return source.with_suffix(".o")


def build_with(patch: Patch, work: Path) -> Path:
    """The patched object comes ahead of the static libraries, so the linker never takes the original from them."""
    if "GLOAM_BUILD" not in os.environ:
        pytest.skip("set GLOAM_BUILD to gloam's Ninja build folder, from which the bugs are planted")
    build = Path(os.environ["GLOAM_BUILD"])
    patched = compile_patched(patch, build, work)
    steps = call(["ninja", "-t", "commands", "gloam"], build).splitlines()[-1].split("&&")
    [link] = [shlex.split(step) for step in steps if " -o " in step]
    link = with_output(link, work / "gloam")
    link.insert(link.index("-o"), str(patched))
    # Newer CMake has the linker list what it read, in a file that belongs to the real program.
    call([re.sub("--dependency-file=.*", f"--dependency-file={work}/link.d", word) for word in link], build)
    return work / "gloam"
