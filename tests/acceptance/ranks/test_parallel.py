"""Every layout gives the answer of transformers in one process."""

import pytest

import checks
from layouts import CP, EP, PP, TP

LAYOUTS = {
    "dp3": "--nproc 3",
    "dp2-zero3": "--nproc 2 --zero 3",
    "tp2": f"--nproc 2 {TP} 2 --no-sequence-parallel",
    "tp4-sp": f"--nproc 4 {TP} 4 --sequence-parallel",
    "cp3": f"--nproc 3 {CP} 3",
    "ep4": f"--nproc 4 {EP} 4",
    "pp2": f"--nproc 2 {PP} 2 --micro-batch-tokens 50",  # In FFSSF the second stage starts on a shared layer.
    "tp4-sp-ep4": f"--nproc 4 {TP} 4 --sequence-parallel {EP} 4 --recompute layer",
    "tp2-cp2-pp2-ep2": f"--nproc 8 {TP} 2 --sequence-parallel {CP} 2 {PP} 2 {EP} 2 --recompute layer",
}


both_glms = pytest.mark.parametrize("family", ["glm_moe_dsa", "glm5_next"])


def on_layouts(*names):
    return pytest.mark.parametrize("layout", [pytest.param(LAYOUTS[name], id=name) for name in names or LAYOUTS])


@on_layouts()
@both_glms
def test_a_lora_step_has_transformers_gradients(tmp_path, model, family, layout):
    checks.lora_step(tmp_path, model(family), layout, "--attention absorbed")


@on_layouts()
@both_glms
def test_a_full_step_has_transformers_gradients(tmp_path, model, family, layout):
    checks.full_step(tmp_path, model(family), layout)


@on_layouts("dp3", "dp2-zero3", "tp2-cp2-pp2-ep2")
def test_adamw_steps_as_in_torch(tmp_path, glm, layout):
    checks.adamw_steps(tmp_path, glm, layout)


@on_layouts("dp3", "dp2-zero3", "tp2", "ep4")
def test_muon_steps_equal_the_reference(tmp_path, glm, layout):
    checks.muon_steps(tmp_path, glm, layout, split=True)


@on_layouts("tp2", "cp3", "pp2")
def test_an_indexer_step_has_the_reference_gradients(tmp_path, glm, layout):
    checks.indexer_step(tmp_path, glm, layout)


@on_layouts("dp3", "tp2", "cp3", "pp2")
@pytest.mark.parametrize("family", ["glm_moe_dsa", "glm5_next", "llama", "granitemoehybrid"])
def test_qk_clip_scales_only_the_heads_above_the_threshold(tmp_path, model, family, layout):
    checks.qk_clip_step(tmp_path, model(family), layout)


@pytest.mark.parametrize("family", ["deepseek_v3", "llama"])
def test_qk_clip_reaches_sharded_master_weights(tmp_path, model, family):
    checks.qk_clip_lasts(tmp_path, model(family), "--nproc 3 --zero 1 --dtype bfloat16", tolerance=0.04)
