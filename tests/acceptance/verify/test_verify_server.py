"""`verify --server`, against a stand-in for vLLM and SGLang whose faults are planted."""

import json

import pytest
import torch

import product
import reference
import tiny
from stand_in import StandIn, serving

pytestmark = pytest.mark.usefixtures("warm_worker")

on_both = pytest.mark.parametrize("kind", ["vllm", "sglang"])
TARGETS = ("q_proj", "v_proj", "o_proj", "up_proj", "down_proj")


@pytest.fixture
def adapter(tmp_path, llama):
    return tiny.write_adapter(reference.load(llama), tmp_path / "adapter", TARGETS)


@pytest.fixture
def verify(dataset):
    """verify(stand_in, *options) returns the report, and the error if there is one."""

    def run(stand_in, *options, model=None):
        with serving(stand_in) as url:
            words = ["--model", model or stand_in.model, "--dataset", dataset, "--server", url, *options]
            result = product.attempt("verify --json --threads 1 --batch-size 2", *words)
        assert result.returncode in (0, 1), result.stderr
        report = json.loads(result.stdout or "{}")
        assert report.get("passed", False) == (result.returncode == 0), result.stderr
        return report, result.stderr.splitlines()[-1] if result.returncode else ""

    return run


@on_both
def test_a_right_server_passes_and_is_left_as_it_was(verify, llama, adapter, kind):
    server = StandIn(kind, llama)
    report, error = verify(server, "--adapter", adapter, "--nproc 2" if kind == "sglang" else "")
    assert (error, report["ignored"], report["not_proved"]) == ("", [], [])
    for phase in report["phases"].values():
        assert max(phase["base"]["largest_gap"], phase["adapter"]["largest_gap"]) < 2e-4
        assert [kind["verdict"] for kind in phase["modules"].values()] == ["applied"] * (len(TARGETS) + 1)
    assert not server.adapters


@on_both
def test_ignored_kinds_of_module_are_named_through_the_servers_rounding(verify, llama, adapter, kind):
    server = StandIn(kind, llama, torch.bfloat16, scales={"q_proj": 0, "down_proj": 0})
    report, error = verify(server, "--adapter", adapter)
    assert report["ignored"] == ["mlp.down_proj", "self_attn.q_proj"]
    assert "ignores the adapter on mlp.down_proj, self_attn.q_proj." in error


def test_the_known_faults_of_a_glm_server_are_named(verify, tmp_path, model):
    glm = model("glm4_moe_lite")
    adapter = tiny.write_adapter(reference.load(glm), tmp_path / "adapter")
    report, _ = verify(StandIn("sglang", glm, scales={"kv_b_proj": 0, "shared_experts": 0}), "--adapter", adapter)
    assert report["ignored"] == ["mlp.shared_experts.down_proj", "mlp.shared_experts.up_proj", "self_attn.kv_b_proj"]


@pytest.mark.parametrize(
    ("faults", "finding"),
    [
        (dict(scales={"": 0}), "takes the adapter, and ignores all of it"),
        (dict(scales={"o_proj": 0.5}), "in part, or at another scale, on self_attn.o_proj."),
        (dict(decoding_scales={"q_proj": 0}), "ignores the adapter on self_attn.q_proj (in decoding)."),
    ],
)
def test_other_faults_with_an_adapter_are_told_apart(verify, llama, adapter, faults, finding):
    assert finding in verify(StandIn("vllm", llama, **faults), "--adapter", adapter)[1]


def test_another_model_is_not_blamed_on_the_adapter(verify, tmp_path, llama, adapter):
    norm = "model.norm.weight"
    other = tiny.write_variant(llama, tmp_path / "other", {norm: tiny.read_weights(llama)[norm].flip(0)})
    report, error = verify(StandIn("vllm", other), "--adapter", adapter, model=llama)
    assert "vLLM does not compute this model" in error
    assert report["ignored"] == []


def test_an_adapter_that_the_server_already_has_is_used_by_name(verify, llama, adapter):
    server = StandIn("vllm", llama, allows_loading=False)
    server.load("mine", adapter)
    assert "VLLM_ALLOW_RUNTIME_LORA_UPDATING=1" in verify(server, "--adapter", adapter)[1]
    assert "no adapter named min. It has mine" in verify(server, "--adapter", adapter, "--served-adapter min")[1]
    assert verify(server, "--adapter", adapter, "--served-adapter mine --batch-size 1")[1] == ""
    assert list(server.adapters) == ["mine"]


def test_an_adapter_that_changes_nothing_proves_nothing(verify, llama, adapter):
    weights = {name: factor * ("lora_A" in name) for name, factor in tiny.read_weights(adapter).items()}
    tiny.save_file(weights, adapter / "adapter_model.safetensors")
    assert "nothing is proved" in verify(StandIn("sglang", llama), "--adapter", adapter, "--batch-size 1")[1]


def test_a_wrong_url_is_named_before_the_model_is_read(tmp_path, dataset):
    words = ["--model", tmp_path, "--dataset", dataset, "--server localhost:8000"]
    assert "such as http://localhost:8000" in product.error("verify", *words)
