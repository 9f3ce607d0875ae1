"""No command reads memory that nothing has set. Other tests miss such a read whenever it finds zeros."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

import files
import tiny

pytestmark = pytest.mark.slow

# Reports that lie wholly inside the loader or a library are not gloam's.
SUPPRESSIONS = files.REPO / "tests/memcheck/libraries.supp"
COMMANDS = """\
init --config config.json --save-dtype bfloat16 --output-dir half
export --model half --save-dtype fp8 --output-dir fp8
inspect --model fp8
plan --model fp8
train --model fp8 --dataset rows.jsonl --output-dir lora --max-steps 1 --save-steps 1 \
  --target-modules all-linear,experts
train --resume --output-dir lora --max-steps 2
export --model half --adapter lora/final --output-dir merged-half
export --model fp8 --adapter lora/final --output-dir merged-fp8
train --model half --dataset rows.jsonl --output-dir full --tuner full --eval-dataset rows.jsonl
eval --model full/final --dataset rows.jsonl --logprobs logprobs.jsonl
init --config dense.json --save-dtype bfloat16 --output-dir dense
export --model dense --model-type glm_moe_dsa --output-dir converted
"""


def test_no_command_depends_on_an_unset_value(tmp_path, model):
    assert shutil.which("valgrind"), ".ci/full installs it"
    shutil.copy(model("glm_moe_dsa") / "config.json", tmp_path)
    shutil.copy(model("glm4_moe_lite") / "config.json", tmp_path / "dense.json")
    tiny.write_dataset(tiny.make_samples(0, lengths=[20, 5]), tmp_path / "rows.jsonl")
    program = Path(os.environ["GLOAM_BUILD"]) / "gloam_batch"
    command = ["valgrind", "--quiet", "--error-exitcode=99", f"--suppressions={SUPPRESSIONS}", program]
    result = subprocess.run(command, input=COMMANDS, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr[-8000:]
