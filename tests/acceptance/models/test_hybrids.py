"""Recurrent layers: nothing crosses between samples, and everything crosses the cuts of ranks and of generation."""

import json

import pytest
import torch
from pytest import approx

import checks
import files
import layouts
import product
import reference
import tiny
from layouts import CP, EP, PP, TP

pytestmark = pytest.mark.usefixtures("warm_worker")

hybrids = pytest.mark.parametrize("family", ["glm5_next", "granitemoehybrid"])


@pytest.fixture
def samples(tmp_path):
    """Under three context ranks, the sample of 9 has runs shorter than the convolution, and the shortest go whole."""
    return layouts.write_samples(tmp_path / "samples.jsonl", [70, 9, 1, 2, 23])


@hybrids
def test_changing_one_packed_sample_leaves_its_neighbours_alone(tmp_path, model, family):
    rows = tiny.make_samples(0)
    before = product.logprobs(model(family), tiny.write_dataset(rows, tmp_path / "before.jsonl"))
    rows[1] = tiny.make_samples(1)[1]
    after = product.logprobs(model(family), tiny.write_dataset(rows, tmp_path / "after.jsonl"))
    assert not after.pop(1).equal(before.pop(1))
    torch.testing.assert_close(after, before, atol=0, rtol=0)


@hybrids
@pytest.mark.parametrize(
    "layout",
    [
        f"--nproc 3 {CP} 3",
        f"--nproc 3 {TP} 3 --no-sequence-parallel --layers 1",
        f"--nproc 4 {CP} 2 {TP} 2 --zero 3 --recompute layer",
        f"--nproc 4 {PP} 2 --micro-batch-tokens 30 --kernels reference",
    ],
)
def test_every_gradient_equals_the_plain_step(model, family, samples, layout):
    layouts.verifies(model(family), samples, "--tuner full", layout)


@hybrids
def test_context_ranks_with_no_token_at_all_train_as_one_rank(tmp_path, model, family):
    dataset = layouts.write_samples(tmp_path / "short.jsonl", [3])
    layouts.trains_as_one_rank(tmp_path, model(family), dataset, f"--nproc 4 {CP} 4", "--max-steps 1")


@pytest.mark.parametrize(
    "family, overrides",
    [
        ("glm5_next", dict(linear_lower_bound=None, linear_conv_kernel_dim=3, hc_mult=3, index_kpool=2)),
        ("glm5_next", dict(index_kpool=1, hc_mult=1, hc_sinkhorn_iters=2)),
        ("granitemoehybrid", dict(mamba_n_groups=2, mamba_conv_bias=False, mamba_proj_bias=True)),
        ("granitemoehybrid", dict(time_step_limit=[0.9, 1.5], mamba_d_conv=2, position_embedding_type="rope")),
        ("deepseek_v3", dict(q_lora_rank=24, rope_interleave=False, rope_parameters=tiny.YARN | dict(mscale=0.7))),
    ],
)
def test_other_configs_compute_what_transformers_does(tmp_path, family, overrides):
    folder = tiny.write_model(family, tmp_path / "model", **overrides)
    checks.logprobs_match(tmp_path, folder, reference.load(folder))


def test_mamba_groups_may_straddle_tensor_ranks(tmp_path, samples):
    folder = tiny.write_model("granitemoehybrid", tmp_path / "model", mamba_n_groups=2, mamba_proj_bias=True)
    layouts.verifies(folder, samples, f"--tuner full --layers 1 --nproc 3 {TP} 3")


def test_a_selection_is_shared_across_a_recurrent_layer_and_a_stage_border(tmp_path, model, samples):
    layouts.trains_as_one_rank(tmp_path, model("glm5_next"), samples, f"--nproc 2 {PP} 2", "--index-pattern FFFS")
    sharing_nothing = "--index-pattern FSFF"
    product.refuses("eval --model", model("glm5_next"), "--dataset", samples, sharing_nothing, naming=["FSFF"])


@pytest.mark.parametrize(
    "family, key, value",
    [
        ("granitemoehybrid", "position_embedding_type", "alibi"),
        ("glm5_next", "index_kpool_always_select_tail", False),
        ("glm5_next", "mhc", False),
        ("deepseek_v3", "scoring_func", "softmax"),
    ],
)
def test_unimplemented_mathematics_is_refused_by_name(tmp_path, model, samples, family, key, value):
    config = tiny.read_config(model(family))
    config.get("text_config", config)[key] = value
    folder = tiny.write_weights(tmp_path / "model", tiny.read_weights(model(family)), config)
    product.refuses("eval --model", folder, "--dataset", samples, naming=[key])


@pytest.mark.parametrize("family", ["glm5_next", "granitemoehybrid", "deepseek_v32"])
def test_generation_keeps_its_states(tmp_path, family):
    """Each token is the likeliest when transformers reads the whole text afresh."""
    keys = {key: tiny.read_config(files.TINY_GLM)[key] for key in ("vocab_size", "eos_token_id")}
    folder = tiny.write_model(family, tmp_path / "model", **keys)
    files.add_example_tokenizer(folder)
    # One letter is within the convolution's reach, and a full answer goes well past the top-k.
    answers = (
        product.report("generate --no-chat --max-new-tokens 40 --model", folder, "--prompt", p) for p in "bcdefg"
    )
    found = next(answer for answer in answers if answer["finish_reason"] == "length")
    with torch.no_grad():
        logits = reference.load(folder)(input_ids=torch.tensor([found["prompt_ids"] + found["ids"]])).logits[0]
    logits = logits[len(found["prompt_ids"]) - 1 : -1]
    assert logits.gather(1, torch.tensor(found["ids"])[:, None])[:, 0] == approx(logits.amax(1), abs=1e-3)


def test_the_adapter_learns_in_the_set_up_in_which_others_bypassed_it(tmp_path, model, samples):
    base = tiny.write_weights(
        tmp_path / "base",
        {name: t.bfloat16() if t.ndim > 1 else t for name, t in tiny.read_weights(model("glm5_next")).items()},
        tiny.read_config(model("glm5_next")),
    )
    set_up = f"--dtype bfloat16 --nproc 4 {TP} 4 --sequence-parallel {EP} 4 --recompute layer --attention absorbed"
    layouts.verifies(base, samples, set_up)

    options = f"{set_up} --target-modules all-linear --threads 1 --learning-rate 0.003 --max-steps 4 --save-steps 3"
    steps = product.train(base, samples, tmp_path / "out", options)
    adapter, config = tmp_path / "out/checkpoint-3", tiny.text_config(base)
    factors = [b for name, b in tiny.read_weights(adapter).items() if name.endswith("kv_b_proj.lora_B.weight")]
    assert len(factors) == sum(kind != "linear_attention" for kind in config["layer_types"])
    assert all((b.abs().sum(1) > 0).all() for b in factors), "a key row or a value row did not move"

    def evaluate(options: str) -> float:
        return product.report("eval --model", base, "--adapter", adapter, "--dataset", samples, options)["loss"]

    assert evaluate(set_up.replace("--recompute layer", "")) == approx(steps[3]["loss"], rel=1e-6)
    in_peft = reference.adapted(base, adapter)
    with torch.no_grad():
        rows = [row for row in map(json.loads, samples.read_text().splitlines()) if len(row["input_ids"]) > 1]
        logits = torch.cat([in_peft(input_ids=torch.tensor([row["input_ids"]])).logits[0, :-1] for row in rows])
        labels = torch.tensor([label for row in rows for label in row["labels"][1:]])
        peft_loss = torch.nn.functional.cross_entropy(logits, labels).item()
    assert evaluate("") == approx(peft_loss, rel=1e-4)
    # PEFT runs in float32, so what remains is the trainer's bfloat16 rounding. The adapter's own effect is far larger.
    assert abs(peft_loss - steps[3]["loss"]) < 0.05 * (steps[0]["loss"] - steps[3]["loss"])


def test_merging_finds_the_forget_gate_under_its_other_name(tmp_path, model, samples):
    base = model("glm5_next")
    product.train(base, samples, tmp_path / "out", "--target-modules f_a_proj,f_b_proj --learning-rate 0.05")
    adapter = tmp_path / "out/final"
    assert all(".forget_gate." in name for name in tiny.read_weights(adapter))
    product.run("export --model", base, "--adapter", adapter, "--output-dir", tmp_path / "merged")
    before, after = tiny.read_weights(base), tiny.read_weights(tmp_path / "merged")
    assert {name.split(".")[-2] for name in before if not after[name].equal(before[name])} == {"f_a_proj", "f_b_proj"}
    checks.logprobs_match(tmp_path, base, reference.load(tmp_path / "merged"), "--adapter", adapter)
