"""The objectives as formulas over transformers' log-probabilities, and runs of gloam that are held against them."""

import json
import tempfile
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from pathlib import Path

import pytest
import torch
from pytest import approx
from torch.overrides import TorchFunctionMode

import checks
import gpus
import product
import reference
import tiny
from layouts import CP, EP, PP, TP
from tiny import Sample, Tensors

RATE = 0.05
SGD = f"--threads 1 --optimizer sgd --learning-rate {RATE}"
OFFLOAD = f"{gpus.CUDA} --offload base,activations,optimizer"
LAYOUTS = {
    "one": "",
    "alone-recomputed": "--micro-batch-tokens 1 --recompute layer",
    "dp2": "--nproc 2",
    "pp2": f"--nproc 2 {PP} 2",
    "cp2-ep2": f"--nproc 2 {CP} 2 {EP} 2",
    "tp2": f"--nproc 2 {TP} 2",
    "dp2-ep2": f"--nproc 2 {EP} 2",
    "dp2-zero3": "--nproc 2 --zero 3",
    "dp2-pp2": f"--nproc 4 {PP} 2 --micro-batch-tokens 20",
    "cp2-pp2-ep2": f"--nproc 4 {CP} 2 {PP} 2 {EP} 2",
}

# A fifth of the vocabulary ends an answer, so that answers differ in length and only some are cut.
STOP_IDS = range(1, 52)
MOST_NEW_TOKENS = 6
SAMPLING = f"--max-new-tokens {MOST_NEW_TOKENS} " + " ".join(f"--stop-id {token}" for token in STOP_IDS)
REWARD = """
def remainder(completion_ids, modulus, **rest):
    return [float(sum(ids) % each) for ids, each in zip(completion_ids, modulus)]
"""


def on_layouts(names: str, slow: str = ""):
    marked = [(name, ()) for name in names.split()] + [(name, pytest.mark.slow) for name in slow.split()]
    return pytest.mark.parametrize("layout", [pytest.param(LAYOUTS[name], id=name, marks=m) for name, m in marked])


def use_a_gpu(monkeypatch: pytest.MonkeyPatch) -> None:
    if not gpus.HAS_GPU:
        gpus.use_mock(monkeypatch)


def flags(settings: dict) -> str:
    return " ".join(f"--{key.replace('_', '-')} {'' if value is True else value}" for key, value in settings.items())


def read_lines(file: Path) -> list[dict]:
    return [json.loads(line) for line in file.read_text().splitlines()]


def evaluations(output: Path, key: str) -> dict[int, float]:
    lines = [line for line in read_lines(output / "metrics.jsonl") if "eval_set" in line]
    assert len({line["step"] for line in lines}) == len(lines), lines
    return {line["step"]: line[key] for line in lines}


def assert_metrics(found: list[dict], expected: list[dict]) -> None:
    for line, right in zip(found, expected, strict=True):
        wrong = {
            key: (line.get(key), value) for key, value in right.items() if line.get(key) != approx(value, 2e-3, 2e-4)
        }
        assert not wrong, f"step {line.get('step')}, as found and as expected: {wrong}"


def fp8_and_its_truth(work: Path, model: Path) -> tuple[Path, Path]:
    fp8 = tiny.write_fp8(model, work / "fp8", block=32)
    return fp8, tiny.write_weights(work / "truth", tiny.dequantize(tiny.read_weights(fp8), 32), tiny.read_config(model))


class Peer:
    """A model in transformers that learns by SGD: its adapter's factors, or without one all of its weights."""

    def __init__(self, folder: Path, adapter: Path | None = None) -> None:
        self.model = reference.load(folder).requires_grad_(adapter is None)
        self.start = tiny.read_weights(adapter or folder)
        self.factors = {name: tensor.clone().requires_grad_() for name, tensor in self.start.items() if adapter}
        reference.attach(self.model, self.factors)

    def scores(self, sample: Sample, temperature: float = 1) -> torch.Tensor:
        """The log-probabilities of the labelled tokens."""
        ids = torch.tensor(sample["input_ids"])
        with reference.Ties():
            logits = self.model(input_ids=ids[None], use_cache=False).logits[0, :-1]
        logprobs = (logits / temperature).log_softmax(-1).gather(-1, ids[1:, None])[:, 0]
        return logprobs[torch.tensor(sample["labels"][1:]) != -100]

    @torch.no_grad()
    def fixed_scores(self, samples: list[Sample], temperature: float = 1) -> list[torch.Tensor]:
        return [self.scores(sample, temperature) for sample in samples]

    def step(self, loss: torch.Tensor) -> dict[str, float]:
        loss.backward()
        leaves = [leaf for leaf in self.factors.values() or self.model.parameters() if leaf.grad is not None]
        norm = torch.cat([leaf.grad.flatten() for leaf in leaves]).double().norm().item()
        for leaf in leaves:
            leaf.data -= RATE * leaf.grad
            leaf.grad = None
        return dict(loss=loss.item(), grad_norm=norm)

    def weights(self) -> Tensors:
        if self.factors:
            return {name: factor.detach() for name, factor in self.factors.items()}
        with tempfile.TemporaryDirectory() as folder:
            self.model.save_pretrained(folder)
            return {name: tensor.clone() for name, tensor in tiny.read_weights(Path(folder)).items()}

    def assert_reached_by(self, result: Path) -> None:
        updates = {name: new - self.start[name] for name, new in self.weights().items()}
        updates = {name: update for name, update in updates.items() if update.any()}
        assert updates, "nothing was trained"
        checks.assert_moved(self.start, tiny.read_weights(result), updates, tolerance=5e-3)


def starting_point(work: Path, model: Path, tuner: str, targets=tiny.ADAPTED) -> tuple[Path | None, list[object]]:
    """The adapter, if any, and the options that train from it. It is not zero, so the bare base is no reference."""
    if tuner == "full":
        return None, ["--tuner full"]
    adapter = tiny.write_adapter(reference.load(model), work / "adapter", targets)
    return adapter, ["--adapter", adapter]


def as_pairs(samples: list[Sample]) -> list[dict]:
    return [dict(chosen=one, rejected=other) for one, other in zip(samples[0::2], samples[1::2], strict=True)]


def write_prompts(file: Path, moduli: tuple[int, ...] = (5, 1, 7), seed: int = 0) -> Path:
    """A modulus of 1 gives all answers the same reward."""
    samples = tiny.make_samples(seed, lengths=[(14, 3, 6, 9)[row % 4] for row in range(len(moduli))])
    rows = [dict(input_ids=sample["input_ids"], modulus=each) for sample, each in zip(samples, moduli, strict=True)]
    return tiny.write_dataset(rows, file)


def grpo(work: Path, source: str = REWARD) -> str:
    (work / "reward.py").write_text(source)
    return f"--objective grpo --reward {work}/reward.py:remainder"


def answer_of(rollout: dict) -> list[int]:
    return [label for label in rollout["labels"] if label != -100]


class KeptRouting(TorchFunctionMode):
    """Each router goes on choosing the experts that it chose in the first `with`."""

    def __init__(self) -> None:
        super().__init__()
        self.kept: list[torch.Tensor] = []
        self.overruled = 0

    def __enter__(self):
        self.calls = 0
        return super().__enter__()

    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if func not in (torch.topk, torch.Tensor.topk) or args[0].shape[1:] != (tiny.MOE["n_routed_experts"],):
            return result
        if self.calls == len(self.kept):
            self.kept.append(result.indices)
        experts = self.kept[self.calls]
        self.calls += 1
        self.overruled += (experts.sort().values != result.indices.sort().values)[:-1].sum().item()
        return torch.return_types.topk((args[0].gather(-1, experts), experts))


def group_advantages(answers: list[dict], prompts: list[dict], scaling: str) -> tuple[torch.Tensor, dict]:
    rewards = [float(sum(answer_of(answer)) % prompts[answer["row"]]["modulus"]) for answer in answers]
    assert [answer["reward"] for answer in answers] == rewards
    groups = torch.tensor(rewards).view(len(prompts), -1)
    scale = dict(group=groups.std(1, keepdim=True) + 1e-4, batch=groups.std() + 1e-4, none=1)[scaling]
    metrics = dict(reward=groups.mean().item(), idle_groups=(groups.std(1) == 0).sum().item())
    return ((groups - groups.mean(1, keepdim=True)) / scale).flatten(), metrics


def policy_step(
    peer: Peer, start: Peer, teacher: Peer | None, prompts: list[dict], answers: list[dict], s: dict
) -> dict:
    """Learns from one step's answers, and returns the step's metrics. `s` holds the options."""
    temperature, iterations, beta = s.get("temperature", 1), s.get("num_iterations", 1), s.get("beta", 0)
    by_sequence = s.get("importance_sampling_level") == "sequence"
    low, high = (3e-4, 4e-4) if by_sequence else (s.get("clip_low", 0.2), s.get("clip_high", 0.28))
    lengths = torch.tensor([len(answer["logprobs"]) for answer in answers])
    shares = torch.ones(lengths.sum()) / lengths.sum()
    if s.get("loss_mean", "sequence" if by_sequence else "token") == "sequence":
        shares = (1 / lengths / len(lengths)).repeat_interleave(lengths)

    routing = KeptRouting() if s.get("routing_replay") else nullcontext()
    with routing:
        old = torch.cat(peer.fixed_scores(answers, temperature))
    drawn = torch.tensor([value for answer in answers for value in answer["logprobs"]])
    if "max_sampler_gap" not in s:
        torch.testing.assert_close(drawn, old, atol=3e-4, rtol=0)
    bound, correction = s.get("max_sampler_ratio", 2), (old - drawn).exp()
    correction[(correction > bound) | (correction < 1 / bound)] = 0
    if teacher:
        advantages = torch.cat(teacher.fixed_scores(answers, temperature)) - old
        metrics = dict(teacher_kl=(drawn - old - advantages).mean().item())
    else:
        advantages, metrics = group_advantages(answers, prompts, s.get("scale_rewards", "group"))
        advantages = advantages.repeat_interleave(lengths)
    at_start = torch.cat(start.fixed_scores(answers, temperature)) if beta else old

    updates, clipped = [], []
    for _ in range(iterations):
        with routing:
            now = torch.cat([peer.scores(answer, temperature) for answer in answers])
        ratio = own_ratio = (now - old).exp()
        if by_sequence:
            means = torch.stack([part.mean() for part in (now - old).split(lengths.tolist())])
            ratio = means.exp().repeat_interleave(lengths)
        free, bounded = ratio * advantages, ratio.clamp(1 - low, 1 + high) * advantages
        divergence = (at_start - now).exp() - (at_start - now) - 1
        terms = -correction * torch.minimum(free, bounded) + beta * own_ratio * divergence
        clipped.append((bounded < free).float().mean().item())
        updates.append(peer.step((terms * shares).sum()) | ({"kl": divergence.mean().item()} if beta else {}))
    if iterations > 1:
        assert sum(clipped) > 0, "the clips should act"
        assert not s.get("routing_replay") or routing.overruled > 0, "the replay should act"
    if not metrics.get("idle_groups") or beta:  # Otherwise these are over the groups that are trained on.
        metrics |= dict(clipped_share=sum(clipped) / iterations, sampler_gap=(old - drawn).abs().mean().item())
        metrics["masked_share"] = (correction == 0).float().mean().item()
    cut = [answer["input_ids"][-1] not in STOP_IDS for answer in answers]
    metrics |= dict(labelled_tokens=lengths.sum().item(), answer_tokens=lengths.float().mean().item())
    return metrics | updates[0] | dict(cut_share=sum(cut) / len(cut))


def assert_well_formed(answers: list[dict], prompts: list[dict], each: int) -> None:
    assert [answer["row"] for answer in answers] == [row for row in range(len(prompts)) for _ in range(each)]
    assert len({tuple(answer["input_ids"]) for answer in answers}) > len(prompts) or each == 1
    for answer in answers:
        prompt, ids = prompts[answer["row"]]["input_ids"], answer_of(answer)
        assert (answer["input_ids"], answer["labels"]) == (prompt + ids, [-100] * len(prompt) + ids), answer
        assert not set(ids[:-1]) & set(STOP_IDS) and (ids[-1] in STOP_IDS or len(ids) == MOST_NEW_TOKENS), answer


def train_two_steps(train: Callable[..., list[dict]], resume: bool) -> list[dict]:
    """Only the second step can tell a model from its reference, or a sampler that lags behind."""
    if resume:
        train("--max-steps 1 --save-steps 1")
    return train("--max-steps 2", "--resume" if resume else "")


def check_on_policy(
    work: Path,
    model: Path,
    *options: object,
    tuner: str = "lora",
    targets: tuple[str, ...] = tiny.ADAPTED,
    truth: Path | None = None,
    teacher: Path | None = None,
    moduli: tuple[int, ...] = (5, 1, 7),
    resume: bool = False,
    **settings: object,
) -> Path:
    """Holds two steps of grpo, or of distill, against the formula on the answers that they drew. Returns the output.

    `settings` are options that the formula knows, and `options` are those that must not change the result.
    """
    adapter, tuning = starting_point(work, truth or model, tuner, targets)
    objective = ["--objective distill --teacher", teacher] if teacher else [grpo(work)]
    settings = dict(num_generations=3) | settings
    common = [*tuning, *objective, SGD, SAMPLING, "--save-rollouts", flags(settings), *options]
    for seed in range(30):
        dataset, output = write_prompts(work / "prompts.jsonl", moduli, seed), work / f"out-{seed}"
        steps = train_two_steps(partial(product.train, model, dataset, output, *common, "--seed", seed), resume)
        prompts, rollouts = read_lines(dataset), read_lines(output / "rollouts.jsonl")
        peer, start, expected = Peer(truth or model, adapter), Peer(truth or model, adapter), []
        try:
            for step in (1, 2):
                answers = [rollout for rollout in rollouts if rollout["step"] == step]
                assert_well_formed(answers, prompts, settings["num_generations"])
                expected.append(policy_step(peer, start, teacher and Peer(teacher), prompts, answers, settings))
        except reference.NearTieError:
            continue
        assert_metrics(steps, expected)
        peer.assert_reached_by(output / "final")
        return output
    raise RuntimeError("found no answers free of near ties")
