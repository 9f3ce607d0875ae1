"""The right answers: transformers in float32, one unpacked sample at a time."""

import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TypeVar

import peft
import torch
from torch.overrides import TorchFunctionMode

import tiny
from tiny import Sample, Tensors

T = TypeVar("T")


class NearTieError(Exception):
    """A top-k choice, or the side of a clamp that decides a gradient, so close that rounding may turn it."""


class Ties(TorchFunctionMode):
    """Refuses near ties, and keeps the scores of the last top-k call."""

    MARGIN = 3e-5  # This is over ten times the RMS rounding error of these scores in float32.

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if func in (torch.topk, torch.Tensor.topk):
            self.scores, k = args[0], args[1] if len(args) > 1 else kwargs["k"]
            if k < self.scores.shape[-1]:
                last_in, first_out = self.scores.detach().topk(k + 1).values[..., -2:].unbind(-1)
                self.refuse((last_in - first_out)[first_out > -1e30])
        elif func is torch.Tensor.clamp and args[0].requires_grad:
            for bound in filter(None, kwargs.values()):
                self.refuse(args[0].detach() - bound)
        return func(*args, **kwargs)

    def refuse(self, gaps: torch.Tensor) -> None:
        if (gaps.abs() < self.MARGIN).any():
            raise NearTieError


def without_ties(
    compute: Callable[[list[Sample]], T], longest: int = 1024, lengths: list[int] = tiny.LENGTHS
) -> tuple[list[Sample], T]:
    """The first samples on which `compute` meets no near tie, and its result."""
    for attempt in range(1000):
        samples = tiny.make_samples(attempt, longest, lengths)
        try:
            return samples, compute(samples)
        except NearTieError:
            continue
    raise RuntimeError("found no samples free of near ties")


def load(folder: Path, **overrides) -> torch.nn.Module:
    loader = tiny.model_class(tiny.read_config(folder)["model_type"])
    plain = dict(attn_implementation="eager", experts_implementation="eager", dtype=torch.float32)
    model = loader.from_pretrained(folder, **plain, **overrides).eval()
    for name, module in model.named_modules():
        # The servers take the config's epsilon here, while transformers fixes 1e-6.
        if name.endswith(("q_a_layernorm", "kv_a_layernorm")):
            module.variance_epsilon = tiny.text_config(folder)["rms_norm_eps"]
        # The norm is over all channels, as in transformers 5.17. Release 5.27 norms each group.
        elif name.endswith(".mamba.norm"):
            module.group_size = len(module.weight)
    return model


def load_strictly(folder: Path) -> torch.nn.Module:
    """Fails where transformers would only warn that a tensor is missing, unexpected or of another shape."""
    loader = tiny.model_class(tiny.read_config(folder)["model_type"])
    model, problems = loader.from_pretrained(folder, output_loading_info=True)
    assert not any(problems.values()), problems
    return model


def adapted(folder: Path, adapter: Path) -> peft.PeftModel:
    return peft.PeftModel.from_pretrained(load(folder), adapter, is_trainable=True).eval()


def attach(model: torch.nn.Module, factors: Tensors) -> torch.nn.Module:
    def add(a, b, module, inputs, output):
        return output + inputs[0] @ a.T @ b.T * (tiny.ALPHA / tiny.RANK)

    for name, a in factors.items():
        if name.endswith(".lora_A.weight"):
            module = model.get_submodule(name.removeprefix("base_model.model.").removesuffix(".lora_A.weight"))
            module.register_forward_hook(partial(add, a, factors[name.replace("lora_A", "lora_B")]))
    return model


def logprobs(model: torch.nn.Module, sample: Sample) -> torch.Tensor:
    ids = torch.tensor(sample["input_ids"])
    with Ties():
        logits = model(input_ids=ids[None], use_cache=False).logits[0, :-1]
    return logits.log_softmax(-1).gather(-1, ids[1:, None])[:, 0]


def loss(model: torch.nn.Module, samples: list[Sample]) -> torch.Tensor:
    return -torch.cat([logprobs(model, s)[torch.tensor(s["labels"][1:]) != -100] for s in samples]).mean()


def gradients_on_disk(model: torch.nn.Module) -> Tensors:
    """Gradients under the checkpoint's own tensor names. Spends the model."""
    for tensor in model.state_dict(keep_vars=True).values():
        tensor.data = tensor.grad if tensor.grad is not None else torch.full_like(tensor, torch.nan)
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        return {name: g.clone() for name, g in tiny.read_weights(Path(folder)).items() if not g.isnan().any()}


def full_gradients(folder: Path, samples: list[Sample]) -> tuple[float, Tensors]:
    model = load(folder)
    value = loss(model, samples)
    value.backward()
    return value.item(), gradients_on_disk(model)


def adapter_gradients(folder: Path, factors: Tensors, samples: list[Sample]) -> tuple[float, Tensors]:
    leaves = {name: tensor.clone().requires_grad_() for name, tensor in factors.items()}
    value = loss(attach(load(folder).requires_grad_(False), leaves), samples)
    value.backward()
    return value.item(), {name: leaf.grad for name, leaf in leaves.items()}


def peft_gradients(folder: Path, adapter: Path, samples: list[Sample]) -> tuple[float, Tensors]:
    model = adapted(folder, adapter)
    value = loss(model, samples)
    value.backward()
    trained = {name: factor for name, factor in model.named_parameters() if factor.grad is not None}
    return value.item(), {name.replace(".default.", "."): factor.grad for name, factor in trained.items()}


def merged_gradients(folder: Path, factors: Tensors, samples: list[Sample]) -> tuple[float, Tensors]:
    """An adapter's gradients, by the chain rule from those of the merged model. This reaches single experts too."""
    with tempfile.TemporaryDirectory() as current:
        merged = tiny.write_variant(folder, Path(current), merge(tiny.read_weights(folder), factors))
        value, grads = full_gradients(merged, samples)
    chained = {}
    for weight, a, b in factor_names(factors):
        grad = grads[weight] * (tiny.ALPHA / tiny.RANK)
        chained |= {a: factors[b].T @ grad, b: grad @ factors[a].T}
    return value, chained


def factor_names(factors: Tensors) -> list[tuple[str, str, str]]:
    """The name of each adapted weight, with those of its A and its B."""
    firsts = [name for name in factors if ".lora_A." in name]
    return [
        (a.removeprefix("base_model.model.").replace(".lora_A", ""), a, a.replace("lora_A", "lora_B")) for a in firsts
    ]


def merge(weights: Tensors, factors: Tensors) -> Tensors:
    scale = tiny.ALPHA / tiny.RANK
    return weights | {name: weights[name] + scale * factors[b] @ factors[a] for name, a, b in factor_names(factors)}


def indexer_scores(indexer: torch.nn.Module, args: tuple, kwargs: dict) -> torch.Tensor:
    """The scores of a call of an indexer, computed again with a gradient for its own weights and for nothing else."""
    args = [x.detach() if torch.is_tensor(x) else x for x in args]
    kwargs = {key: x.detach() if torch.is_tensor(x) else x for key, x in kwargs.items()}
    with Ties() as top_k:
        type(indexer).forward.__wrapped__(indexer, *args, **kwargs)
    return top_k.scores[0]


def indexer_gradients(folder: Path, samples: list[Sample], dense: bool) -> tuple[float, Tensors]:
    """Each indexer learns the mean, over the layers that it serves, of KL(attention || indexer)."""
    model = load(folder, **({"index_topk": max(len(s["input_ids"]) for s in samples)} if dense else {}))
    groups: list[tuple[torch.Tensor, list[torch.Tensor]]] = []

    def score(indexer, args, kwargs, _):
        groups.append((indexer_scores(indexer, args, kwargs), []))

    def compare(attention, inputs, output):
        scores, terms = groups[-1]
        target = output[1][0].detach().mean(0)
        selected = (output[2][0, :, :, None] == torch.arange(len(target))).any(1).tril()  # An unused slot may be -1.
        guess = scores.masked_fill(~selected, -torch.inf).log_softmax(-1)
        terms.append(torch.nn.functional.kl_div(guess[selected], target[selected], reduction="sum"))

    for layer in model.model.layers:
        if layer.self_attn.indexer is not None:
            layer.self_attn.indexer.register_forward_hook(score, with_kwargs=True)
        layer.self_attn.register_forward_hook(compare)
    for sample in samples:
        logprobs(model, sample)
    value = sum(sum(terms) / len(terms) for _, terms in groups) / sum(len(s["input_ids"]) for s in samples)
    value.backward()
    return value.item(), gradients_on_disk(model)


class Logits(TorchFunctionMode):
    """Keeps each head's largest attention logit, a row per attention layer."""

    def __init__(self) -> None:
        super().__init__()
        self.peaks: list[torch.Tensor] = []

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func is torch.nn.functional.softmax and args[0].ndim == 4:
            self.peaks.append(args[0].detach().amax((0, 2, 3)))
        return func(*args, **(kwargs or {}))


@torch.no_grad()
def max_logits(folder: Path, samples: list[Sample]) -> Tensors:
    """Each head's largest logit, under the names of the softmax attention modules."""
    model, per_sample = load(folder), []
    for sample in samples:
        with Logits() as logits:
            model(input_ids=torch.tensor([sample["input_ids"]]), use_cache=False)
        per_sample.append(torch.stack(logits.peaks))
    names = [name for name, m in model.named_modules() if name.endswith(".self_attn") and hasattr(m, "scaling")]
    return dict(zip(names, torch.stack(per_sample).amax(0), strict=True))


def qk_clipped(folder: Path, peaks: Tensors, threshold: float) -> Tensors:
    weights = {name: tensor.clone() for name, tensor in tiny.read_weights(folder).items()}
    content = tiny.text_config(folder).get("qk_nope_head_dim", 0)  # Under GQA no row has a key row of its own.
    for attention, peak in peaks.items():
        eta = (threshold / peak).clamp(max=1)[:, None, None]
        for projection in ("q_proj", "q_b_proj", "kv_b_proj"):
            if (weight := weights.get(f"{attention}.{projection}.weight")) is not None:
                heads = weight.unflatten(0, (len(peak), -1))
                heads[:, :content] *= eta.sqrt()
                heads[:, content:] *= 1 if projection == "kv_b_proj" else eta
    return weights


def muon_direction(gradient: torch.Tensor) -> torch.Tensor:
    """Five Newton-Schulz steps, scaled so that the update's RMS matches AdamW's."""
    x = gradient.double() / (gradient.double().norm() + 1e-7)
    for _ in range(5):
        gram = x @ x.T
        x = 3.4445 * x + (-4.7750 * gram + 2.0315 * gram @ gram) @ x
    return (x * 0.2 * max(x.shape) ** 0.5).float()


STEPS = (
    "--max-steps 3 --learning-rate 0.01 --adam-beta1 0.8 --adam-beta2 0.9 --adam-epsilon 1e-4 "
    "--weight-decay 0.1 --max-grad-norm 0.5"
)


def trajectory(folder: Path, samples: list[Sample], muon: dict[str, list[int]]) -> tuple[list[float], Tensors]:
    """The losses and the total updates of STEPS. `muon` names Muon's tensors, each with its matrices' heights."""
    before = tiny.read_weights(folder)
    weights = {name: tensor.clone() for name, tensor in before.items()}
    groups = [dict(params=[w], weight_decay=0.1 if w.ndim >= 2 else 0) for n, w in weights.items() if n not in muon]
    adamw = torch.optim.AdamW(groups, lr=0.01, betas=(0.8, 0.9), eps=1e-4)
    momenta, losses = dict.fromkeys(muon, 0), []
    for _ in range(3):
        with tempfile.TemporaryDirectory() as current:
            value, grads = full_gradients(tiny.write_weights(Path(current), weights, tiny.read_config(folder)), samples)
        losses.append(value)
        for name, grad in grads.items():
            weights[name].grad = grad
        torch.nn.utils.clip_grad_norm_(weights.values(), 0.5)
        adamw.step()
        for name, heights in muon.items():
            weight = weights[name]
            momenta[name] = 0.95 * momenta[name] + weight.grad
            parts = (weight.grad + 0.95 * momenta[name]).split(heights)
            weight -= 0.01 * (0.1 * weight + torch.cat([muon_direction(part) for part in parts]))
    return losses, {name: weights[name] - before[name] for name in grads}
