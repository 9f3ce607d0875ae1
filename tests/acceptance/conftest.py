import functools

import pytest
import transformers

import tiny

pytest.register_assert_rewrite("checks", "product")
transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Keeps the tests' tokens out of the user's own cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GLOAM_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    """model(family) is the folder of that family's tiny checkpoint. Tests must not write into it."""
    return functools.cache(lambda family: tiny.write_model(family, tmp_path_factory.mktemp(family)))


@pytest.fixture
def glm(model):
    return model("glm_moe_dsa")


@pytest.fixture
def dataset(tmp_path):
    return tiny.write_dataset(tiny.make_samples(0), tmp_path / "samples.jsonl")
