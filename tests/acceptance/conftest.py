import functools
import shutil

import pytest
import transformers

import files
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
def llama(model):
    return model("llama")


@pytest.fixture(scope="session")
def chat_model(tmp_path_factory):
    """The example GLM, with its tokenizer and random weights. Tests must not write into it."""
    folder = tmp_path_factory.mktemp("chat")
    config = tiny.read_config(files.TINY_GLM)
    tiny.write_model("glm_moe_dsa", folder, **{key: config[key] for key in ("vocab_size", "eos_token_id")})
    return shutil.copytree(files.TINY_GLM, folder, ignore=shutil.ignore_patterns("config.json"), dirs_exist_ok=True)


@pytest.fixture
def dataset(tmp_path):
    return tiny.write_dataset(tiny.make_samples(0), tmp_path / "samples.jsonl")
