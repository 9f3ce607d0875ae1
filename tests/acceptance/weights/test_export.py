"""What a saved checkpoint keeps of its source, whether `export` or full tuning wrote it."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file

import checks
import files
import product
import reference
import tiny

pytestmark = pytest.mark.usefixtures("warm_worker")


@pytest.fixture(params=["export", "train"])
def save(request, tmp_path, dataset):
    """save(model, *options) is the folder of a checkpoint that was written from that model."""

    def export(model, *options):
        product.run("export --model", model, "--output-dir", tmp_path / "out", *options)
        return tmp_path / "out"

    def train(model, *options):
        inputs = ["--model", model, "--dataset", dataset]
        product.run("train --tuner full --learning-rate 0.01", *inputs, "--output-dir", tmp_path / "out", *options)
        return tmp_path / "out/final"

    return {"export": export, "train": train}[request.param]


def mtp_block(glm) -> tiny.Tensors:
    """A layer after the last, with an indexer and the tensors that join it to the main model."""
    config = tiny.read_config(glm)
    layers, hidden = config["num_hidden_layers"], config["hidden_size"]
    last = f"model.layers.{layers - 1}."
    block = {name.removeprefix(last): -t for name, t in tiny.read_weights(glm).items() if name.startswith(last)}
    block |= {f"{norm}.weight": torch.rand(hidden) for norm in ("enorm", "hnorm", "shared_head.norm")}
    block["eh_proj.weight"] = torch.rand(hidden, 2 * hidden)
    return {f"model.layers.{layers}.{name}": tensor for name, tensor in block.items()}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_an_adapter_merges_into_a_base_of_16_bits(tmp_path, llama, dtype):
    weights = {name: tensor.to(dtype) for name, tensor in tiny.read_weights(llama).items()}
    base = tiny.write_weights(tmp_path / "base", weights, tiny.read_config(llama))
    adapter = tiny.write_peft_adapter(reference.load(base), tmp_path / "adapter", target_modules=["o_proj"])
    product.run("export --model", base, "--adapter", adapter, "--output-dir", tmp_path / "merged")
    right = reference.adapted(base, adapter).merge_and_unload().state_dict()
    torch.testing.assert_close(reference.load(tmp_path / "merged").state_dict(), right, rtol=2**-7, atol=1e-6)


def test_mtp_block_is_carried_through_whatever_the_pattern(tmp_path, glm, save):
    block = mtp_block(glm)
    model = tiny.write_variant(glm, tmp_path / "model", block, num_nextn_predict_layers=1)
    pattern = "F".ljust(tiny.read_config(glm)["num_hidden_layers"], "S")
    saved = tiny.read_weights(save(model, "--index-pattern", pattern))
    torch.testing.assert_close({name: saved[name] for name in block}, block, atol=0, rtol=0)


@pytest.mark.parametrize("stored", [True, False])
def test_announced_mtp_block_changes_no_logprob(tmp_path, glm, stored):
    model = tiny.write_variant(glm, tmp_path / "model", mtp_block(glm) if stored else {}, num_nextn_predict_layers=1)
    checks.logprobs_match(tmp_path, model, reference.load(glm))


def test_every_config_key_is_kept_and_those_that_servers_need_are_added(tmp_path, glm, save):
    model = tiny.write_variant(glm, tmp_path / "model", topk_method="noaux_tc", unheard_of={"é": [1, 2.5, None]})
    for_servers = {"scoring_func": "sigmoid", "moe_layer_freq": 1, "indexer_rope_interleave": True}
    assert tiny.read_config(save(model)) == tiny.read_config(model) | for_servers


def test_tokenizer_templates_and_generation_config_are_copied_byte_for_byte(tmp_path, chat_model, save):
    model = shutil.copytree(chat_model, tmp_path / "model")
    (model / "additional_chat_templates").mkdir()
    shutil.copy(model / "chat_template.jinja", model / "additional_chat_templates/tool_use.jinja")
    expected, found = files.contents(model), files.contents(save(model))
    assert found.keys() == expected.keys()
    assert {name for name in expected if found[name] != expected[name]} <= {"config.json", "model.safetensors"}


def test_each_tensor_is_saved_in_the_precision_that_it_came_in(tmp_path, glm, save):
    mixed = {
        name: t.bfloat16() if "_proj" in name else t.half() for name, t in tiny.read_weights(glm).items() if t.ndim == 2
    }
    model = tiny.write_variant(glm, tmp_path / "model", mixed)
    found, expected = ({name: t.dtype for name, t in tiny.read_weights(each).items()} for each in (save(model), model))
    assert found == expected


def test_router_biases_keep_their_bits_in_a_bfloat16_checkpoint(tmp_path, glm, save):
    biases = {name: 34 + t for name, t in tiny.read_weights(glm).items() if name.endswith("e_score_correction_bias")}
    folder = save(tiny.write_variant(glm, tmp_path / "model", biases), "--save-dtype bfloat16")
    saved = tiny.read_weights(folder)
    torch.testing.assert_close({name: saved.pop(name) for name in biases}, biases, atol=0, rtol=0)
    assert {tensor.dtype for tensor in saved.values()} == {torch.bfloat16}
    assert tiny.read_config(folder)["dtype"] == "bfloat16"


def test_shards_keep_to_their_size_and_agree_with_their_index(tmp_path, glm):
    product.run("export --max-shard-size 300KB --model", glm, "--output-dir", tmp_path / "out")
    shards = {file.name: load_file(file) for file in (tmp_path / "out").glob("*.safetensors")}
    sizes = [sum(tensor.nbytes for tensor in shard.values()) for shard in shards.values()]
    index = json.loads((tmp_path / "out/model.safetensors.index.json").read_text())
    assert index["weight_map"] == {name: file for file, shard in shards.items() for name in shard}
    assert index["metadata"]["total_size"] == sum(sizes)
    assert max(sizes) <= 300_000
    checks.assert_same_bits(tmp_path / "out", glm)


def test_export_never_replaces_its_source(tmp_path, llama):
    model = shutil.copytree(llama, tmp_path / "model")
    assert "--output-dir" in product.error("export --overwrite --model", model, "--output-dir", model)
    assert files.contents(model) == files.contents(llama)


def test_export_refuses_a_folder_that_holds_an_adapter(tmp_path, llama):
    """transformers would apply it again, on top of the merged weights."""
    adapter = tiny.write_adapter(reference.load(llama), tmp_path / "adapter")
    before = files.contents(adapter)
    assert str(adapter) in product.error("export --model", llama, "--adapter", adapter, "--output-dir", adapter)
    assert files.contents(adapter) == before


def test_overwrite_spares_files_that_only_have_a_checkpoints_names(tmp_path, llama):
    (theirs := tmp_path / "theirs").mkdir()
    for name in ("config.json", "vocab.txt"):
        (theirs / name).write_text("{}")
    assert "gloam did not write" in product.error("export --overwrite --model", llama, "--output-dir", theirs)
    assert files.contents(theirs) == {"config.json": b"{}", "vocab.txt": b"{}"}
