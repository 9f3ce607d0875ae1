"""How `gloam prepare` scales: its time and memory on N and 10 N short conversations, and a second start on the latter.

    python benchmarks/prepare.py build/gloam [N]

The model is the example's, with a plain template of GLM's form. Processor time is that of gloam and all its children,
so it holds on a busy machine too. Memory is that of the largest of those processes.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

MODEL = Path(__file__).parents[1] / "examples/tiny-glm"
TEMPLATE = (
    "[gMASK]<sop>{% for m in messages %}<|{{ m['role'] }}|>{{ m['content'] }}{% endfor %}"
    "{{ '<|assistant|>' if add_generation_prompt }}"
)


def write_conversations(file: Path, count: int) -> Path:
    with file.open("w") as rows:
        for number in range(count):
            texts = {"user": f"What comes after {number}?", "assistant": f"It is {number + 1}."}
            print(
                json.dumps({"messages": [{"role": role, "content": text} for role, text in texts.items()]}), file=rows
            )
    return file


def measure(title: str, gloam: str, dataset: Path) -> tuple[float, float]:
    work = dataset.parent
    command = [gloam, "prepare", "--model", MODEL, "--dataset", dataset, "--chat-template", work / "template.jinja"]
    start = time.monotonic()
    child = subprocess.Popen(command, env=os.environ | {"GLOAM_CACHE": str(work)}, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(child.pid, 0)
    wall, processor = time.monotonic() - start, usage.ru_utime + usage.ru_stime
    if status != 0:
        sys.exit("gloam failed")
    print(f"{title}: {wall:.2f} s, {processor:.2f} s of processor time, {usage.ru_maxrss / 1024:.0f} MiB", flush=True)
    return wall, processor


def main() -> None:
    gloam, count = sys.argv[1], int(sys.argv[2]) if len(sys.argv) > 2 else 100_000
    with tempfile.TemporaryDirectory() as folder:
        work = Path(folder)
        (work / "template.jinja").write_text(TEMPLATE)
        many, few = (write_conversations(work / f"{size}.jsonl", size) for size in (10 * count, count))
        small = measure(f"{count:,} conversations", gloam, few)
        large = measure(f"{10 * count:,} conversations", gloam, many)
        print(f"ratio: {large[0] / small[0]:.2f} in time, {large[1] / small[1]:.2f} in processor time")
        measure("a second start", gloam, many)


if __name__ == "__main__":
    main()
