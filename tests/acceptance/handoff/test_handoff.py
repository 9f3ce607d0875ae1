"""What gloam writes works in the tools that come next, and what they write works in gloam.

Run this with the locked packages, and again with the newest transformers, PEFT and huggingface_hub.
"""

import json
import resource
import subprocess

import peft
import pyarrow
import pyarrow.parquet
import pytest
import torch

import chats
import checks
import product
import reference
import tiny


def limit_memory():
    resource.setrlimit(resource.RLIMIT_DATA, (2**32, 2**32))


@pytest.mark.parametrize("precision", ["bfloat16", "float16", "fp8"])
@pytest.mark.parametrize("family", ["glm_moe_dsa", "llama"])
def test_a_merge_with_no_options_keeps_what_was_trained(tmp_path, model, dataset, family, precision):
    base = tiny.as_published(model(family), tmp_path / "base", precision)
    product.run(
        "train --max-steps 3 --learning-rate 0.01 --model", base, "--dataset", dataset, "--output-dir", tmp_path / "run"
    )
    adapter = "--adapter", tmp_path / "run/final"
    result = subprocess.run(
        product.command("export --model", base, *adapter, "--output-dir", tmp_path / "merged"),
        capture_output=True,
        text=True,
        timeout=60,
        preexec_fn=limit_memory,
        check=False,
    )
    assert result.returncode == 0, result.stderr
    before, tuned, merged = (
        torch.cat(product.logprobs(source, dataset, *more))
        for source, more in [(base, ()), (base, adapter), (tmp_path / "merged", ())]
    )
    assert (merged - tuned).abs().mean() < 0.2 * (before - tuned).abs().mean()


@pytest.mark.skipif(peft.__version__.startswith("0.18"), reason="it cannot read factors for single experts")
@pytest.mark.parametrize("family", ["glm_moe_dsa", "glm5_next"])
def test_peft_applies_the_experts_factors(tmp_path, model, dataset, family):
    product.train(model(family), dataset, tmp_path / "run", "--target-modules all-linear,experts --learning-rate 0.02")
    truth = peft.PeftModel.from_pretrained(reference.load(model(family)), tmp_path / "run/final")
    checks.logprobs_match(tmp_path, model(family), truth, "--adapter", tmp_path / "run/final")


@pytest.mark.parametrize("family", ["glm_moe_dsa", "glm5_next"])
def test_a_checkpoint_that_this_transformers_saved_gives_its_logprobs(tmp_path, model, family):
    checks.logprobs_match(tmp_path, model(family), reference.load(model(family)))


def test_accelerate_keeps_the_logprobs_of_this_transformers(glm):
    import gloam

    with torch.no_grad():
        samples, expected = reference.without_ties(lambda drawn: reference.logprobs(reference.load(glm), drawn[0]))
        ids = torch.tensor(samples[0]["input_ids"])
        logits = gloam.accelerate(reference.load(glm))(input_ids=ids[None], use_cache=False).logits[0, :-1]
    torch.testing.assert_close(logits.log_softmax(-1).gather(-1, ids[1:, None])[:, 0], expected, atol=2e-4, rtol=0)


def test_a_converted_config_has_the_keys_that_servers_read(tmp_path, model):
    product.run("export --model-type glm_moe_dsa --model", model("glm4_moe_lite"), "--output-dir", tmp_path / "out")
    config = tiny.read_config(tmp_path / "out")
    assert {"moe_layer_freq", "indexer_rope_interleave"} <= config.keys()
    assert (config.get("scoring_func"), config.get("topk_method")) == ("sigmoid", "noaux_tc")


def test_parquet_columns_of_arrows_json_type_read_as_json_lines_do(tmp_path):
    """The datasets library writes objects of uneven shape in this way."""
    source, _ = chats.chat_model(tmp_path / "m")
    row = {"messages": chats.agent_trace(), "tools": chats.TOOLS}

    def column(values):
        texts = pyarrow.array([json.dumps(value) for value in values]).cast(pyarrow.json_())
        return pyarrow.ListArray.from_arrays([0, len(values)], texts)

    pyarrow.parquet.write_table(
        pyarrow.table({key: column(values) for key, values in row.items()}), tmp_path / "rows.parquet"
    )
    found = json.loads(
        product.run("preview --json --max-length 4096 --model", source, "--dataset", tmp_path / "rows.parquet")
    )
    assert found["labels"] == chats.preview(tmp_path, source, [row])[0]["labels"]
