"""Whole modules beside an adapter, against PEFT's modules_to_save in both directions."""

import peft
import pytest
import torch
from safetensors.torch import save_file

import checks
import layouts
import product
import reference
import tiny
from layouts import PP, TP

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft", "ignore::peft.utils.warning.PeftWarning")

LENGTHS = [41, 7, 22]
TABLE, HEAD = "base_model.model.model.embed_tokens.weight", "base_model.model.lm_head.weight"

# The tiny Llama's head is tied.
MADE_BY_PEFT = {
    "tables, norms, routers and a block": (
        "glm_moe_dsa",
        dict(modules_to_save=["embed_tokens", "lm_head", "norm", "gate", "shared_experts", "1.self_attn.kv_b_proj"]),
        f"--nproc 2 {TP} 2 --attention absorbed --recompute layer",
    ),
    "tied": ("llama", dict(modules_to_save=["embed_tokens"], ensure_weight_tying=True), f"--nproc 2 {PP} 2"),
    "untied by both copies": ("llama", dict(modules_to_save=["embed_tokens", "lm_head"]), "--nproc 2 --zero 3"),
    "untied by the embedding's copy": ("llama", dict(modules_to_save=["embed_tokens"]), ""),
}


def write_adapter(model, folder, **settings):
    """With whole modules that have moved from the base, except those that no gradient reaches."""
    torch.manual_seed(0)
    config = peft.LoraConfig(
        task_type="CAUSAL_LM", r=tiny.RANK, lora_alpha=tiny.ALPHA, target_modules=["o_proj", "kv_b_proj"], **settings
    )
    adapted = peft.get_peft_model(reference.load(model), config)
    for name, tensor in adapted.named_parameters():
        if tensor.requires_grad and ".indexer." not in name:
            tensor.data += 0.03 * torch.randn_like(tensor)
    adapted.save_pretrained(folder)
    return folder


def peft_gradients(model, adapter, samples) -> tuple[float, tiny.Tensors]:
    loss, grads = reference.peft_gradients(model, adapter, samples)
    return loss, {name.replace(".modules_to_save.", "."): grad for name, grad in grads.items()}


@pytest.mark.parametrize(("family", "settings", "options"), MADE_BY_PEFT.values(), ids=MADE_BY_PEFT)
def test_pefts_adapter_trains_as_there_and_goes_back_and_merges(tmp_path, model, family, settings, options):
    base, final, merged = model(family), tmp_path / "out/final", tmp_path / "merged"
    adapter = write_adapter(base, tmp_path / "adapter", **settings)
    samples, (loss, grads) = reference.without_ties(lambda ss: peft_gradients(base, adapter, ss), lengths=LENGTHS)
    dataset = tiny.write_dataset(samples, tmp_path / "data.jsonl")
    [step] = product.train(base, dataset, final.parent, "--optimizer sgd --learning-rate 1 --adapter", adapter, options)
    assert (step["loss"], step["grad_norm"]) == pytest.approx((loss, checks.flat(grads).norm().item()), rel=1e-4)
    if settings.get("ensure_weight_tying"):
        grads[HEAD] = grads[TABLE]
    updates = {name: -grad for name, grad in grads.items()}
    checks.assert_moved(tiny.read_weights(adapter), tiny.read_weights(final), updates, tolerance=2e-3)

    checks.logprobs_match(tmp_path, base, reference.adapted(base, final), "--adapter", final, lengths=LENGTHS)
    product.run("export --model", base, "--adapter", final, "--output-dir", merged)
    expected = reference.adapted(base, final).merge_and_unload()
    torch.testing.assert_close(reference.load_strictly(merged).state_dict(), expected.state_dict())


@pytest.mark.parametrize(
    ("family", "modules", "moved"),
    [
        (
            "glm_moe_dsa",
            "lm_head,mlp.gate,0.mlp",
            ["lm_head.weight", "4.mlp.gate.weight", "0.mlp.up_proj.weight"],
        ),
        ("glm5_next", "embed_tokens,norm,f_a_proj", ["embed_tokens.weight", "0.self_attn.o_norm.weight"]),
        ("llama", "lm_head", ["embed_tokens.weight"]),
    ],
)
def test_new_adapter_is_the_trained_model_in_peft_and_resumes_to_the_same_bits(tmp_path, model, family, modules, moved):
    base, final = model(family), tmp_path / "whole/final"
    dataset = layouts.write_samples(tmp_path / "data.jsonl", LENGTHS)
    options = f"--learning-rate 0.003 --target-modules o_proj --modules-to-save {modules}"
    product.train(base, dataset, final.parent, options, "--max-steps 2")
    for steps in (1, 2):
        product.train(base, dataset, tmp_path / "parts", options, "--save-steps 1 --resume --max-steps", steps)
    checks.assert_same_bits(tmp_path / "parts/final", final)

    truth = reference.adapted(base, final)
    checks.logprobs_match(tmp_path, base, truth, "--adapter", final, lengths=LENGTHS)
    trained = sum(
        tensor.numel() for name, tensor in truth.named_parameters() if tensor.requires_grad and ".indexer." not in name
    )
    assert product.report("plan --model", base, options)["trained_parameters"] == trained
    assert product.report("plan --model", base, "--adapter", final)["trained_parameters"] == trained
    assert product.report("inspect --model", base, "--adapter", final)["adapter_unknown"] == []

    product.run("export --model", base, "--adapter", final, "--output-dir", tmp_path / "merged")
    before, after = tiny.read_weights(base), tiny.read_weights(tmp_path / "merged")
    assert after.keys() == before.keys()
    for ending in moved:
        [name] = [name for name in before if name.endswith(ending)]
        assert not after[name].equal(before[name]), name


def test_verify_checks_whole_modules_on_an_fp8_base(tmp_path, glm):
    base, dataset = (
        tiny.write_fp8(glm, tmp_path / "fp8", block=32),
        layouts.write_samples(tmp_path / "d.jsonl", LENGTHS),
    )
    report = layouts.verifies(base, dataset, "--modules-to-save embed_tokens,kv_b_proj --nproc 2", TP, 2)
    assert {"model.embed_tokens.weight", "model.layers.0.self_attn.kv_b_proj.weight"} < {
        row["name"] for row in report["checks"]
    }


def test_router_biases_stay_float32_and_a_rerun_may_repeat_its_options(tmp_path, glm, dataset):
    options = "--target-modules o_proj --modules-to-save gate"
    assert "servers take no whole modules" in product.messages(
        *product.training(glm, dataset, tmp_path / "a", options, "--save-dtype bfloat16")
    )
    name = "model.layers.1.mlp.gate.e_score_correction_bias"
    assert tiny.read_weights(tmp_path / "a/final")[f"base_model.model.{name}"].equal(tiny.read_weights(glm)[name])
    again = product.training(glm, dataset, tmp_path / "b", options, "--adapter", tmp_path / "a/final")
    assert "--modules-to-save differs" in product.error(*again, "--modules-to-save lm_head", status=2)
    product.run(*again)


@pytest.mark.parametrize(
    ("family", "options", "named"),
    [
        ("glm_moe_dsa", "--modules-to-save lm_head,classifier", "classifier matches no module"),
        ("glm_moe_dsa", "--modules-to-save indexer", "indexer matches no module"),
        ("glm_moe_dsa", "--modules-to-save mlp", "takes in model.layers.1.mlp"),
        ("glm_moe_dsa", "--modules-to-save o_proj --target-modules o_proj", "leaves no module"),
        ("glm_moe_dsa", "--modules-to-save self_attn", "takes in model.layers.0.self_attn"),
        ("glm5_next", "--modules-to-save forget_gate", "forget_gate"),
    ],
)
def test_module_that_cannot_train_whole_is_refused(model, family, options, named):
    product.refuses("plan --model", model(family), options, naming=[named])


def test_whole_tensor_that_does_not_fit_is_refused_by_name(tmp_path, llama, dataset):
    adapter = write_adapter(llama, tmp_path / "adapter", modules_to_save=["embed_tokens"], ensure_weight_tying=True)
    good = tiny.read_weights(adapter)
    evaluation = ["eval --model", llama, "--dataset", dataset, "--adapter", adapter]
    without_table = {name: tensor for name, tensor in good.items() if name != TABLE}
    for tensors in (without_table, good | {TABLE: torch.ones(300, 96)}, good | {TABLE: -good[TABLE]}):
        save_file({name: tensor.clone() for name, tensor in tensors.items()}, tmp_path / "new")
        (tmp_path / "new").replace(adapter / "adapter_model.safetensors")
        assert TABLE in product.error(*evaluation)
