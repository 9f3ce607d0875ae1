"""Models and adapters by their hub ids, offline, from a cache that the tests build."""

import hashlib
import json
import re

import pytest

import checks
import files
import product
import reference
import tiny

COMMIT = "0123456789" * 4


@pytest.fixture
def cache(tmp_path, monkeypatch):
    """cache(id, folder) stores a folder as huggingface_hub does: a snapshot of links to blobs."""
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hub"))

    def store(name: str, folder):
        repo = tmp_path / "hub" / f"models--{name.replace('/', '--')}"
        for part in ("blobs", "refs", f"snapshots/{COMMIT}"):
            (repo / part).mkdir(parents=True)
        (repo / "refs/main").write_text(COMMIT)
        for file, content in files.contents(folder).items():
            blob = hashlib.sha256(content).hexdigest()
            (repo / "blobs" / blob).write_bytes(content)
            (repo / "snapshots" / COMMIT / file).symlink_to(f"../../blobs/{blob}")

    return store


def test_cached_model_and_adapter_train_and_the_result_names_its_base(tmp_path, llama, cache):
    adapter = tiny.write_adapter(reference.load(llama), tmp_path / "adapter")
    cache("dusk/model", llama)
    cache("dusk/adapter", adapter)
    checks.sgd_step(
        tmp_path,
        "dusk/model",
        adapter,
        lambda ss: reference.peft_gradients(llama, adapter, ss),
        "--adapter dusk/adapter",
    )
    config = json.loads((tmp_path / "out/final/adapter_config.json").read_text())
    assert config["base_model_name_or_path"] == "dusk/model"


def test_export_of_a_cached_model_holds_files_and_not_links(tmp_path, chat_model, cache):
    cache("dusk/model", chat_model)
    product.run("export --model dusk/model --output-dir", tmp_path / "out")
    assert files.contents(tmp_path / "out").keys() == files.contents(chat_model).keys()
    assert not any(file.is_symlink() for file in (tmp_path / "out").iterdir())


def test_first_layers_need_only_their_own_shards(tmp_path, glm, dataset, cache):
    sharded = tmp_path / "sharded"
    product.run("export --max-shard-size 200KB --model", glm, "--output-dir", sharded)
    places = json.loads((sharded / "model.safetensors.index.json").read_text())["weight_map"]
    needed = {file for name, file in places.items() if not re.search(r"layers\.[2-9]", name)}
    assert needed < set(places.values())
    for file in set(places.values()) - needed:
        (sharded / file).unlink()
    cache("dusk/model", sharded)

    found, expected = (product.report("eval --layers 2 --dataset", dataset, "--model", m) for m in ("dusk/model", glm))
    assert found == expected
    assert product.train("dusk/model", dataset, tmp_path / "lora", "--layers 2")
    assert "lacks model-" in product.error("eval --layers 3 --model dusk/model --dataset", dataset)
    # Its result would carry the later layers.
    assert "lacks model-" in product.error(
        *product.training("dusk/model", dataset, tmp_path / "full", "--layers 2 --tuner full")
    )


@pytest.mark.parametrize("command", ["inspect", "plan"])
def test_command_needs_no_weights(tmp_path, glm, cache, command):
    (tmp_path / "bare").mkdir()
    (tmp_path / "bare/config.json").write_bytes((glm / "config.json").read_bytes())
    cache("dusk/model", tmp_path / "bare")
    elements = sum(tensor.numel() for tensor in tiny.read_weights(glm).values())
    assert product.report(command, "--model dusk/model")["elements"] == elements


@pytest.mark.usefixtures("cache")
def test_id_that_is_not_cached_is_named_with_the_reason(dataset):
    message = product.error("eval --model dusk/absent --dataset", dataset)
    assert "dusk/absent" in message
    assert "HF_HUB_OFFLINE" in message
