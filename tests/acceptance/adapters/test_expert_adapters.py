"""Adapters that PEFT puts on the stacked experts, and which adapters vLLM serves."""

import json
import re

import pytest
import torch
from safetensors.torch import save_file

import checks
import product
import reference
import tiny

BOTH = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
FORMS = {
    "both parameters": dict(target_modules=[], target_parameters=BOTH),
    "gate and up alone": dict(target_modules=["o_proj"], target_parameters=["1.mlp.experts.gate_up_proj"]),
    "down alone": dict(target_modules=r".*\.q_b_proj", target_parameters=["experts.down_proj"]),
    "patterns": dict(
        target_modules=["o_proj"],
        target_parameters=BOTH,
        rank_pattern={"gate_up_proj": 3},
        alpha_pattern={"2.mlp.experts.down_proj": 30},
    ),
}

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft", "ignore::RuntimeWarning:peft")


def turn_round(adapter, **config) -> None:
    """Rewrites stacked factors as PEFT 0.18 stores the same change: each takes the other's place."""
    tensors, experts = tiny.read_weights(adapter), tiny.MOE["n_routed_experts"]
    for a_name in [name for name in tensors if ".experts." in name and "lora_A" in name]:
        b_name = a_name.replace("lora_A", "lora_B")
        a, b = tensors[a_name].unflatten(0, (experts, -1)), tensors[b_name].unflatten(1, (-1, experts))
        tensors[a_name] = b.permute(2, 1, 0).flatten(0, 1).contiguous()
        tensors[b_name] = a.permute(2, 1, 0).flatten(1).contiguous()
    save_file(tensors, adapter / "adapter_model.safetensors")
    edit_config(adapter, **config)


def edit_config(adapter, **config) -> None:
    file = adapter / "adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | config))


@pytest.mark.parametrize("settings", FORMS.values(), ids=FORMS)
def test_stacked_adapter_gives_pefts_logprobs_either_way_round_and_after_a_save(tmp_path, glm, dataset, settings):
    adapter = tiny.write_peft_adapter(reference.load(glm), tmp_path / "adapter", **settings)
    truth = reference.adapted(glm, adapter).merge_and_unload()
    checks.logprobs_match(tmp_path, glm, truth, "--adapter", adapter)
    turn_round(adapter, peft_version="0.18.0")
    checks.logprobs_match(tmp_path, glm, truth, "--adapter", adapter)

    product.train(glm, dataset, tmp_path / "out", "--learning-rate 0 --nproc 2 --expert-parallel 2 --adapter", adapter)
    saved = tmp_path / "out/final"
    assert any(".mlp.experts.7." in name for name in tiny.read_weights(saved))
    product.run("export --model", glm, "--adapter", saved, "--output-dir", tmp_path / "merged")
    torch.testing.assert_close(reference.load(tmp_path / "merged").state_dict(), truth.state_dict())


def test_an_empty_list_may_stand_for_no_patterns(tmp_path, glm, dataset):
    settings = dict(target_modules=[], target_parameters=BOTH, alpha_pattern={"down_proj": 30})
    adapter = tiny.write_peft_adapter(reference.load(glm), tmp_path / "adapter", **settings)
    truth = reference.adapted(glm, adapter).merge_and_unload()
    edit_config(adapter, rank_pattern=[])
    product.train(glm, dataset, tmp_path / "out", "--learning-rate 0 --adapter", adapter)
    checks.logprobs_match(tmp_path, glm, truth, "--adapter", tmp_path / "out/final")


def test_square_matrices_go_by_the_version_of_peft(tmp_path, glm, dataset):
    """The tiny model's gate_up_proj is square, as GLM-5.3-Flash's is."""
    adapter = tiny.write_peft_adapter(
        reference.load(glm), tmp_path / "adapter", target_modules=[], target_parameters=BOTH[:1]
    )
    truth = reference.adapted(glm, adapter).merge_and_unload()
    turn_round(adapter, peft_version="0.18.1")
    checks.logprobs_match(tmp_path, glm, truth, "--adapter", adapter)
    edit_config(adapter, peft_version=None)
    assert "peft_version" in product.error("eval --model", glm, "--adapter", adapter, "--dataset", dataset)


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        (dict(r=5), "rank 5"),
        (dict(r=8), "experts.4.gate_proj"),
        (dict(target_parameters=None), "experts.base_layer.lora_A"),
        (dict(target_parameters=[*BOTH, "mlp.gate.weight"]), "mlp.gate.lora_A"),
        (dict(target_parameters=[*BOTH, "o_proj.weight"]), "o_proj.weight"),
    ],
)
def test_config_that_does_not_fit_the_stacked_factors_is_refused(tmp_path, glm, dataset, config, cause):
    adapter = tiny.write_peft_adapter(reference.load(glm), tmp_path / "adapter", **FORMS["both parameters"])
    edit_config(adapter, **config)
    assert cause in product.error("eval --model", glm, "--adapter", adapter, "--dataset", dataset)


@pytest.mark.parametrize(
    ("family", "ignored"),
    [("glm_moe_dsa", {"kv_b_proj"}), ("glm5_next", {"kv_b_proj", "f_a_proj", "f_b_proj"}), ("llama", set())],
)
def test_vllm_target_is_all_linear_without_what_train_warns_about(tmp_path, model, dataset, family, ignored):
    adapted, warnings = {}, {}
    for target in ("all-linear", "vllm"):
        said = product.messages(
            *product.training(model(family), dataset, tmp_path / target, "--target-modules", target)
        )
        warnings[target] = " ".join(re.findall(r"vLLM [^(]*\(([^)]*)\)", said)).replace(",", "").split()
        adapted[target] = {name.split(".")[-3] for name in tiny.read_weights(tmp_path / target / "final")}
    assert adapted["vllm"] == adapted["all-linear"] - ignored
    assert set(warnings["all-linear"]) == ignored
    assert not warnings["vllm"]
