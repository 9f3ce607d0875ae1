"""A changed tensor is rounded without bias, and to the same bits on every layout."""

import pytest
import torch
from safetensors.torch import save_file

import checks
import product
import reference
import tiny

TYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16}


def stored_in(source, folder, precision):
    if precision == "fp8":
        product.run("export --save-dtype fp8 --model", source, "--output-dir", folder)
        return folder
    weights = {n: t if "bias" in n else t.to(TYPES[precision]) for n, t in tiny.read_weights(source).items()}
    return tiny.write_weights(folder, weights, tiny.read_config(source))


def share_kept(before, exact, saved):
    start, wanted, found = (tiny.dequantize(tiny.read_weights(folder)) for folder in (before, exact, saved))
    change, moved = (checks.flat({name: end[name].float() - start[name] for name in start}) for end in (wanted, found))
    return (moved @ change / (change @ change)).item()


@pytest.mark.parametrize(("precision", "rate"), [("bfloat16", 2e-5), ("float16", 3e-6), ("fp8", 3e-4)])
def test_full_tuning_keeps_changes_far_below_a_step_of_the_format(tmp_path, glm, dataset, precision, rate):
    base = stored_in(glm, tmp_path / "base", precision)
    options = "train --tuner full --model", base, "--dataset", dataset, "--learning-rate", rate, "--output-dir"
    product.run(*options, tmp_path / "exact", "--save-dtype float32")
    product.run(*options, tmp_path / "saved", "--save-dtype fp8" if precision == "fp8" else "")
    assert share_kept(base, tmp_path / "exact/final", tmp_path / "saved/final") == pytest.approx(1, abs=0.03)


def test_each_value_goes_to_one_of_its_two_neighbours(tmp_path, llama, dataset):
    for precision in ("float32", "bfloat16"):
        product.train(llama, dataset, tmp_path / precision, "--tuner full --save-dtype", precision)
    exact, saved = (tiny.read_weights(tmp_path / precision / "final") for precision in ("float32", "bfloat16"))
    for name, values in exact.items():
        steps_up = saved[name].view(torch.int16) - (values.view(torch.int32) >> 16)
        assert set(steps_up.unique().tolist()) == {0, 1}, name


@pytest.mark.parametrize("precision", ["bfloat16", "float16", "fp8"])
def test_a_value_that_has_not_changed_stays(tmp_path, glm, dataset, precision):
    base = stored_in(glm, tmp_path / "base", precision)
    saving = "--save-dtype fp8" if precision == "fp8" else ""
    inputs = "--model", base, "--dataset", dataset
    product.run("train --tuner full --learning-rate 0", *inputs, saving, "--output-dir", tmp_path / "run")
    saved = tiny.read_weights(tmp_path / "run/final")
    for name, tensor in tiny.read_weights(base).items():
        torch.testing.assert_close(saved[name].float(), tensor.float(), atol=0, rtol=2e-7, msg=name)


@pytest.mark.parametrize("precision", ["bfloat16", "fp8"])
def test_the_same_values_get_the_same_bits_on_every_layout(tmp_path, model, dataset, precision):
    """Its convolutions have three dimensions."""
    layouts = {"one": "", "four": "--nproc 4 --tensor-parallel 2 --expert-parallel 2 --zero 3"}
    for name, layout in layouts.items():
        options = "--tuner full --learning-rate 0 --save-dtype", precision, layout
        product.train(model("glm5_next"), dataset, tmp_path / name, *options)
    one, four = ((tmp_path / name / "final/model.safetensors").read_bytes() for name in layouts)
    assert one == four


@pytest.mark.parametrize("changed_by", ["merging", "training"])
def test_copies_of_the_head_stay_equal_to_it(tmp_path, model, dataset, changed_by):
    source = model("glm4_moe_lite")
    copy = f"model.layers.{tiny.read_config(source)['num_hidden_layers']}.shared_head.head.weight"
    head = tiny.read_weights(source)["lm_head.weight"]
    with_copy = tiny.write_variant(source, tmp_path / "copy", {copy: head.clone()}, num_nextn_predict_layers=1)
    base = stored_in(with_copy, tmp_path / "base", "bfloat16")
    tuner = "--tuner full" if changed_by == "training" else "--target-modules lm_head"
    product.run("train --model", base, "--dataset", dataset, tuner, "--output-dir", tmp_path / "run")
    result = tmp_path / "run/final"
    if changed_by == "merging":
        product.run("export --model", base, "--adapter", result, "--output-dir", result := tmp_path / "merged")
    saved = tiny.read_weights(result)
    assert saved[copy].equal(saved["lm_head.weight"])
    assert not saved[copy].equal(head.bfloat16())


@pytest.mark.parametrize("saving", ["", "--save-dtype fp8"])
def test_a_merge_keeps_a_faint_adapter(tmp_path, glm, saving):
    base = stored_in(glm, tmp_path / "base", "fp8" if saving else "bfloat16")
    adapter = tiny.write_adapter(reference.load(glm), tmp_path / "adapter")
    size = 5e-3 if saving else 5e-4
    factors = {name: t * (size if "lora_B" in name else 1) for name, t in tiny.read_weights(adapter).items()}
    save_file(factors, adapter / "adapter_model.safetensors")
    merging = "export --model", base, "--adapter", adapter, "--output-dir"
    product.run(*merging, tmp_path / "exact", "--save-dtype float32")
    report = product.report(*merging, tmp_path / "saved", saving)
    kept = share_kept(base, tmp_path / "exact", tmp_path / "saved")
    assert kept == pytest.approx(1, abs=0.05)
    assert report["change_lost"] == pytest.approx(max(0, 1 - kept), abs=1e-3)


def test_whole_modules_of_an_adapter_in_bfloat16_keep_their_change(tmp_path, llama, dataset):
    base = stored_in(llama, tmp_path / "base", "bfloat16")
    for precision in ("float32", "bfloat16"):
        options = "--modules-to-save embed_tokens --learning-rate 2e-4 --save-dtype", precision
        product.train(base, dataset, tmp_path / precision, *options)
    name = "model.embed_tokens.weight"
    start = tiny.read_weights(base)[name].double()
    change, moved = (
        (tiny.read_weights(tmp_path / precision / "final")[f"base_model.model.{name}"] - start).flatten()
        for precision in ("float32", "bfloat16")
    )
    assert (moved @ change / (change @ change)).item() == pytest.approx(1, abs=0.1)


@pytest.mark.parametrize(("precision", "rate", "result"), [("bfloat16", 2e-5, "checkpoint-1"), ("fp8", 3e-4, "final")])
def test_a_tuned_model_keeps_its_change_when_a_later_export_narrows_it(tmp_path, glm, dataset, precision, rate, result):
    base, run = stored_in(glm, tmp_path / "base", precision), tmp_path / "run"
    inputs = "--model", base, "--dataset", dataset
    product.run("train --tuner full --save-steps 1 --learning-rate", rate, *inputs, "--output-dir", run)
    product.run("export --model", run / result, "--output-dir", tmp_path / "copy")
    product.run("export --model", tmp_path / "copy", "--save-dtype", precision, "--output-dir", tmp_path / "narrow")
    assert share_kept(base, run / "checkpoint-1", tmp_path / "narrow") == pytest.approx(1, abs=0.03)
    assert tiny.read_config(run / "checkpoint-1")["dtype"] == "float32", "or transformers would round it as it loads"


def test_a_tuned_model_in_fp8_widens_to_its_own_values(tmp_path, llama, dataset):
    product.train(llama, dataset, tmp_path / "run", "--tuner full --save-dtype fp8")
    product.run("export --save-dtype bfloat16 --model", tmp_path / "run/final", "--output-dir", tmp_path / "wide")
    narrow = tiny.dequantize(tiny.read_weights(tmp_path / "run/final"))
    torch.testing.assert_close(tiny.read_weights(tmp_path / "wide"), narrow, rtol=2**-7, atol=0, check_dtype=False)
