"""A model need not divide by its ranks, and a layout that cannot work is refused with the numbers that clash."""

import pytest

import layouts
import product
import tiny
from layouts import CP, EP, PP, TP


@pytest.fixture(scope="module")
def prime_glm(tmp_path_factory):
    """No count in it divides by 2 or 3."""
    sizes = dict(
        vocab_size=251,
        num_attention_heads=5,
        num_key_value_heads=5,
        n_routed_experts=7,
        intermediate_size=53,
        moe_intermediate_size=19,
    )
    return tiny.write_model("glm_moe_dsa", tmp_path_factory.mktemp("prime"), **sizes)


@pytest.fixture(scope="module")
def biased_llama(tmp_path_factory):
    """Its embedding is its head, and every projection has a bias."""
    sizes = dict(num_hidden_layers=3, num_attention_heads=6, num_key_value_heads=3, vocab_size=251)
    return tiny.write_model("llama", tmp_path_factory.mktemp("llama"), attention_bias=True, mlp_bias=True, **sizes)


@pytest.fixture
def samples(tmp_path):
    return layouts.write_samples(tmp_path / "data.jsonl", [37, 7, 23, 19])


@pytest.mark.parametrize(
    "layout",
    [
        pytest.param(f"--nproc 3 {TP} 3 {EP} 3", id="heads-vocabulary-experts"),
        pytest.param(f"--nproc 4 {TP} 2 --no-sequence-parallel {EP} 2 --zero 3", id="shards-of-slices"),
        # In FFSSF the third stage has only a shared layer, and passes the selection on to the fourth.
        pytest.param(f"--nproc 5 {PP} 5 --micro-batch-tokens 30 --recompute layer", id="a-layer-a-stage"),
    ],
)
def test_sizes_that_do_not_divide_train_as_on_one_rank(tmp_path, one_rank, prime_glm, samples, layout):
    product.train(prime_glm, samples, tmp_path / "many", layouts.TWO_STEPS, layout)
    layouts.assert_same_run(tmp_path / "many", one_rank(prime_glm, samples), prime_glm)


@pytest.mark.parametrize(
    "layout",
    [
        pytest.param(f"--nproc 3 {PP} 3 --micro-batch-tokens 30", id="pp3"),
        pytest.param(f"--nproc 4 {PP} 2 {TP} 2 --zero 0", id="pp2-tp2-zero0"),
        pytest.param(f"--nproc 4 {PP} 2 {CP} 2 --zero 3 --micro-batch-tokens 30", id="pp2-cp2-zero3"),
        pytest.param(f"--nproc 3 {TP} 3 --no-sequence-parallel", id="tp3"),
    ],
)
def test_tied_embeddings_and_biases_train_as_on_one_rank(tmp_path, one_rank, biased_llama, samples, layout):
    product.train(biased_llama, samples, tmp_path / "many", layouts.TWO_STEPS, layout)
    layouts.assert_same_run(tmp_path / "many", one_rank(biased_llama, samples), biased_llama)


def test_an_adapter_on_a_tied_head_across_stages_passes_verify(biased_llama, samples):
    report = layouts.verifies(biased_llama, samples, f"--nproc 4 {PP} 2 {TP} 2 --target-modules all-linear,lm_head")
    assert any("lm_head.lora_A" in row["name"] for row in report["checks"])


def test_an_adapter_with_fewer_rows_than_ranks_is_sharded(glm, samples):
    layouts.verifies(glm, samples, "--nproc 3 --zero 3 --lora-rank 1")


@pytest.mark.parametrize(
    ("family", "layout", "naming"),
    [
        ("glm_moe_dsa", f"--nproc 3 {TP} 2", [f"{TP} 2", "3 ranks"]),
        ("glm_moe_dsa", f"{CP} 2", [f"{CP} 2", "1 rank"]),
        ("glm_moe_dsa", f"--nproc 4 {PP} 2 {EP} 4", [f"{EP} 4", "2 ranks"]),
        ("glm_moe_dsa", f"--nproc 3 {PP} 3 --layers 2", [f"{PP} 3", "2 layers"]),
        ("glm_moe_dsa", f"--nproc 5 {TP} 5", [f"{TP} 5", "4 heads"]),
        ("llama", f"--nproc 3 {TP} 3", [f"{TP} 3", "2 heads"]),
        ("llama", f"--nproc 2 {EP} 2", [EP, "no experts"]),
    ],
)
def test_an_impossible_layout_is_refused_with_its_numbers(tmp_path, model, samples, family, layout, naming):
    product.refuses(*product.training(model(family), samples, tmp_path / "out", "--threads 1", layout), naming=naming)
    assert not (tmp_path / "out").exists()


def test_more_expert_ranks_than_experts_are_refused(tmp_path, samples):
    model = tiny.write_model("glm_moe_dsa", tmp_path / "model", n_routed_experts=2)
    words = product.training(model, samples, tmp_path / "out", f"--threads 1 --nproc 3 {EP} 3")
    product.refuses(*words, naming=[f"{EP} 3", "2 experts"])
