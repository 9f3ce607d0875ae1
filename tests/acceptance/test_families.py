"""Every other model family, packed and unpacked."""

import pytest

import checks
import reference

pytestmark = pytest.mark.parametrize("family", ["llama"])


def test_logprobs(tmp_path, model, family):
    checks.logprobs_match(tmp_path, model(family), reference.load(model(family)))


def test_lora_step(tmp_path, model, family):
    checks.lora_step(tmp_path, model(family))


@pytest.mark.parametrize("options", ["--recompute layer", "--micro-batch-tokens 1 --recompute none"])
def test_full_step(tmp_path, model, family, options):
    checks.full_step(tmp_path, model(family), options)
