"""Adapters go between gloam and PEFT whole. CI runs this under the oldest supported release too."""

import peft
import pytest
import torch

import checks
import product
import reference
import tiny

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft", "ignore::peft.utils.warning.PeftWarning")
reads_single_experts = pytest.mark.skipif(peft.__version__.startswith("0.18"), reason="it reads only stacked experts")


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_peft_applies_all_of_a_default_adapter(tmp_path, model, dataset, family):
    product.train(model(family), dataset, tmp_path / "run", "--learning-rate 0.02")
    final = tmp_path / "run/final"
    checks.logprobs_match(tmp_path, model(family), reference.adapted(model(family), final), "--adapter", final)


@reads_single_experts
@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("glm_moe_dsa", "--target-modules experts"),
        ("glm_moe_dsa", "--target-modules o_proj,experts.3.up_proj --freeze layers.2"),
        ("glm5_next", "--target-modules experts --lora-rank 3 --lora-alpha 5"),
        ("glm4_moe_lite", "--target-modules all-linear,experts"),
        ("deepseek_v32", "--target-modules all-linear,experts"),
    ],
)
def test_peft_applies_the_factors_of_any_choice_of_experts(tmp_path, model, dataset, family, options):
    product.train(model(family), dataset, tmp_path / "run", "--learning-rate 0.02", options)
    final = tmp_path / "run/final"
    checks.logprobs_match(tmp_path, model(family), reference.adapted(model(family), final), "--adapter", final)
    product.train(model(family), dataset, tmp_path / "again", "--learning-rate 0 --adapter", final)
    checks.assert_same_bits(tmp_path / "again/final", final)


@pytest.mark.parametrize("whole", [[], ["embed_tokens", "lm_head"]], ids=["frozen", "trained"])
def test_an_adapter_with_added_tokens_applies_and_merges(tmp_path, glm, dataset, whole):
    grown = reference.load(glm)
    grown.resize_token_embeddings(tiny.VOCAB + 3, mean_resizing=False)
    adapter = tiny.write_peft_adapter(grown, tmp_path / "a", target_modules=["o_proj"], modules_to_save=whole)
    with torch.no_grad():
        sample = {"input_ids": [5, tiny.VOCAB + 1, 7, tiny.VOCAB + 2]}
        expected = [reference.logprobs(grown, sample)]
    rows = tiny.write_dataset([sample], tmp_path / "rows.jsonl")
    product.train(glm, dataset, tmp_path / "run", "--learning-rate 0 --adapter", adapter)
    product.run("export --model", glm, "--adapter", tmp_path / "run/final", "--output-dir", tmp_path / "merged")
    for source, options in (glm, ("--adapter", adapter)), (tmp_path / "merged", ()):
        torch.testing.assert_close(product.logprobs(source, rows, *options), expected, atol=2e-4, rtol=0)
    assert reference.load_strictly(tmp_path / "merged").config.vocab_size == tiny.VOCAB + 3


@pytest.mark.parametrize("maker", ["gloam", "peft"])
def test_an_adapter_is_refused_on_another_architecture_whose_shapes_fit(tmp_path, model, dataset, maker):
    base, adapter = model("glm4_moe_lite"), tmp_path / "run/final"
    if maker == "gloam":
        product.train(base, dataset, tmp_path / "run", "--target-modules o_proj")
    else:
        tiny.write_peft_adapter(reference.load(base), adapter, target_modules=["o_proj"])
    using = "--model", model("deepseek_v32"), "--adapter", adapter
    assert "another architecture" in product.error("eval", *using, "--dataset", dataset)
    assert "another architecture" in product.error("export", *using, "--output-dir", tmp_path / "merged")


@pytest.mark.parametrize("mode", ["on", "init"])
def test_nora_is_refused_on_an_adapter_that_it_would_change(tmp_path, llama, dataset, mode):
    adapter = tiny.write_peft_adapter(reference.load(llama), tmp_path / "a", target_modules=["o_proj"])
    training = product.training(llama, dataset, tmp_path / "out", "--nora", mode, "--adapter")
    assert "--nora" in product.error(*training, adapter, status=2)
    product.train(llama, dataset, tmp_path / "first", "--learning-rate 0.02 --nora on")
    product.run(*training, tmp_path / "first/final")
    loss = product.report("eval --model", llama, "--adapter", tmp_path / "first/final", "--dataset", dataset)["loss"]
    assert product.steps(tmp_path / "out")[0]["loss"] == pytest.approx(loss, rel=1e-5)
