import functools
import os
import shlex
import signal
import socket
import subprocess
import sys

import pytest
import transformers

import files
import tiny

pytest.register_assert_rewrite("checks", "product")

# These import the modules named above, and so must follow that call.
import chats  # noqa: E402
import layouts  # noqa: E402
import product  # noqa: E402

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Keeps the tests' tokens out of the user's own cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GLOAM_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session", autouse=True)
def keyboard():
    """A script's background job inherits an ignored SIGINT, under which the tests of Ctrl-C would wait forever."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session")
def warm_python(tmp_path_factory):
    """A program for $GLOAM_PYTHON whose text workers start at once. See warm_worker.py."""
    folder = tmp_path_factory.mktemp("warm")
    script, address = str(files.REPO / "tests/acceptance/support/warm_worker.py"), str(folder / "socket")
    python = folder / "python"
    python.write_text(f"#!/bin/sh\nexec {shlex.join([sys.executable, '-IS', script, 'connect', address])}\n")
    python.chmod(0o755)
    path = os.pathsep.join(filter(None, [str(files.REPO / "python"), os.environ.get("PYTHONPATH")]))
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(address)
        listener.listen()
        with subprocess.Popen(
            [sys.executable, "-P", script, "serve", str(listener.fileno())],
            stdin=subprocess.DEVNULL,
            pass_fds=[listener.fileno()],
            env=os.environ | {"PYTHONPATH": path},
        ) as server:
            listener.close()  # If the server dies, a connection is then refused, and does not wait.
            yield python
            server.kill()


@pytest.fixture(scope="module")
def warm_worker(warm_python):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GLOAM_PYTHON", str(warm_python))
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
    return files.add_example_tokenizer(folder)


@pytest.fixture(scope="session")
def chat(tmp_path_factory):
    """A tiny GLM's folder, and its tokenizer, which is the one of chats.py. Tests must change neither."""
    return chats.chat_model(tmp_path_factory.mktemp("chat"))


@pytest.fixture(scope="module")
def one_rank(tmp_path_factory):
    """one_rank(model, dataset, options) is the folder of a run of TWO_STEPS on one rank. Tests must not write into it.

    A module's tests share the run for the same model, rows and options. It has the environment of the first to ask.
    """

    @functools.cache
    def train(model, rows: str, options: str):
        work = tmp_path_factory.mktemp("one-rank")
        (work / "rows.jsonl").write_text(rows)
        product.train(model, work / "rows.jsonl", work / "out", layouts.TWO_STEPS, options)
        return work / "out"

    return lambda model, dataset, options="": train(model, dataset.read_text(), options)


@pytest.fixture
def dataset(tmp_path):
    return tiny.write_dataset(tiny.make_samples(0), tmp_path / "samples.jsonl")
