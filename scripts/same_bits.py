"""Shows that two builds of gloam compute the same bits, as a change that only rearranges the code must.

    ~/.cache/gloam/venv/bin/python scripts/same_bits.py OLD_BUILD_FOLDER NEW_BUILD_FOLDER

Each folder holds gloam and gloam_mock_gpu.so. Both run a fixed set of commands on the tests' tiny models.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import transformers

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT / "tests/acceptance/support"))

import tiny  # noqa: E402

transformers.logging.disable_progress_bar()

DATA = "--dataset data.jsonl --micro-batch-tokens 60"
TRAIN = f"train {DATA} --batch-size 4 --max-steps 3 --save-steps 2 --learning-rate 0.01 --output-dir OUT"
LAYOUTS = {
    "lora": "--nproc 4 --context-parallel 2 --zero 3 --recompute layer",
    "full": "--nproc 4 --tensor-parallel 2 --pipeline-parallel 2 --recompute partial",
}
PRETRAIN = "--tuner full --optimizer muon --qk-clip 2 --router-bias-rate 0.01 --indexer-loss-coef 1 --mtp-loss-coef 0.3"
GPU = "--device cuda --max-length 24 --overlong truncate"
VARYING = ("step_seconds", "peak_memory_bytes", "peak_device_memory_bytes")


def commands() -> Iterator[str]:
    for family in tiny.FAMILIES:
        for tuner, layout in LAYOUTS.items():
            yield f"{TRAIN} --model {family} --tuner {tuner}"
            yield f"{TRAIN} --model {family} --tuner {tuner} {layout}"
        yield f"{TRAIN} --model {family} --dtype bfloat16 --recompute nested"
        yield f"eval {DATA} --model {family} --logprobs OUT/logprobs.jsonl --json"
    for layout in ("", "--nproc 4 --pipeline-parallel 2 --expert-parallel 2"):
        yield f"{TRAIN} --model chat {PRETRAIN} {layout}"
        yield f"{TRAIN} --model glm_moe_dsa --tuner indexer {layout}"
        yield f"{TRAIN} --model fp8 --target-modules all-linear,experts --nora on {layout}"
        yield f"{TRAIN} --model fp8 --target-modules all-linear,experts {GPU} --offload base,optimizer {layout}"
        yield f"{TRAIN} --model glm5_next --tuner full --optimizer muon {GPU} {layout}"
        yield f"index-search {DATA} --model glm_moe_dsa --keep 1 --json {layout}"
        yield f"verify {DATA} --model glm_moe_dsa --batch-size 4 --tuner full --qk-clip 2 --json {layout}"
    for family in ("glm_moe_dsa", "glm5_next"):
        for devices in ("--device cpu --devices 2", "--device-memory 1600MiB --devices 4"):
            yield f"plan --model {family} {devices} --json"
    yield "generate --model chat --prompt Dusk --max-new-tokens 40 --temperature 1 --json"


def write_inputs(work: Path, gloam: Path) -> None:
    for family in tiny.FAMILIES:
        tiny.write_model(family, work / family)
    tiny.write_fp8(work / "glm_moe_dsa", work / "fp8", block=32)
    tiny.write_dataset(tiny.make_samples(0), work / "data.jsonl")
    config = shutil.copytree(ROOT / "examples/tiny-glm", work / "config") / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"num_nextn_predict_layers": 1}))
    subprocess.run([gloam, "init", "--config", config, "--output-dir", work / "chat"], check=True, capture_output=True)


def outcome(build: Path, command: str, work: Path) -> dict[str, object]:
    """What the command prints and writes, apart from times and sizes in memory."""
    variables = os.environ | {"OMP_NUM_THREADS": "1", "GLOAM_CACHE": str(work / "cache")}
    if GPU in command:
        variables["GLOAM_GPU_MODULE"] = str(build / "gloam_mock_gpu.so")
    out = Path(tempfile.mkdtemp(dir=work))
    words = [build / "gloam", *command.replace("OUT", out.name).split()]
    result = subprocess.run(words, cwd=work, env=variables, capture_output=True, text=True, check=False)
    if result.returncode != 0:
        sys.exit(f"{build}/gloam {command} failed:\n{result.stderr}")
    found: dict[str, object] = {"stdout": result.stdout.replace(out.name, "OUT")}
    for file in out.rglob("*"):
        if file.name == "metrics.jsonl":
            found[file.name] = [json.loads(line) | dict.fromkeys(VARYING) for line in file.read_text().splitlines()]
        elif file.suffix in (".safetensors", ".jsonl"):
            found[str(file.relative_to(out))] = file.read_bytes()
    return found


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("builds", type=lambda path: Path(path).resolve(), nargs=2, metavar="BUILD_FOLDER")
    builds = parser.parse_args().builds
    differing = 0
    with tempfile.TemporaryDirectory() as name, ThreadPoolExecutor(len(builds)) as pool:
        work = Path(name)
        write_inputs(work, builds[0] / "gloam")
        for command in commands():
            old, new = pool.map(outcome, builds, [command] * 2, [work] * 2)
            if unequal := sorted(key for key in old | new if old.get(key) != new.get(key)):
                differing += 1
                print(f"gloam {command}\n  differs in {', '.join(unequal)}")
    print(f"{differing} of {len(list(commands()))} commands differ.")
    return 1 if differing else 0


if __name__ == "__main__":
    sys.exit(main())
