"""What TRL's own trainers compute: plain SGD in float32, with one micro-batch a step."""

import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import datasets
import peft
import transformers
import trl

import reference
import tiny
from tiny import Tensors

with warnings.catch_warnings(action="ignore"):  # TRL warns that these may change.
    from trl.experimental import cpo, orpo

SEED = 0
TRAINERS = {
    "dpo": (trl.DPOTrainer, trl.DPOConfig),
    "kto": (trl.KTOTrainer, trl.KTOConfig),
    "cpo": (cpo.CPOTrainer, cpo.CPOConfig),
    "orpo": (orpo.ORPOTrainer, orpo.ORPOConfig),
    "grpo": (trl.GRPOTrainer, trl.GRPOConfig),
}
PLAIN = dict(
    use_cpu=True,
    bf16=False,
    optim="sgd",
    lr_scheduler_type="constant",
    max_grad_norm=0,
    train_sampling_strategy="sequential",
    seed=SEED,
    logging_steps=1,
    save_strategy="no",
    report_to="none",
    disable_tqdm=True,
)


class Run(NamedTuple):
    logs: list[dict]  # one for each update
    updates: Tensors


def train(name: str, model: Path, adapter: Path, rows: list[dict], settings: dict, **arguments) -> Run:
    trainer_class, config_class = TRAINERS[name]
    network = reference.adapted(model, adapter)
    no_telemetry = mock.patch("huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY", True)
    with tempfile.TemporaryDirectory() as folder, no_telemetry:
        trainer = trainer_class(
            network,
            args=config_class(folder, **PLAIN | settings),
            train_dataset=datasets.Dataset.from_list(rows),
            processing_class=transformers.AutoTokenizer.from_pretrained(model),
            **arguments,
        )
        trainer.train()
    after = peft.get_peft_model_state_dict(network, save_embedding_layers=False)
    updates = {name: after[name] - factor for name, factor in tiny.read_weights(adapter).items()}
    return Run([log for log in trainer.state.log_history if "loss" in log], updates)


def in_kto_order(rows: list[dict]) -> list[dict]:
    """KTOTrainer always shuffles its rows once, and the order decides the baseline."""
    return datasets.Dataset.from_list(rows).shuffle(seed=SEED).to_list()


def replaying(rollouts: list[dict], rows: list[dict]) -> Callable:
    """A rollout_func that gives the answers of a rollouts.jsonl. TRL still scores them with its own calls."""
    remaining = iter(rollouts)

    def draw(prompts: list, trainer: trl.GRPOTrainer) -> dict:
        lines = [next(remaining) for _ in prompts]
        assert prompts == [rows[line["row"]]["prompt"] for line in lines]
        answers = [[label for label in line["labels"] if label != -100] for line in lines]
        prompt_ids, _ = trainer._tokenize_prompts(prompts)
        assert [a + b for a, b in zip(prompt_ids, answers, strict=True)] == [line["input_ids"] for line in lines]
        return dict(prompt_ids=prompt_ids, completion_ids=answers, logprobs=[line["logprobs"] for line in lines])

    return draw
