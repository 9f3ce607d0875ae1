"""Scores SmolLM2 with lm-evaluation-harness through gloam and through transformers, and compares every response.

Usage: PYTHONPATH=python python benchmarks/harness_scores.py [--nproc N] [--chat]

The items are model-written. It fails if a text or an is_greedy differs, or a log-likelihood by more than TOLERANCE.
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path
from typing import Any

import lm_eval
from lm_eval.models.huggingface import HFLM
from lm_eval.tasks import TaskManager

from gloam.harness import GloamLM

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOLERANCE = 1e-3
# The start of a sentence, its right ending, and two wrong ones.
ITEMS = """\
The capital of France is|Paris|Lyon|Rome
The capital of Australia is|Canberra|Sydney|Melbourne
The capital of Canada is|Ottawa|Toronto|Vancouver
The largest planet in the solar system is|Jupiter|Saturn|the Earth
The planet closest to the Sun is|Mercury|Venus|Mars
The chemical symbol for gold is|Au|Ag|Gd
Water is made of hydrogen and|oxygen|carbon|helium
For photosynthesis, plants take in|carbon dioxide|nitrogen gas|pure oxygen
The author of Hamlet is|William Shakespeare|Charles Dickens|Jane Austen
The Mona Lisa was painted by|Leonardo da Vinci|Vincent van Gogh|Claude Monet
The theory of relativity was developed by|Albert Einstein|Isaac Newton|Niels Bohr
The largest ocean on Earth is the|Pacific Ocean|Atlantic Ocean|Indian Ocean
The highest mountain above sea level is|Mount Everest|Mont Blanc|Kilimanjaro
The number of legs on a spider is|eight|six|four
Seven times eight equals|56|54|63
The square root of 81 is|9|8|3
The day after Tuesday is|Wednesday|Monday|Thursday
The opposite of ancient is|modern|old|large
A young kangaroo is called a|joey|calf|cub
The main language of Brazil is|Portuguese|Spanish|French
The currency of Japan is the|yen|won|dollar
Blue and yellow paint mix to make|green|purple|orange
The Second World War ended in|1945|1939|1918
The time just after sunset is called|dusk|dawn|noon
"""
ASKING = dict(doc_to_text="{{start}}", doc_to_target="{{choices[0]}}")
TASKS: dict[str, dict[str, Any]] = {
    "choose": ASKING | dict(output_type="multiple_choice", doc_to_choice="choices", doc_to_target=0),
    "score": ASKING | dict(output_type="loglikelihood", doc_to_target=" {{choices[0]}}"),
    "roll": dict(output_type="loglikelihood_rolling", doc_to_text="", doc_to_target="{{start}} {{choices[0]}}."),
    "write": ASKING
    | dict(
        output_type="generate_until",
        generation_kwargs=dict(until=[".", ",", "\n"], max_gen_toks=12),
        metric_list=[dict(metric="exact_match", aggregation="mean", higher_is_better=True, regexes_to_ignore=["^ "])],
    ),
}


def write_tasks(folder: Path) -> None:
    items = [line.split("|") for line in ITEMS.splitlines()]
    rows = folder / "items.jsonl"
    rows.write_text("".join(json.dumps(dict(start=start, choices=choices)) + "\n" for start, *choices in items))
    data = dict(data_files=dict(test=str(rows)), cache_dir=str(folder / "cache"))
    for name, task in TASKS.items():
        common = dict(task=name, dataset_path="json", dataset_kwargs=data, test_split="test")
        (folder / f"{name}.yaml").write_text(json.dumps(common | task))


def flat(value: Any) -> list[Any]:
    return [leaf for each in value for leaf in flat(each)] if isinstance(value, list | tuple) else [value]


def evaluate(model: Any, folder: Path, chat: bool) -> tuple[dict[str, float], list[Any]]:
    """The scores, and all that the model answered."""
    manager = TaskManager(include_path=str(folder), include_defaults=False)
    found = lm_eval.simple_evaluate(
        model=model, tasks=list(TASKS), task_manager=manager, bootstrap_iters=0, apply_chat_template=chat
    )
    scores = {
        f"{name} {metric.removesuffix(',none')}": value
        for name in TASKS
        for metric, value in found["results"][name].items()
        if metric.endswith(",none") and "stderr" not in metric
    }
    return scores, flat([sample["resps"] for name in TASKS for sample in found["samples"][name]])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nproc", type=int, default=1)
    parser.add_argument("--chat", action="store_true", help="apply the chat template")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as work:
        write_tasks(Path(work))
        with GloamLM(model=MODEL, dtype="float32", device="cpu", nproc=options.nproc) as model:
            scores, ours = evaluate(model, Path(work), options.chat)
        expected, theirs = evaluate(HFLM(MODEL, dtype="float32", device="cpu"), Path(work), options.chat)

    print(f"{'':24}{'gloam':>14}{'transformers':>14}")
    for name, score in scores.items():
        print(f"{name:24}{score:14.7g}{expected[name]:14.7g}")
    pairs = list(zip(ours, theirs, strict=True))
    gaps = [abs(one - other) for one, other in pairs if isinstance(other, float)]
    print(f"{len(gaps)} log-likelihoods differ by at most {max(gaps):.1e}.")
    for kind, name in ((bool, "values of is_greedy"), (str, "generated texts")):
        same = [one == other for one, other in pairs if isinstance(other, kind)]
        print(f"{sum(same)} of {len(same)} {name} are the same.")
    if max(gaps) > TOLERANCE or any(one != other for one, other in pairs if not isinstance(other, float)):
        sys.exit("The responses differ.")


if __name__ == "__main__":
    main()
