"""All of the pretraining recipe's losses in one step, from transformers' modules, one unpacked sample at a time."""

import tempfile
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import torch
from pytest import approx
from torch.nn import functional

import checks
import product
import recipe_reference
import reference
import tiny
from recipe_reference import decoder
from tiny import Sample, Tensors

# 131 tokens are cut by context parallel. The short samples run out of rows at each of three MTP steps in turn.
LENGTHS = [131, 1, 2, 3, 4, 23]


@dataclass(frozen=True)
class Recipe:
    """What a step trains. A zero leaves its option out."""

    tuner: str = "full"
    mtp_steps: int = 0
    mtp: float = 0
    indexer: float = 0
    balance: float = 0
    router_z: float = 0
    z: float = 0
    bias_rate: float = 0
    dense: bool = False

    def coefficients(self) -> dict[str, float]:
        """Of the losses in use, under their names in metrics.jsonl."""
        if self.tuner == "indexer":
            return {"indexer_loss": 1}
        names = ("mtp", "indexer", "balance", "router_z", "z")
        return {"loss": 1} | {f"{name}_loss": getattr(self, name) for name in names if getattr(self, name)}

    def options(self) -> str:
        values = {
            "tuner": self.tuner,
            "mtp-steps": self.mtp_steps,
            "mtp-loss-coef": self.mtp,
            "indexer-loss-coef": self.indexer,
            "balance-loss-coef": self.balance,
            "router-z-loss-coef": self.router_z,
            "z-loss-coef": self.z,
            "router-bias-rate": self.bias_rate,
        }
        words = [f"--{name} {value}" for name, value in values.items() if value]
        return " ".join(words + ["--dense-warmup"] * self.dense)


def with_weights(samples: list[Sample]) -> list[Sample]:
    """Neighbours differ, so that a weight from the wrong position shows."""
    cycle = [1, 0.25, 0, 2.5, 0.5]
    return [sample | {"weights": [cycle[at % 5] for at in range(len(sample["labels"]))]} for sample in samples]


def labelled_rows(logits: torch.Tensor, sample: Sample, ahead: int) -> tuple[torch.Tensor, torch.Tensor]:
    """For the rows that have a label so far ahead: their logits, and their weighted losses. A weight of 0 unlabels."""
    labels = torch.tensor(sample["labels"])[ahead:]
    weights = torch.tensor(sample.get("weights", [1] * len(sample["labels"])))[ahead:]
    rows = ((labels != -100) & (weights != 0)).nonzero()[:, 0]
    return logits[rows], weights[rows] * functional.cross_entropy(logits[rows], labels[rows], reduction="none")


def mean(parts: list[torch.Tensor]) -> torch.Tensor:
    """Over no rows it is 0."""
    return sum((part.sum() for part in parts), torch.zeros(())) / max(sum(map(len, parts)), 1)


def watch_routers(model: torch.nn.Module) -> list[tuple[torch.nn.Module, torch.Tensor]]:
    """Each run of a router from now on, with its logits."""
    runs = []
    for module in model.modules():
        if type(module).__name__.endswith("Router"):
            module.register_forward_hook(lambda router, _inputs, output: runs.append((router, output[0])))
    return runs


def sequence_balance(router: torch.nn.Module, logits: torch.Tensor) -> torch.Tensor:
    """Of one sample: equations 17 to 20 of DeepSeek-V3's report."""
    tokens, experts = logits.shape
    scores = logits.sigmoid() if hasattr(router, "e_score_correction_bias") else logits.softmax(-1)
    with reference.Ties():
        chosen = scores.topk(router.top_k).indices
    f = chosen.flatten().bincount(minlength=experts) * experts / (router.top_k * tokens)
    return f @ (scores / scores.sum(-1, keepdim=True)).mean(0)


def unroll(models: recipe_reference.WithMtp, ids: torch.Tensor, states: torch.Tensor, steps: int) -> list[torch.Tensor]:
    """The block's output for one sample, at each step that has a row."""
    outputs = []
    for step in range(1, min(steps + 1, ids.shape[1])):
        joined = models.join(decoder(models.main).embed_tokens(ids[:, step:]), states[:, :-1])
        states = decoder(models.draft)(inputs_embeds=joined, use_cache=False).last_hidden_state
        outputs.append(states)
    return outputs


class Step:
    """The losses of one batch, with their graph, and the experts' loads."""

    def __init__(self, folder: Path, samples: list[Sample], recipe: Recipe, adapter: Path | None = None) -> None:
        self.recipe, self.factors = recipe, None
        self.steps = recipe.mtp_steps or int(recipe.mtp > 0)
        with tempfile.TemporaryDirectory() as dense:
            if recipe.dense:
                config = recipe_reference.with_text_keys(folder, index_topk=1024)
                folder = tiny.write_weights(Path(dense), tiny.read_weights(folder), config)
            self.models = recipe_reference.WithMtp(folder) if self.steps else None
            self.main = self.models.main if self.models else reference.load(folder)
            self.pool = tiny.text_config(folder).get("index_kpool", 1)
        if adapter:
            self.factors = {name: t.clone().requires_grad_() for name, t in tiny.read_weights(adapter).items()}
            reference.attach(self.main.requires_grad_(False), self.factors)
        self.loads = recipe_reference.count_loads(self.main)
        if self.models:
            loads = recipe_reference.count_loads(self.models.draft)
            self.loads |= {self.models.stored_names[name]: load for name, load in loads.items()}
        self.losses = self.run(samples)

    def run(self, samples: list[Sample]) -> Tensors:
        parts = {self.main: 1} | ({self.models.draft: 1 / self.steps} if self.models else {})
        wanted = self.recipe.coefficients()
        routers = {part: watch_routers(part) for part in parts}
        indexers = {part: recipe_reference.watch_indexers(part) for part in parts if "indexer_loss" in wanted}
        normed, rows, squares = [], defaultdict(list), []
        decoder(self.main).norm.register_forward_hook(lambda _module, _inputs, output: normed.append(output))
        for sample in samples:
            ids = torch.tensor([sample["input_ids"]])
            with reference.Ties():
                logits = self.main(input_ids=ids, use_cache=False).logits[0]
                drafts = unroll(self.models, ids, normed[-1], self.steps)
            logits, terms = labelled_rows(logits, sample, 1)
            rows[0].append(terms)
            squares.append(logits.logsumexp(-1) ** 2)
            for step, states in enumerate(drafts, 1):
                rows[step].append(labelled_rows(self.main.lm_head(states[0]), sample, step + 1)[1])

        tokens = sum(len(sample["input_ids"]) for sample in samples)
        losses = defaultdict(float, loss=mean(rows[0]), z_loss=mean(squares))
        for step in range(1, self.steps + 1):
            losses["mtp_loss"] += mean(rows[step]) / self.steps
        for part, share in parts.items():
            for router, logits in routers[part]:
                losses["router_z_loss"] += (logits.logsumexp(-1) ** 2).sum() * share / tokens
                if "balance_loss" in wanted:
                    losses["balance_loss"] += sequence_balance(router, logits) * len(logits) * share / tokens
            if indexers:
                summed = recipe_reference.summed_indexer_loss(indexers[part], self.pool)
                losses["indexer_loss"] += summed * share / tokens
        return {name: losses[name] for name in wanted}

    def gradients(self) -> Tensors:
        """Of the weighted sum. Spends the models."""
        sum(weight * self.losses[name] for name, weight in self.recipe.coefficients().items()).backward()
        if self.factors:
            return {name: factor.grad for name, factor in self.factors.items()}
        grads = self.models.gradients() if self.models else reference.gradients_on_disk(self.main)
        return {name: grad for name, grad in grads.items() if grad is not None}


@dataclass
class Expected:
    """One step of SGD, which `check` asks of gloam."""

    folder: Path
    recipe: Recipe
    adapter: Path | None
    samples: list[Sample]
    metrics: dict[str, float]
    updates: Tensors

    def check(self, work: Path, *options: object) -> None:
        dataset = tiny.write_dataset(self.samples, work / "data.jsonl")
        words = [self.recipe.options(), *(["--adapter", self.adapter] if self.adapter else []), *options]
        sgd = f"--threads 1 --optimizer sgd --learning-rate {checks.RATE}"
        [step] = product.train(self.folder, dataset, work / "out", sgd, *words)
        for name, value in self.metrics.items():
            assert step[name] == approx(value, rel=2e-3 if name == "grad_norm" else 1e-4), name
        before, after = tiny.read_weights(self.adapter or self.folder), tiny.read_weights(work / "out/final")
        assert after.keys() == before.keys()
        for is_indexer, tolerance in {False: 2e-3, True: 3e-2}.items():  # See checks.indexer_step.
            names = [name for name in before if (".indexer." in name) == is_indexer]
            checks.assert_moved({n: before[n] for n in names}, {n: after[n] for n in names}, self.updates, tolerance)


def expect(
    folder: Path, recipe: Recipe, adapter: Path | None = None, *, lengths: list[int] = LENGTHS, weighted: bool = False
) -> Expected:
    weigh = with_weights if weighted else list
    samples, step = reference.without_ties(lambda ss: Step(folder, weigh(ss), recipe, adapter), lengths=lengths)
    grads = step.gradients()
    metrics = {name: loss.item() for name, loss in step.losses.items()}
    metrics["grad_norm"] = checks.flat(grads).norm().item()
    updates = {name: -checks.RATE * grad for name, grad in grads.items()}
    if recipe.tuner == "indexer":
        metrics["loss"] = metrics["indexer_loss"]
    if recipe.bias_rate:
        updates |= recipe_reference.bias_updates(step.loads, recipe.bias_rate)
        metrics["max_expert_load"] = max((x.max() / x.double().mean()).item() for x in step.loads.values())
    return Expected(folder, recipe, adapter, weigh(samples), metrics, updates)


@torch.no_grad()
def block_peaks(folder: Path, samples: list[Sample], steps: int) -> torch.Tensor:
    """The largest logit of each of the block's heads, a row for each step."""
    models = recipe_reference.WithMtp(folder)
    peaks = torch.full((steps, tiny.text_config(folder)["num_attention_heads"]), -torch.inf)
    for sample in samples:
        ids = torch.tensor([sample["input_ids"]])
        with reference.Ties():
            states = decoder(models.main)(input_ids=ids, use_cache=False).last_hidden_state
            with reference.Logits() as logits:
                unroll(models, ids, states, steps)
        for step, peak in enumerate(logits.peaks):
            peaks[step] = peaks[step].maximum(peak)
    return peaks


def muon_updates(
    folder: Path, start: Tensors, samples: list[Sample], rate: float, momentum: float, steps: int
) -> Tensors:
    """What some steps of Muon, with Nesterov's momentum, add to an adapter's factors."""
    factors, velocities = dict(start), dict.fromkeys(start, 0)
    for _ in range(steps):
        for name, grad in reference.adapter_gradients(folder, factors, samples)[1].items():
            velocities[name] = momentum * velocities[name] + grad
            factors[name] = factors[name] - rate * reference.muon_direction(grad + momentum * velocities[name])
    return {name: factors[name] - start[name] for name in start}
