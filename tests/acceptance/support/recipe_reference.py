"""The right answers for what transformers cannot train, built from its modules, one unpacked sample at a time."""

import tempfile
from pathlib import Path
from types import MethodType

import torch
from torch.nn import functional

import reference
import tiny
from tiny import Sample, Tensors

JOINTS = ("enorm.weight", "hnorm.weight", "eh_proj.weight")


def decoder(model: torch.nn.Module) -> torch.nn.Module:
    return getattr(model.model, "language_model", model.model)


def decoder_path(folder: Path) -> str:
    return "model.language_model" if "text_config" in tiny.read_config(folder) else "model"


def block_path(folder: Path) -> str:
    return f"{decoder_path(folder)}.layers.{tiny.text_config(folder)['num_hidden_layers']}"


def with_text_keys(folder: Path, **keys) -> dict:
    config = tiny.read_config(folder)
    config.get("text_config", config).update(keys)
    return config


def write_with_mtp(source: Path, folder: Path) -> Path:
    """The source with an MTP block, whose layer is the last one's with other signs."""
    torch.manual_seed(tiny.SEED + 3)
    config, weights = tiny.text_config(source), tiny.read_weights(source)
    hidden, last = config["hidden_size"], f"{decoder_path(source)}.layers.{config['num_hidden_layers'] - 1}."
    layer = {name.removeprefix(last): t for name, t in weights.items() if name.startswith(last) and ".hc_" not in name}
    block = {name: t * torch.randn_like(t).sign() for name, t in layer.items()}
    block |= {f"{norm}.weight": 1 + 0.2 * torch.randn(hidden) for norm in ("enorm", "hnorm", "shared_head.norm")}
    block["eh_proj.weight"] = torch.randn(hidden, 2 * hidden) * (2 * hidden) ** -0.5
    weights |= {f"{block_path(source)}.{name}": tensor for name, tensor in block.items()}
    return tiny.write_weights(folder, weights, with_text_keys(source, num_nextn_predict_layers=1))


def plain_residuals(layer, streams, **kwargs):
    """A glm5_next layer without its hyper-connections. All streams are then the same."""
    x = streams[:, :, 0]
    x = x + layer.self_attn(hidden_states=layer.input_layernorm(x), **kwargs)[0]
    x = x + layer.mlp(layer.post_attention_layernorm(x))
    return x.unsqueeze(2).expand_as(streams), None


class WithMtp:
    """A model, and its MTP block as a second model of one layer that is given embeddings."""

    def __init__(self, folder: Path) -> None:
        config, weights = tiny.text_config(folder), tiny.read_weights(folder)
        path, self.block = decoder_path(folder), block_path(folder)
        self.epsilon = config["rms_norm_eps"]
        self.joints = {name: weights[f"{self.block}.{name}"].clone().requires_grad_() for name in JOINTS}
        own = [name for name in weights if name.startswith(f"{self.block}.") and not name.endswith(JOINTS)]
        self.stored_names = {name.replace(self.block, f"{path}.layers.0"): name for name in own}
        self.stored_names[f"{path}.norm.weight"] = self.stored_names.pop(f"{path}.layers.0.shared_head.norm.weight")
        one_layer = {
            key: config[key][-1:] for key in ("layer_types", "mlp_layer_types", "indexer_types") if key in config
        }
        one_layer |= dict(num_hidden_layers=1, first_k_dense_replace=0, num_nextn_predict_layers=0)
        with tempfile.TemporaryDirectory() as draft:
            tensors = {name: weights[stored] for name, stored in self.stored_names.items()}
            self.draft = reference.load(tiny.write_weights(Path(draft), tensors, with_text_keys(folder, **one_layer)))
        if path != "model":
            layer = decoder(self.draft).layers[0]
            layer.forward = MethodType(plain_residuals, layer)
        self.main = reference.load(folder)

    def losses(self, samples: list[Sample]) -> tuple[torch.Tensor, torch.Tensor]:
        """The means over the labels one ahead, and two ahead."""
        logits, labels = ([], []), ([], [])
        for sample in samples:
            ids = torch.tensor([sample["input_ids"]])
            with reference.Ties():
                features = [decoder(self.main)(input_ids=ids, use_cache=False).last_hidden_state[:, :-1]]
                if ids.shape[1] > 1:
                    joined = self.join(decoder(self.main).embed_tokens(ids[:, 1:]), features[0])
                    features.append(
                        decoder(self.draft)(inputs_embeds=joined, use_cache=False).last_hidden_state[:, :-1]
                    )
            for ahead, states in enumerate(features):
                logits[ahead].append(self.main.lm_head(states[0]))
                labels[ahead].extend(sample["labels"][1 + ahead :])
        return tuple(
            functional.cross_entropy(torch.cat(x), torch.tensor(y)) for x, y in zip(logits, labels, strict=True)
        )

    def join(self, embeddings: torch.Tensor, features: torch.Tensor) -> torch.Tensor:
        enorm, hnorm, projection = self.joints.values()
        parts = [functional.rms_norm(x, w.shape, w, self.epsilon) for x, w in ((embeddings, enorm), (features, hnorm))]
        return torch.cat(parts, -1) @ projection.T

    def gradients(self) -> Tensors:
        """Spends the models."""
        draft = {self.stored_names[name]: grad for name, grad in reference.gradients_on_disk(self.draft).items()}
        joints = {f"{self.block}.{name}": joint.grad for name, joint in self.joints.items()}
        return reference.gradients_on_disk(self.main) | draft | joints


def count_loads(model: torch.nn.Module) -> Tensors:
    """Under the name of each router's bias, the tokens that its experts get from now on."""
    loads = {}
    for name, module in model.named_modules():
        if hasattr(module, "e_score_correction_bias"):
            load = loads[f"{name}.e_score_correction_bias"] = torch.zeros(len(module.weight), dtype=torch.long)

            def count(_module, _inputs, output, load=load):
                load += output[2].flatten().bincount(minlength=len(load))

            module.register_forward_hook(count)
    return loads


def bias_updates(loads: Tensors, rate: float) -> Tensors:
    return {name: rate * (load.double().mean() - load).sign().float() for name, load in loads.items()}


def watch_indexers(model: torch.nn.Module) -> list[tuple[int, torch.Tensor, list[torch.Tensor]]]:
    """For each run of an indexer from now on: its layer, its scores, and the attention of each layer that it serves."""
    runs = []

    def score(indexer, args, kwargs, _):
        runs.append((indexer.layer_idx, reference.indexer_scores(indexer, args, kwargs), []))

    for layer in decoder(model).layers:
        if getattr(layer.self_attn, "indexer", None) is not None:
            layer.self_attn.indexer.register_forward_hook(score, with_kwargs=True)
        if hasattr(layer.self_attn, "indexer"):
            layer.self_attn.register_forward_hook(lambda _m, _i, out: runs[-1][2].append(out[1][0].detach().mean(0)))
    return runs


def load_dense(folder: Path) -> torch.nn.Module:
    with tempfile.TemporaryDirectory() as dense:
        config = with_text_keys(folder, index_topk=1024)
        return reference.load(tiny.write_weights(Path(dense), tiny.read_weights(folder), config))


def pool_masses(attention: torch.Tensor, size: int) -> torch.Tensor:
    """Of one query, whose attention ends with its own token: the mass on each whole pool."""
    return attention[: len(attention) // size * size].view(-1, size).sum(1)


def summed_indexer_loss(runs: list, size: int) -> torch.Tensor:
    total = torch.zeros(())
    for _, scores, served in runs:
        for attention in served:
            for query in range(size - 1, len(attention)):
                mass = pool_masses(attention[query, : query + 1], size)
                p, log_q = mass[mass > 0] / mass.sum(), scores[query, : len(mass)][mass > 0].log_softmax(0)
                total = total + (p * (p.log() - log_q)).sum() / len(served)
    return total


def pooled_indexer_gradients(folder: Path, samples: list[Sample], dense: bool) -> tuple[float, Tensors]:
    model = load_dense(folder) if dense else reference.load(folder)
    runs = watch_indexers(model)
    for sample in samples:
        reference.logprobs(model, sample)
    value = summed_indexer_loss(runs, tiny.text_config(folder)["index_kpool"]) / sum(len(s["labels"]) for s in samples)
    value.backward()
    return value.item(), reference.gradients_on_disk(model)


@torch.no_grad()
def dense_recalls(folder: Path, samples: list[Sample]) -> dict[str, float]:
    """At every 32nd position from the first that must leave a token out."""
    config, model = tiny.text_config(folder), load_dense(folder)
    size, runs, shares = config.get("index_kpool", 1), watch_indexers(model), {}
    for sample in samples:
        reference.logprobs(model, sample)
    for layer, scores, served in runs:
        for attention in served:
            for query in range(config["index_topk"] + size - 1, len(attention), 32):
                mass = pool_masses(attention[query, : query + 1], size)
                left_out = scores[query, : len(mass)].argsort(descending=True)[config["index_topk"] // size :]
                shares.setdefault(str(layer), []).append(1 - mass[left_out].sum().item())
    return {layer: sum(values) / len(values) for layer, values in shares.items()}


def with_unit_columns(factors: Tensors) -> Tensors:
    return {name: functional.normalize(t, dim=0) if ".lora_A." in name else t for name, t in factors.items()}


def nora_steps(folder: Path, factors: Tensors, samples: list[Sample], rate: float, steps: int) -> Tensors:
    """The factors as they are saved after some steps of SGD, in each of which A is normalised."""
    for _ in range(steps):
        leaves = {name: tensor.clone().requires_grad_() for name, tensor in factors.items()}
        model = reference.attach(reference.load(folder).requires_grad_(False), with_unit_columns(leaves))
        reference.loss(model, samples).backward()
        factors = {name: (leaf - rate * leaf.grad).detach() for name, leaf in leaves.items()}
    return with_unit_columns(factors)
