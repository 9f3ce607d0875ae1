"""The work of a step at the published widths, as the mock lists it: launches, waits and an estimated time."""

import os
from dataclasses import replace
from pathlib import Path

import pytest
from gpu_trace import FLOPS, TARGETS, launches, seconds, trace_step, waits
from gpu_workloads import WORKLOADS, needed_flops
from pytest import approx

GLM = WORKLOADS["glm52-8k"]
MATMUL = "quantised experts' matmul"


def trace(workload, options="", ranks=1):
    return trace_step(Path(os.environ["GLOAM_BUILD"], "gloam"), workload, options.split(), ranks).work


def within(work, scope):
    return [piece for piece in work if scope in piece.scopes]


def changed(workload, **changes):
    return replace(workload, model=workload.model.with_text(**changes))


def with_layers(count):
    """Each has an indexer, and so the most work that a layer can have."""
    kinds = dict(mlp_layer_types=["sparse"] * count, indexer_types=["full"] * count, index_topk_pattern="F" * count)
    return changed(GLM, num_hidden_layers=count, **kinds)


@pytest.mark.parametrize(("targets", "most"), [("all-linear", 250), ("all-linear,experts", 350)])
def test_a_layer_with_256_experts_takes_few_launches(targets, most):
    def forward_and_backward(layers):
        work = trace(with_layers(layers), f"--target-modules {targets}")
        return launches(within(work, "forward")) + launches(within(work, "backward"))

    assert 100 < forward_and_backward(2) - forward_and_backward(1) <= most


@pytest.mark.parametrize("optimizer", ["adamw", "muon", "sgd"])
def test_the_optimizers_launches_do_not_grow_with_the_experts(optimizer):
    def outside_forward_and_backward(experts):
        narrow = changed(with_layers(1), n_routed_experts=experts, hidden_size=1024, moe_intermediate_size=512)
        work = trace(narrow, f"--target-modules all-linear,experts --optimizer {optimizer}")
        assert within(work, "optimizer")
        return launches(work) - launches(within(work, "forward")) - launches(within(work, "backward"))

    assert outside_forward_and_backward(256) == outside_forward_and_backward(8)


@pytest.mark.parametrize(
    ("options", "tokens", "ranks"),
    [
        ("--recompute none", 8192, 1),
        ("--recompute partial", 8192, 1),
        ("--recompute layer", 70000, 1),  # The experts take these in three parts.
        ("--recompute nested --expert-parallel 2", 8192, 2),
    ],
)
def test_the_host_waits_once_in_a_layer_and_not_when_it_is_recomputed(options, tokens, ranks):
    work = trace(replace(GLM, lengths=(tokens,)), options, ranks)
    assert [waits(within(within(work, "forward"), f"layer.{layer}")) for layer in range(2)] == [1, 1]
    assert waits(within(work, "backward")) == 0


def test_only_experts_with_rows_are_read_or_uploaded():
    """Four tokens reach 32 of the 256."""

    def moved(work, name):
        return sum(piece.bytes for piece in work if piece.name == name)

    narrow = changed(
        with_layers(1), hidden_size=512, moe_intermediate_size=1024, num_attention_heads=2, num_key_value_heads=2
    )
    few, many = (trace(replace(narrow, lengths=(tokens,)), "--offload base") for tokens in (4, 32))
    idle = (256 - 32) * 3 * 512 * 1024
    rows = (256 - 32) * (2 * 512 + 3 * 1024) * 2
    # Forward and backward, a code is read once to multiply by it, and moves one byte each way to upload it.
    assert moved(many, MATMUL) - moved(few, MATMUL) == 2 * (idle + rows)
    assert moved(many, "aten::copy_") - moved(few, "aten::copy_") == approx(2 * 2 * idle, rel=0.01)


def test_the_indexers_loss_and_sinkhorns_iterations_take_few_launches():
    assert (
        0
        < launches(
            within(trace(with_layers(1), "--tuner full --train-only indexer --indexer-loss-coef 1"), "indexer loss")
        )
        <= 160
    )
    flash = WORKLOADS["flash-4k"]
    assert launches(trace(changed(flash, hc_sinkhorn_iters=2))) == launches(trace(flash))


@pytest.mark.parametrize("name", TARGETS)
def test_the_estimate_reaches_its_share_of_the_limit(name):
    work, needed = trace(WORKLOADS[name]), needed_flops(WORKLOADS[name])
    assert sum(piece.flops for piece in work) > 0.95 * needed  # The first layer's input needs no gradient.
    assert needed / FLOPS["library"] / seconds(work) >= TARGETS[name]


def test_hopper_widens_no_expert_unless_it_has_thousands_of_rows():
    def widened(tokens):
        work = trace(replace(changed(GLM, n_routed_experts=8), lengths=(tokens,)))
        return sum(piece.bytes for piece in work if piece.name == "FP8 dequantisation")

    # In two layers, forward and backward, a code is read and two bytes are written.
    assert widened(2568) - widened(2560) == 2 * 2 * 3 * (8 * 3 * 2048 * 6144)


def test_a_rank_of_eight_reads_an_eighth_of_the_experts():
    def read(work):
        return sum(piece.bytes for piece in work if piece.name == MATMUL)

    alone, spread = trace(GLM), trace(GLM, "--expert-parallel 8", ranks=8)
    codes = 2 * 2 * 256 * 3 * 2048 * 6144  # two layers, forward and backward
    assert read(alone) - read(spread) == approx(codes * 7 / 8, rel=0.01)
    routed_bytes = 8192 * 8 * 6144 * 2
    sent = sum(piece.bytes for piece in spread if piece.kind == "link")
    # In each layer the rows go there and back, in the forward and in the backward pass.
    assert sent == approx(2 * 4 * routed_bytes * 7 / 8, rel=0.01)
