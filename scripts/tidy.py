"""Runs clang-tidy in parallel, on the sources that it has not already found clean. scripts/lint calls this.

Most of its time on a source goes into walking torch's headers. So sources that are compiled alike are first tried as
one file. A source with a finding there is then checked alone, and only that result is reported.
"""

import argparse
import functools
import hashlib
import json
import re
import shlex
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
CLANG_TIDY = "clang-tidy-22"
SCAN_DEPS = "clang-scan-deps-22"
# clang-tidy sees the other kernels as the emulator compiles them. These two have no version for the host.
NVCC_ONLY = {ROOT / "src/device/cuda/capability.cu", ROOT / "src/kernels/cuda/wgmma.h"}
START_OF_FINDING = re.compile(r"^(?=\S+:\d+:\d+: (?:error|warning): )", re.MULTILINE)
# The name that a line at the left margin declares, unless it is a member's definition or a test's.
DECLARED = re.compile(
    r"^(?!#|namespace \S* ?\{|template|TEST|\s|//)[^(={;\n]*?(?<![:\w])(\w+)(?: final)?(?: : | ?[(={;])", re.MULTILINE
)
MOST_IN_A_GROUP = 16


@dataclass
class Source:
    path: Path
    commands: list[str] = field(default_factory=list)  # several, if it is compiled for each instruction set
    inputs: set[Path] = field(default_factory=set)  # itself, and the project's headers that it includes


def output_of(*command: str | Path) -> str:
    result = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=False)
    if result.returncode != 0:
        sys.exit(f"{command[0]} failed")
    return result.stdout


def read_sources(build: Path, named: set[Path], jobs: int) -> list[Source]:
    """The sources that are named or include what is, from the compilation database and a scan of their includes."""
    entries = json.loads((build / "compile_commands.json").read_text())
    if named <= {Path(entry["file"]) for entry in entries}:  # no header is named, so the others need no scan
        entries = [entry for entry in entries if Path(entry["file"]) in named]
    sources: dict[str, Source] = {}
    for entry in entries:
        if not Path(entry["file"]).is_relative_to(build):
            sources.setdefault(entry["file"], Source(Path(entry["file"]))).commands.append(entry["command"])

    database = build / "scanned_commands.json"
    database.write_text(json.dumps(entries))
    scan = output_of(SCAN_DEPS, "-compilation-database", database, "-format", "experimental-full", "-j", str(jobs))
    for unit in json.loads(scan)["translation-units"]:
        for command in unit["commands"]:
            if source := sources.get(command["input-file"]):
                ours = (name for name in command["file-deps"] if name.startswith((f"{ROOT}/", f"{build}/")))
                source.inputs.update(Path(name).resolve() for name in ours if not name.endswith(".pch"))
    return [source for source in sources.values() if source.inputs & named]


@functools.cache
def settings() -> str:
    """What every verdict depends on: the tool, its configuration, and torch's version."""
    files = [Path(__file__), ROOT / "requirements-lock.txt", *sorted(ROOT.rglob(".clang-tidy"))]
    return output_of(CLANG_TIDY, "--version") + "".join(file.read_text() for file in files)


def fingerprint(source: Source, build: Path) -> str:
    """Leaves out where the checkout and its build are, so that checkouts share their verdicts."""

    def portable(text: str) -> str:
        return text.replace(str(build), "$BUILD").replace(f"{ROOT}/", "$ROOT/")

    inputs = sorted((portable(str(path)), path.read_text()) for path in source.inputs)
    return hashlib.sha256(repr((settings(), [*map(portable, source.commands)], inputs)).encode()).hexdigest()


def shared_flags(source: Source) -> tuple[str, ...] | None:
    """Nothing for a source that is quick alone, since it has no precompiled header."""
    if len(source.commands) > 1 or "-include-pch" not in source.commands[0]:
        return None
    words = shlex.split(source.commands[0])
    return tuple(words[1 : words.index("-o")])


def form_groups(sources: list[Source]) -> list[list[Source]]:
    """The sources of a group have the same flags, and declare different names."""
    groups: list[tuple[object, set[str], list[Source]]] = []
    for source in sources:
        flags, names = shared_flags(source), set(DECLARED.findall(source.path.read_text()))
        for their_flags, taken, members in groups:
            if flags and flags == their_flags and len(members) < MOST_IN_A_GROUP and taken.isdisjoint(names):
                taken |= names
                members.append(source)
                break
        else:
            groups.append((flags, names, [source]))
    return sorted((members for *_, members in groups), key=len, reverse=True)


def joined(group: list[Source]) -> list[tuple[Source, str]]:
    """Their lines end to end. They are not joined by #include, since some checks look only at the main file."""
    lines: list[tuple[Source, str]] = []
    for source in group:
        earlier = {line for _, line in lines if line.startswith("#include ")}
        lines += [(source, line) for line in source.path.read_text().splitlines() if line not in earlier]
    return lines


def run_tidy(*arguments: str | Path) -> subprocess.CompletedProcess[str]:
    return subprocess.run([CLANG_TIDY, "--quiet", *arguments], capture_output=True, text=True, check=False)


def find_suspects(group: list[Source]) -> list[Source]:
    """Those with a finding when they are one file. A finding in a header makes suspects of all."""
    lines = joined(group)
    with tempfile.NamedTemporaryFile("w", suffix=".cpp") as file:
        file.write("".join(f"{line}\n" for _, line in lines))
        file.flush()
        flags = [*shared_flags(group[0]), *{f"-iquote{source.path.parent}" for source in group}]
        result = run_tidy(f"--config-file={ROOT / '.clang-tidy'}", file.name, "--", *flags)
    if result.returncode == 0:
        return []
    numbers = re.findall(rf"^{re.escape(file.name)}:(\d+):\d+: error: ", result.stdout, re.MULTILINE)
    return [source for source in group if any(lines[int(number) - 1][0] is source for number in numbers)] or group


def lint(group: list[Source], build: Path, cache: Path) -> list[str]:
    """Returns the findings, and remembers the sources that have none."""
    keys = [fingerprint(source, build) for source in group]
    print(*(source.path.relative_to(ROOT) for source in group), flush=True)
    if len(group) == 1:
        result = run_tidy("-p", build, group[0].path)
        if result.returncode != 0:
            return START_OF_FINDING.split(result.stdout or result.stderr)
    elif suspects := find_suspects(group):
        # An error may have hidden the findings of the others.
        parts = [*([suspect] for suspect in suspects), [source for source in group if source not in suspects]]
        return [finding for part in parts if part for finding in lint(part, build, cache)]
    for source, key in zip(group, keys, strict=True):
        if fingerprint(source, build) == key:  # or else it was edited meanwhile
            (cache / key).touch()
    return []


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--build", type=Path, required=True, help="a folder configured with clang")
    parser.add_argument("--cache", type=Path, required=True, help="where clean results are kept")
    parser.add_argument("--jobs", type=int, required=True)
    parser.add_argument("files", type=Path, nargs="+", help="a header stands for the sources that include it")
    args = parser.parse_args()

    named = {file.resolve() for file in args.files} - NVCC_ONLY
    sources = read_sources(args.build, named, args.jobs)
    if unbuilt := named.difference(*(source.inputs for source in sources)):
        sys.exit(f"no target compiles or includes {', '.join(map(str, sorted(unbuilt)))}")
    args.cache.mkdir(exist_ok=True)
    unchecked = [source for source in sources if not (args.cache / fingerprint(source, args.build)).exists()]

    seen = set()  # a finding in a header comes from every source that includes it
    with ThreadPoolExecutor(args.jobs) as pool:
        for findings in pool.map(lambda group: lint(group, args.build, args.cache), form_groups(unchecked)):
            for finding in findings:
                if finding not in seen:
                    seen.add(finding)
                    print(finding, end="", flush=True)
    return 1 if seen else 0


if __name__ == "__main__":
    sys.exit(main())
