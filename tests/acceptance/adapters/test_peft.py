"""Adapters that PEFT made: gloam computes what PEFT does with them, or says which feature it lacks."""

import json

import pytest
import torch
from safetensors.torch import save_file

import checks
import product
import reference
import tiny

ATTENTION = ["q_b_proj", "kv_b_proj", "o_proj"]
FEATURES = {
    "rslora": dict(target_modules=ATTENTION, use_rslora=True),
    "rank and alpha patterns": dict(
        target_modules=ATTENTION,
        rank_pattern={"kv_b_proj": 7, r"layers\.[01]\.self_attn\.o_proj": 1},
        alpha_pattern={"^model.layers.2.self_attn.kv_b_proj": 30, "q_b_proj": 2},
    ),
    "regex targets": dict(target_modules=r".*\.(1|3)\.self_attn\.(kv_._proj\w*|o_proj)"),
    "regex with a lookahead": dict(target_modules=r"^(?!.*\.2\.).*\.(o|q_a)_proj$"),
    "a dense MLP": dict(target_modules=["0.mlp.gate_proj", "0.mlp.down_proj"]),
    "chosen layers and exclusions": dict(
        target_modules=ATTENTION, layers_to_transform=[0, 2], exclude_modules=["2.self_attn.o_proj"]
    ),
    "head": dict(target_modules=["lm_head", "o_proj"]),
}
REFUSED = {
    "use_dora": dict(use_dora=True),
    "bias": dict(bias="all"),
    "lora_bias": dict(lora_bias=True),
    "init_lora_weights": dict(init_lora_weights="pissa"),
    "embed_tokens": dict(target_modules=["q_proj", "embed_tokens"]),
}

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft", "ignore::peft.utils.warning.PeftWarning")


@pytest.fixture
def make_adapter(tmp_path):
    return lambda model, **settings: tiny.write_peft_adapter(reference.load(model), tmp_path / "adapter", **settings)


def factors_of(model) -> tiny.Tensors:
    return {name.replace(".default.", "."): tensor for name, tensor in model.state_dict().items() if ".lora_" in name}


def scales_of(model) -> dict[str, dict]:
    return {name: module.scaling for name, module in model.named_modules() if hasattr(module, "lora_A")}


def replace_tensor(adapter, name: str, tensor: torch.Tensor | None) -> None:
    tensors = tiny.read_weights(adapter) | {name: tensor}
    save_file({key: t.clone() for key, t in tensors.items() if t is not None}, adapter / "adapter_model.safetensors")


@pytest.mark.parametrize("settings", FEATURES.values(), ids=FEATURES)
def test_adapter_trains_as_in_peft_and_goes_back_to_it(tmp_path, glm, make_adapter, settings):
    adapter = make_adapter(glm, **settings)
    samples, (loss, grads) = reference.without_ties(lambda ss: reference.peft_gradients(glm, adapter, ss), longest=50)
    dataset = tiny.write_dataset(samples, tmp_path / "data.jsonl")
    [step] = product.train(
        glm, dataset, tmp_path / "out", "--optimizer sgd --learning-rate", checks.RATE, "--adapter", adapter
    )
    assert step["loss"] == pytest.approx(loss, rel=1e-4)
    before, after = (reference.adapted(glm, folder) for folder in (adapter, tmp_path / "out/final"))
    checks.assert_moved(
        factors_of(before),
        factors_of(after),
        {name: -checks.RATE * grad for name, grad in grads.items()},
        tolerance=2e-3,
    )
    assert scales_of(after) == scales_of(before)


@pytest.mark.parametrize("family", ["glm_moe_dsa", "llama"])
def test_all_linear_adapter_gives_pefts_logprobs(tmp_path, model, make_adapter, family):
    """On GLM, PEFT's `all-linear` takes in the indexers, whose B no gradient ever moves from zero."""
    adapter = make_adapter(model(family), target_modules="all-linear")
    checks.logprobs_match(tmp_path, model(family), reference.adapted(model(family), adapter), "--adapter", adapter)


@pytest.mark.parametrize("targets", [["gate_proj", "up_proj"], r".*\.(1|3)\.mlp\.shared_experts\.down_proj"])
def test_names_that_peft_extends_to_the_routed_experts_give_its_logprobs(tmp_path, glm, dataset, make_adapter, targets):
    adapter = make_adapter(glm, target_modules=targets)
    product.train(glm, dataset, tmp_path / "out", "--learning-rate 0 --adapter", adapter)
    checks.logprobs_match(tmp_path, glm, reference.adapted(glm, adapter), "--adapter", tmp_path / "out/final")
    checks.logprobs_match(tmp_path, glm, reference.adapted(glm, tmp_path / "out/final"), "--adapter", adapter)


def test_merge_follows_rslora_and_patterns(tmp_path, glm, make_adapter):
    adapter = make_adapter(glm, **FEATURES["rank and alpha patterns"], use_rslora=True)
    product.run("export --model", glm, "--adapter", adapter, "--output-dir", tmp_path / "merged")
    expected = reference.adapted(glm, adapter).merge_and_unload()
    torch.testing.assert_close(reference.load(tmp_path / "merged").state_dict(), expected.state_dict())


def test_adapter_on_a_tied_head_leaves_the_embedding_alone_and_merges_into_a_head_of_its_own(tmp_path, llama, dataset):
    product.train(llama, dataset, tmp_path / "out", "--target-modules lm_head --learning-rate 0.01")
    adapter = tmp_path / "out/final"
    checks.logprobs_match(tmp_path, llama, reference.adapted(llama, adapter), "--adapter", adapter)
    product.run("export --model", llama, "--adapter", adapter, "--output-dir", tmp_path / "merged")
    assert tiny.read_config(tmp_path / "merged")["tie_word_embeddings"] is False
    checks.logprobs_match(tmp_path, llama, reference.load(tmp_path / "merged"), "--adapter", adapter)


def test_stored_head_that_differs_from_the_base_is_used(tmp_path, glm, make_adapter):
    """PEFT saves the frozen head beside an adapter on it, and loads that copy over the base's."""
    adapter, name = make_adapter(glm, target_modules=["lm_head"]), "base_model.model.lm_head.base_layer.weight"
    replace_tensor(adapter, name, -tiny.read_weights(adapter)[name])
    checks.logprobs_match(tmp_path, glm, reference.adapted(glm, adapter), "--adapter", adapter)


def test_indexer_factors_that_have_moved_are_refused(glm, dataset, make_adapter):
    adapter = make_adapter(glm, target_modules=["wk", "o_proj"])
    name = "base_model.model.model.layers.0.self_attn.indexer.wk.lora_B.weight"
    replace_tensor(adapter, name, tiny.read_weights(adapter)[name] + 0.1)
    assert "layers.0.self_attn.indexer.wk" in product.error(
        "eval --model", glm, "--adapter", adapter, "--dataset", dataset
    )


@pytest.mark.parametrize("cause", REFUSED)
def test_feature_that_gloam_lacks_is_refused_by_name(llama, dataset, make_adapter, cause):
    adapter = make_adapter(llama, **dict(target_modules=["q_proj"]) | REFUSED[cause])
    assert cause in product.error("eval --model", llama, "--adapter", adapter, "--dataset", dataset)


def test_dropout_is_off_in_eval_and_can_be_waived_for_training(tmp_path, llama, dataset, make_adapter):
    adapter = make_adapter(llama, target_modules=["q_proj"], lora_dropout=0.5)
    checks.logprobs_match(tmp_path, llama, reference.adapted(llama, adapter), "--adapter", adapter)
    training = product.training(llama, dataset, tmp_path / "out", "--adapter", adapter)
    assert "dropout of 0.5, and trains with 0" in product.messages(*training, "--lora-dropout 0")
    assert json.loads((tmp_path / "out/final/adapter_config.json").read_text())["lora_dropout"] == 0


@pytest.mark.parametrize("option", ["--lora-rank 64", "--lora-alpha 1", "--target-modules o_proj", "--tuner full"])
def test_option_that_the_adapter_would_overrule_is_refused(tmp_path, llama, dataset, make_adapter, option):
    adapter = make_adapter(llama, target_modules=["q_proj"])
    training = product.training(llama, dataset, tmp_path / "out", "--adapter", adapter, option)
    assert option.split()[0] in product.error(*training, status=2)


@pytest.mark.parametrize(
    ("name", "tensor"),
    [
        pytest.param("layers.0.self_attn.q_proj.lora_B.weight", None, id="missing"),
        pytest.param("layers.0.self_attn.q_proj.lora_B.weight", torch.ones(5, tiny.RANK), id="misshapen"),
        pytest.param("layers.0.self_attn.qkv_proj.lora_A.weight", torch.ones(tiny.RANK, 96), id="stray"),
    ],
)
def test_factor_that_does_not_fit_is_refused_by_name(llama, dataset, make_adapter, name, tensor):
    adapter = make_adapter(llama, target_modules=["q_proj"])
    replace_tensor(adapter, f"base_model.model.model.{name}", tensor)
    assert name in product.error("eval --model", llama, "--adapter", adapter, "--dataset", dataset)


@pytest.mark.parametrize(("length", "cause"), [(4096, "cannot read the pattern"), (200_000, "4,096 characters")])
def test_deeply_nested_pattern_is_refused_and_does_not_overflow_the_stack(tmp_path, llama, length, cause):
    (tmp_path / "adapter_config.json").write_text(json.dumps({"target_modules": "(" * length}))
    assert cause in product.error("plan --model", llama, "--adapter", tmp_path)


def test_no_pattern_can_backtrack_without_end(tmp_path, llama):
    def plan_for(targets):
        (tmp_path / "adapter_config.json").write_text(json.dumps({"r": 2, "lora_alpha": 2, "target_modules": targets}))
        return "plan --model", llama, "--adapter", tmp_path

    trained = [product.report(*plan_for(targets))["memory"]["trained"] for targets in (["o_proj"], "((.*)*)*o_proj")]
    assert trained[0] == trained[1] > 0
    assert "cannot read the pattern" in product.error(*plan_for(r"(.*)\1"))
