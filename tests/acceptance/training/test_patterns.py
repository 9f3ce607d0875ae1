"""--train-only and --freeze: what they leave moves by its gradient, and the rest keeps its bits."""

import json
import re

import pytest
import torch

import checks
import product
import reference
import tiny
from layouts import CP, EP, PP, TP

LENGTHS = [41, 7, 22]

# Each with a regular expression for the tensors that should train.
FULL = {
    "freeze": ("--freeze embed_tokens,mlp.gate,layers.1-2,*norm", r"^(?!.*(embed|\.gate\.|layers\.[12]\.|norm))"),
    "upper layers, on stages of which one trains nothing": (
        f"--train-only layers.3-4,lm_head --freeze o_proj --nproc 2 {PP} 2 --recompute layer --micro-batch-tokens 30",
        r"(layers\.[34]\.(?!.*o_proj)|lm_head)",
    ),
    "experts that one rank holds": (
        f"--train-only layers.2-3.mlp.experts.0-2.up_proj --nproc 2 {EP} 2 {TP} 2",
        r"layers\.[23]\.mlp\.experts\.[012]\.up_proj",
    ),
    "sharded weights": (
        f"--train-only kv_b_proj,*layernorm --attention absorbed --nproc 2 {CP} 2 --zero 3",
        r"kv_b_proj|layernorm",
    ),
}


def only(gradients, expression: str):
    def narrowed(samples):
        loss, grads = gradients(samples)
        return loss, {name: grad for name, grad in grads.items() if re.search(expression, name)}

    return narrowed


@pytest.mark.parametrize(("options", "expression"), FULL.values(), ids=FULL)
def test_full_tuning_moves_just_what_is_chosen(tmp_path, glm, options, expression):
    gradients = only(lambda samples: reference.full_gradients(glm, samples), expression)
    checks.sgd_step(tmp_path, glm, glm, gradients, "--tuner full", options, lengths=LENGTHS)


@pytest.mark.parametrize(
    ("options", "expression"),
    [("--freeze lora_A,layers.0", r"layers\.[^0].*lora_B"), ("--freeze lora_B --nproc 2 --zero 3", "lora_A")],
)
def test_frozen_factors_of_a_stored_adapter_act_and_are_saved(tmp_path, glm, options, expression):
    adapter = tiny.write_adapter(reference.load(glm), tmp_path / "adapter")
    gradients = only(lambda samples: reference.adapter_gradients(glm, tiny.read_weights(adapter), samples), expression)
    checks.sgd_step(
        tmp_path, glm, adapter, gradients, "--attention absorbed --adapter", adapter, options, lengths=LENGTHS
    )


def test_new_adapter_has_no_factors_on_frozen_modules_and_plan_counts_the_same(tmp_path, glm, dataset):
    options = "--target-modules o_proj,kv_b_proj --train-only layers.3-4 --freeze 4.self_attn.o_proj"
    product.train(glm, dataset, tmp_path, options)
    assert json.loads((tmp_path / "final/adapter_config.json").read_text())["target_modules"] == [
        f"model.layers.{layer}.self_attn.{module}"
        for layer, module in [(3, "kv_b_proj"), (3, "o_proj"), (4, "kv_b_proj")]
    ]
    trained = sum(map(torch.numel, tiny.read_weights(tmp_path / "final").values()))
    assert product.report("plan --model", glm, options)["trained_parameters"] == trained


def test_frozen_layers_keep_their_indexers_and_router_biases_also_on_resume(tmp_path, glm, dataset):
    options = "--tuner full --optimizer muon --indexer-loss-coef 1 --router-bias-rate 0.01 --freeze layers.0-2"
    product.train(glm, dataset, tmp_path / "whole", options, "--max-steps 2")
    for steps in (1, 2):
        product.train(glm, dataset, tmp_path / "parts", options, "--save-steps 1 --resume --max-steps", steps)
    checks.assert_same_bits(tmp_path / "parts/final", tmp_path / "whole/final")
    before, after = tiny.read_weights(glm), tiny.read_weights(tmp_path / "whole/final")
    moved = [name for name in before if not after[name].equal(before[name])]
    assert not [name for name in moved if re.search(r"layers\.[012]\.", name)]
    assert {"model.layers.3.mlp.gate.e_score_correction_bias", "model.layers.4.self_attn.indexer.wk.weight"} < set(
        moved
    )
    changed = product.training(glm, dataset, tmp_path / "parts", options, "--resume --freeze layers.0-1")
    assert "--freeze" in product.error(*changed)


@pytest.mark.parametrize(
    ("family", "options", "named"),
    [
        ("glm_moe_dsa", "--tuner full --freeze mlp.gat", "--freeze mlp.gat matches no tensor"),
        ("glm_moe_dsa", "--tuner full --train-only layers.5-9,lm_head", "--train-only layers.5-9 matches no tensor"),
        ("glm_moe_dsa", "--tuner full --train-only indexer,lm_head", "--train-only indexer matches only"),
        ("glm_moe_dsa", "--train-only o_proj,lm_head", "--train-only lm_head matches only"),
        ("glm_moe_dsa", "--tuner full --freeze *", "nothing to train"),
        ("glm_moe_dsa", "--freeze layers", "none of --target-modules"),
        ("glm_moe_dsa", "--modules-to-save lm_head --freeze lm_head", "nothing of --modules-to-save"),
        ("glm_moe_dsa", "--tuner full --qk-clip 100 --freeze kv_b_proj", "--qk-clip changes"),
        ("glm_moe_dsa", "--tuner full --indexer-loss-coef 1 --freeze indexer", "--indexer-loss-coef"),
        ("glm_moe_dsa", "--tuner full --router-bias-rate 0.1 --freeze mlp.gate", "--router-bias-rate"),
        ("llama", "--tuner full --freeze lm_head", "name embed_tokens"),
    ],
)
def test_patterns_that_cannot_be_honoured_are_refused(model, family, options, named):
    assert named in product.error("plan --model", model(family), options, status=2)
