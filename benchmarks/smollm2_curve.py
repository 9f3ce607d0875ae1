"""Fine-tunes SmolLM2 with gloam, and with transformers and PEFT, and fails unless both give the same loss curve.

    python benchmarks/smollm2_curve.py --gloam build/gloam
    python benchmarks/smollm2_curve.py --write-data chats.jsonl    # only write the conversations

The conversations are those of the ChatterBot corpus, by Gunther Cox and its contributors, under the BSD licence:
https://github.com/gunthercox/chatterbot-corpus. pip fetches it, and nothing of it is installed or run.
"""

import argparse
import json
import os
import random
import shlex
import subprocess
import sys
import tempfile
import time
import zipfile
from pathlib import Path
from typing import Any

import yaml  # type: ignore[import-untyped]

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CORPUS = "chatterbot-corpus==1.3.3"
TOPICS = ["ai", "botprofile", "computers", "conversations", "emotion", "food", "greetings", "psychology"]
PROMPTS = ["What is your favorite food?", "Are you a robot?", "Do you ever get angry?"]
STEPS, BATCH, RATE = 20, 8, 1e-3
# Float32 sums in another order move a loss by about 1e-6, and AdamW magnifies that wherever a gradient is near zero.
# A step has some 100 labels, so a single wrong one moves its loss by about 1e-2.
TOLERANCE = 1e-3

Messages = list[dict[str, str]]


def write_data(file: Path) -> None:
    """One epoch of short conversations. The two speakers of each become user and assistant."""
    with tempfile.TemporaryDirectory() as folder:
        download = ["download", "--quiet", "--disable-pip-version-check", "--no-deps", "--only-binary=:all:"]
        subprocess.run([sys.executable, "-m", "pip", *download, "--dest", folder, CORPUS], check=True)
        with zipfile.ZipFile(next(Path(folder).glob("*.whl"))) as wheel:
            topics = [yaml.safe_load(wheel.read(f"chatterbot_corpus/data/english/{name}.yml")) for name in TOPICS]
    talks = [talk[:4] if len(talk) >= 4 else talk[:2] for topic in topics for talk in topic["conversations"]]
    short = [talk for talk in talks if len(talk) >= 2 and len(" ".join(talk)) <= 200]
    with file.open("w", encoding="utf-8") as rows:
        for talk in random.Random(0).sample(short, STEPS * BATCH):
            messages = [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(talk)]
            print(json.dumps({"messages": messages}), file=rows)


def encode(tokenizer: Any, messages: Messages) -> dict[str, list[int]]:
    """Loss on each answer, through the end token that closes it."""
    ids = tokenizer.apply_chat_template(messages, return_dict=False)
    labels = [-100] * len(ids)
    for answer in range(1, len(messages), 2):
        start = len(tokenizer.apply_chat_template(messages[:answer], add_generation_prompt=True, return_dict=False))
        end = ids.index(tokenizer.eos_token_id, start) + 1
        labels[start:end] = ids[start:end]
    return {"input_ids": ids, "labels": labels}


def train_peer(work: Path) -> None:
    """gloam's defaults in torch's terms, with a line of metrics a step on stdout."""
    # Imported here, because a child process starts with its parent's peak memory as its own.
    import peft
    import torch
    import transformers

    transformers.logging.disable_progress_bar()  # type: ignore[no-untyped-call]
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    base = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    model = peft.PeftModel.from_pretrained(base, work / "start/final", is_trainable=True).train()
    factors = [factor for factor in model.parameters() if factor.requires_grad]
    optimizer = torch.optim.AdamW(factors, lr=RATE, weight_decay=0)
    schedule = transformers.get_cosine_schedule_with_warmup(optimizer, 0, STEPS)
    samples = [encode(tokenizer, row["messages"]) for row in read_lines((work / "chats.jsonl").read_text())]
    collate = transformers.DataCollatorForSeq2Seq(tokenizer)
    for first in range(0, len(samples), BATCH):
        loss = model(**collate(samples[first : first + BATCH]), use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(factors, 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        print(json.dumps({"loss": loss.item()}))


def read_lines(text: str) -> list[dict[str, Any]]:
    return [json.loads(line) for line in text.splitlines()]


def run(*words: object) -> tuple[str, str]:
    """A command's output, and what it cost from start to exit."""
    command = [str(word) for word in words]
    print("$", shlex.join(command), file=sys.stderr)
    started = time.monotonic()
    with tempfile.TemporaryFile("w+") as output:
        process = subprocess.Popen(command, stdout=output)
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(status)
        if process.returncode != 0:
            sys.exit(f"{command[0]} ended with status {process.returncode}")
        output.seek(0)
        seconds, processor = time.monotonic() - started, usage.ru_utime + usage.ru_stime
        return output.read(), f"{seconds:.0f} s, {processor:.0f} s of CPU, {usage.ru_maxrss / 2**20:.2f} GiB at peak"


def compare(gloam: str, work: Path) -> None:
    write_data(work / "chats.jsonl")
    train = [gloam, "train", "--model", MODEL, "--dataset", work / "chats.jsonl", "--no-shuffle"]
    # At a rate of 0 gloam saves the adapter that it starts from, which its seed alone decides.
    run(*train, "--output-dir", work / "start", "--learning-rate", 0, "--max-steps", 1)
    _, own_cost = run(*train, "--output-dir", work / "tuned", "--learning-rate", RATE, "--batch-size", BATCH)
    peer_metrics, peer_cost = run(sys.executable, __file__, "--peer", work)
    own, peer = (
        [step["loss"] for step in read_lines(text)]
        for text in ((work / "tuned/metrics.jsonl").read_text(), peer_metrics)
    )
    generate = [gloam, "generate", "--model", MODEL, "--max-new-tokens", 40, "--prompt"]
    before = [run(*generate, prompt)[0].strip() for prompt in PROMPTS]
    after = [run(*generate, prompt, "--adapter", work / "tuned/final")[0].strip() for prompt in PROMPTS]

    differences = [abs(ours - theirs) for ours, theirs in zip(own, peer, strict=True)]
    print("step     gloam      PEFT  difference")
    for step, (ours, theirs, difference) in enumerate(zip(own, peer, differences, strict=True), 1):
        print(f"{step:4}  {ours:8.5f}  {theirs:8.5f}  {difference:10.1e}")
    print(f"\nlargest difference: {max(differences):.1e}, against a tolerance of {TOLERANCE:.0e}")
    print(f"gloam:              {own_cost}\ntransformers, PEFT: {peer_cost}")
    for prompt, old, new in zip(PROMPTS, before, after, strict=True):
        print(f"\n{prompt}\n  before: {old!r}\n  after:  {new!r}")
    if not all(difference <= TOLERANCE for difference in differences):
        sys.exit("The loss curves differ.")
    if any(old == new for old, new in zip(before, after, strict=True)):
        sys.exit("The adapter left an answer as it was.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument(
        "--gloam", default=os.environ.get("GLOAM", "gloam"), help="the binary (default: $GLOAM, or gloam)"
    )
    parser.add_argument("--write-data", type=Path, metavar="FILE", help="write the conversations there, and stop")
    parser.add_argument("--peer", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.write_data:
        write_data(arguments.write_data)
    elif arguments.peer:
        train_peer(arguments.peer)
    else:
        with tempfile.TemporaryDirectory() as work:
            compare(arguments.gloam, Path(work))


if __name__ == "__main__":
    main()
