"""Weight files in their less common forms, and damaged ones."""

import json
import os
import struct

import pytest
import torch

import checks
import product
import reference
import tiny

NORM, TABLE = "model.norm.weight", "model.embed_tokens.weight"
INDEX = "model.safetensors.index.json"


@pytest.fixture
def refusal(dataset):
    return lambda folder: product.error("eval --model", folder, "--dataset", dataset)


@pytest.fixture
def file(tmp_path, llama):
    return tiny.write_variant(llama, tmp_path / "model") / "model.safetensors"


@pytest.fixture
def sharded(tmp_path, llama):
    reference.load(llama).save_pretrained(tmp_path / "sharded", max_shard_size="200KB")
    return tmp_path / "sharded"


def split(content: bytes) -> tuple[dict, bytes]:
    [length] = struct.unpack_from("<Q", content)
    return json.loads(content[8 : 8 + length]), content[8 + length :]


def join(header: str, data: bytes) -> bytes:
    return struct.pack("<Q", len(header)) + header.encode() + data


def with_entry(**fields):
    def damage(content: bytes) -> bytes:
        header, data = split(content)
        return join(json.dumps(header | {NORM: header[NORM] | fields}), data)

    return damage


def overlapping(content: bytes) -> bytes:
    header, _ = split(content)
    return with_entry(data_offsets=header["model.layers.0.input_layernorm.weight"]["data_offsets"])(content)


DAMAGES = {
    "empty": lambda content: b"",
    "header longer than the file": lambda content: struct.pack("<Q", 2**64 - 1) + content[8:],
    "header that is not JSON": lambda content: content[:8] + b"<" + content[9:],
    "header that is a list": lambda content: join("[]", b""),
    "unknown type": with_entry(dtype="F24"),
    "negative shape": with_entry(shape=[-96]),
    "shape that overflows": with_entry(shape=[2**40, 2**40]),
    "offsets in reverse": with_entry(data_offsets=[384, 0]),
    "overlapping tensors": overlapping,
}


def test_float16_weights_are_read_exactly(tmp_path, llama):
    reference.load(llama).half().save_pretrained(tmp_path / "half")
    checks.lora_step(tmp_path, tmp_path / "half")


def test_tensors_need_not_be_aligned(tmp_path, llama, file):
    header, data = split(file.read_bytes())
    text = json.dumps(header)
    file.write_bytes(join(text + " " * ((1 - len(text)) % 4), data))
    checks.logprobs_match(tmp_path, file.parent, reference.load(llama))


def test_old_checkpoint_may_hold_a_copy_of_the_tied_head_and_rope_frequencies(tmp_path, llama, dataset):
    frequencies = "model.layers.0.self_attn.rotary_emb.inv_freq"
    extra = {"lm_head.weight": tiny.read_weights(llama)[TABLE].clone(), frequencies: torch.rand(12)}
    old = tiny.write_variant(llama, tmp_path / "old", extra)
    product.train(old, dataset, tmp_path / "out", "--tuner full --learning-rate 0.01")
    saved = tiny.read_weights(tmp_path / "out/final")
    assert saved["lm_head.weight"].equal(saved[TABLE])
    assert not saved[TABLE].equal(extra["lm_head.weight"])
    assert saved[frequencies].equal(extra[frequencies])


@pytest.mark.parametrize("name", ["model.layers.0.self_attn.q_proj.bias", "model.layers.99.input_layernorm.weight"])
def test_stray_tensor_is_refused_by_name(tmp_path, llama, refusal, name):
    assert name in refusal(tiny.write_variant(llama, tmp_path / "model", {name: torch.ones(96)}))


def test_tied_head_that_differs_from_the_embedding_is_refused(tmp_path, llama, refusal):
    model = tiny.write_variant(llama, tmp_path / "model", {"lm_head.weight": -tiny.read_weights(llama)[TABLE]})
    assert "tie_word_embeddings" in refusal(model)


def test_integer_weight_is_refused_by_name(tmp_path, llama, refusal):
    assert NORM in refusal(tiny.write_variant(llama, tmp_path / "model", {NORM: tiny.read_weights(llama)[NORM].int()}))


@pytest.mark.parametrize("damage", DAMAGES.values(), ids=DAMAGES)
def test_damaged_file_is_named(file, refusal, damage):
    file.write_bytes(damage(file.read_bytes()))
    assert str(file) in refusal(file.parent)


def test_git_lfs_pointer_is_recognised(file, refusal):
    file.write_text("version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n")
    assert "git lfs pull" in refusal(file.parent)


def test_missing_shard_is_named(sharded, refusal):
    shard = max(sharded.glob("*.safetensors"))
    shard.unlink()
    assert shard.name in refusal(sharded)


def test_index_that_misplaces_a_tensor_is_refused_by_that_tensor(sharded, refusal):
    places = json.loads((sharded / INDEX).read_text())["weight_map"]
    assert places[NORM] != places[TABLE]
    (sharded / INDEX).write_text(json.dumps({"weight_map": places | {NORM: places[TABLE]}}))
    assert NORM in refusal(sharded)


@pytest.mark.parametrize("name", ["../model/model.safetensors", "{file}"], ids=["relative", "absolute"])
def test_shard_name_cannot_lead_out_of_the_folder(sharded, file, refusal, name):
    places = dict.fromkeys(tiny.read_weights(file.parent), name.format(file=file))
    (sharded / INDEX).write_text(json.dumps({"weight_map": places}))
    assert "must be a file in the same folder" in refusal(sharded)


@pytest.mark.parametrize(
    ("name", "limit"), [("model.safetensors", "100000000"), (INDEX, "100 MB"), ("config.json", "16 MiB")]
)
def test_file_past_its_limit_is_refused_unread(file, refusal, name, limit):
    """It is sparse, and larger than any memory."""
    file.unlink()
    huge = file.with_name(name)
    huge.write_bytes(struct.pack("<Q", 2**39))
    os.truncate(huge, 2**40)
    message = refusal(file.parent)
    huge.unlink()
    assert str(huge) in message and limit in message


def test_header_nested_past_the_limit_is_refused(file, refusal):
    file.write_bytes(join('{"a":' * 10**6, b""))
    assert "more than 100 levels" in refusal(file.parent)


@pytest.mark.parametrize("text", ['{"weight_map": {', "{}"])
def test_damaged_index_is_named(sharded, refusal, text):
    (sharded / INDEX).write_text(text)
    assert INDEX in refusal(sharded)


def test_whole_file_beside_shards_is_not_chosen_in_silence(sharded, file, refusal):
    file.rename(sharded / file.name)
    assert INDEX in refusal(sharded)
