"""Published checkpoint forms going in, and exports coming out."""

import json

import peft
import pytest
import torch
from safetensors.torch import save_file

import checks
import product
import reference
import tiny


@pytest.fixture
def fp8(tmp_path):
    """An FP8 checkpoint whose blocks are ragged and cut across heads, and the same weights in float32."""
    source = tiny.write_model("glm_moe_dsa", tmp_path / "source", hidden_size=160, kv_lora_rank=128, v_head_dim=56)
    packed = tiny.write_fp8(source, tmp_path / "fp8")
    plain = tiny.dequantize(tiny.read_weights(packed))
    return packed, tiny.write_weights(tmp_path / "plain", plain, tiny.read_config(source))


def test_fp8_gives_the_logprobs_of_its_dequantized_weights(tmp_path, fp8):
    checks.logprobs_match(tmp_path, fp8[0], reference.load(fp8[1]))


@pytest.mark.parametrize("options", ["--attention absorbed", "--attention expanded"])
def test_a_lora_step_on_a_frozen_fp8_base_has_transformers_gradients(tmp_path, fp8, options):
    checks.lora_step(tmp_path, fp8[0], options, truth=fp8[1])


def test_fp8_scales_may_be_in_another_shard_than_their_weights(tmp_path, fp8):
    packed, plain = fp8
    tensors = {name: tensor.clone() for name, tensor in tiny.read_weights(packed).items()}
    places = {name: "scales.safetensors" if name.endswith("_scale_inv") else "codes.safetensors" for name in tensors}
    for shard in set(places.values()):
        save_file({name: tensors[name] for name in tensors if places[name] == shard}, packed / shard)
    (packed / "model.safetensors").unlink()
    (packed / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    product.run("export --save-dtype float32 --model", packed, "--output-dir", tmp_path / "out")
    checks.assert_same_bits(tmp_path / "out", plain)


def test_fp8_dequantizes_bit_for_bit(tmp_path, fp8):
    product.run("export --save-dtype float32 --model", fp8[0], "--output-dir", tmp_path / "out")
    torch.testing.assert_close(tiny.read_weights(tmp_path / "out"), tiny.read_weights(fp8[1]), atol=0, rtol=0)
    assert "quantization_config" not in tiny.read_config(tmp_path / "out")


def test_fp8_export_stays_within_its_rounding(tmp_path, fp8):
    product.run("export --save-dtype fp8 --model", fp8[1], "--output-dir", tmp_path / "out")
    packed, plain = tiny.read_weights(tmp_path / "out"), tiny.read_weights(fp8[1])
    assert packed["model.layers.1.self_attn.kv_b_proj.weight"].dtype == torch.float8_e4m3fn
    assert tiny.read_config(tmp_path / "out")["quantization_config"]["weight_block_size"] == [128, 128]
    restored = tiny.dequantize(packed)
    for name, tensor in plain.items():
        assert (restored[name].float() - tensor).norm() <= 0.04 * tensor.norm(), name


def test_head_dim_does_not_override_the_rope_width(tmp_path, glm):
    config = tiny.read_config(glm)
    config["head_dim"] = config["qk_nope_head_dim"]  # GLM-5.2 is published so.
    published = tiny.write_weights(tmp_path / "published", tiny.read_weights(glm), config)
    checks.logprobs_match(tmp_path, published, reference.load(glm))


def test_a_sharded_bfloat16_checkpoint_gives_transformers_logprobs(tmp_path, glm):
    reference.load(glm).bfloat16().save_pretrained(tmp_path / "sharded", max_shard_size="200KB")
    checks.logprobs_match(tmp_path, tmp_path / "sharded", reference.load(tmp_path / "sharded"))


def test_merged_export_equals_the_adapter(tmp_path, glm):
    adapter = tiny.write_adapter(reference.load(glm), tmp_path / "adapter")
    product.run("export --save-dtype float32 --model", glm, "--adapter", adapter, "--output-dir", tmp_path / "merged")
    merged = peft.PeftModel.from_pretrained(reference.load(glm), adapter).merge_and_unload()
    torch.testing.assert_close(reference.load(tmp_path / "merged").state_dict(), merged.state_dict())


@pytest.mark.parametrize("earlier, later", [("5GB", "200KB"), ("200KB", "1MB"), ("200KB", "5GB")])
def test_export_leaves_no_shard_of_an_earlier_export(tmp_path, glm, earlier, later):
    output, fresh = tmp_path / "out", tmp_path / "fresh"
    other = tiny.write_weights(
        tmp_path / "other", {n: -t for n, t in tiny.read_weights(glm).items()}, tiny.read_config(glm)
    )
    product.run("export --max-shard-size", earlier, "--model", other, "--output-dir", output)
    product.refuses("export --model", glm, "--output-dir", output, naming=[output.name])
    for folder in (output, fresh):
        product.run("export --overwrite --max-shard-size", later, "--model", glm, "--output-dir", folder)
    assert {file.name for file in output.iterdir()} == {file.name for file in fresh.iterdir()}
    assert (len(list(output.glob("*.safetensors"))) == 1) == (later == "5GB")
    torch.testing.assert_close(reference.load(output).state_dict(), reference.load(glm).state_dict())
