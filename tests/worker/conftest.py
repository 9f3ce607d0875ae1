import json
import shutil

import pytest
import tokenizers

from worker_helpers import TINY_GLM, Model, own_template, published_template


@pytest.fixture
def make_model(tmp_path):
    """Makes a variant of the sample model. Its tokenizer is byte-level, so it can spell any template."""

    def make(template, *, special=(), bos=None, eos=None):
        folder = shutil.copytree(TINY_GLM, tmp_path / "model")
        if template is None:
            (folder / "chat_template.jinja").unlink()
        else:
            (folder / "chat_template.jinja").write_text(template, encoding="utf-8")

        tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
        tokenizer.add_special_tokens([*special, *filter(None, (bos, eos))])
        if bos:
            tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
                single=f"{bos} $A", special_tokens=[(bos, tokenizer.token_to_id(bos))]
            )
        tokenizer.save(str(folder / "tokenizer.json"))
        if eos:
            (folder / "config.json").write_text('{"model_type": "llama"}')
            (folder / "generation_config.json").unlink()
            config = {"tokenizer_class": "TokenizersBackend", "bos_token": bos, "eos_token": eos}
            (folder / "tokenizer_config.json").write_text(json.dumps(config))
        return Model(folder, tmp_path / "data.jsonl")

    return make


@pytest.fixture
def glm(tmp_path):
    return Model(TINY_GLM, tmp_path / "data.jsonl")


@pytest.fixture
def chatml(make_model):
    return make_model(own_template("chatml"), special=["<|im_start|>"], eos="<|im_end|>")


@pytest.fixture
def qwen(make_model):
    return make_model(own_template("chatml_thinking"), special=["<|im_start|>"], eos="<|im_end|>")


@pytest.fixture
def llama(make_model):
    """As in the first Llama 3 checkpoints, the token that ends a turn is not the declared end token."""
    special = ["<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>"]
    return make_model(own_template("llama3"), special=special, bos="<|begin_of_text|>", eos="<|end_of_text|>")


@pytest.fixture
def published(make_model):
    def make(name):
        if name.startswith("GLM"):
            return make_model(published_template(name))
        special = ["<｜User｜>", "<｜Assistant｜>"]
        bos, eos = "<｜begin▁of▁sentence｜>", "<｜end▁of▁sentence｜>"
        return make_model(published_template(name), special=special, bos=bos, eos=eos)

    return make
