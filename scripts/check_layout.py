"""Checks that each folder of src/ uses only those before it, and that none is too large. scripts/lint calls this."""

import re
import sys
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

ORDER = (
    "base kernels tensor formats data device parallel ops model optim objectives weights plan engine methods run "
    "tasks cli bindings"
)
WITHOUT_TORCH = ("base", "kernels")
MOST_SOURCES = 20  # a header and its implementation count as one
INCLUDE = re.compile(r'^#include (?:"(?P<ours>[^"]+)"|<(?P<torch>ATen|c10|torch)/)', re.MULTILINE)


def problems(root: Path) -> Iterator[str]:
    order = ORDER.split()
    files = sorted(file.relative_to(root) for file in root.glob("*/**/*") if file.suffix in (".h", ".cpp", ".cu"))
    for file in files:
        folder = file.parts[0]
        if folder not in order:
            yield f"src/{file}: give {folder}/ its place in scripts/check_layout.py and docs/internals/architecture.md"
            continue
        allowed = order[: order.index(folder) + 1]
        for include in INCLUDE.finditer((root / file).read_text()):
            if include["torch"] and folder in WITHOUT_TORCH:
                yield f"src/{file}: {folder}/ may include no header of torch"
            elif include["ours"] and include["ours"].split("/")[0] not in allowed:
                yield f"src/{file} includes {include['ours']}, but {folder}/ may use only {', '.join(allowed)}"
    for parent, count in Counter(unit.parent for unit in {file.with_suffix("") for file in files}).items():
        if count > MOST_SOURCES:
            yield f"src/{parent} has {count} sources, and the limit is {MOST_SOURCES}. Split it by subject."


if __name__ == "__main__":
    sys.exit("\n".join(problems(Path(sys.argv[1]))) or None)
