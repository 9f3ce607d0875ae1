"""A template or tokenizer that would lose data, or that cannot be masked with certainty, is refused."""

import json

import pytest

from worker_helpers import TOOLS, assistant, call, chat, system, user

GOOD = chat(user("Q"), assistant("A"))


def template(body="<|{{ m.role }}|>{{ m.content }}<|endoftext|>", prompt="<|assistant|>", messages="messages"):
    return f"{{% for m in {messages} %}}{body}{{% endfor %}}{{{{ '{prompt}' if add_generation_prompt }}}}"


def test_the_template_that_these_tests_break_is_sound(make_model):
    assert make_model(template()).preview(GOOD) == ["<|user|>Q<|endoftext|><|assistant|>⟦A<|endoftext|>⟧"]


@pytest.mark.parametrize(
    ("broken", "complaint"),
    [
        (None, "has no chat template"),
        ("{% if %}", "has a mistake in line 1"),
        (template(body="{{ m.role }}: {{ m.content }}\n", prompt="assistant: "), "no special token"),
        (template(prompt="<|system|>"), "cannot tell where it starts"),
        (template(body="<|{{ m.role }}|>{{ m.content[:20] }}<|endoftext|>"), "rewrites these messages"),
        (template(messages="messages + messages"), "repeats or reorders"),
        (template(messages="messages if m.role != 'system'"), "messages[0]: the chat template drops"),
        (
            template(body="{{ m.content }}{{ '<sop>' if loop.last and not add_generation_prompt }}", prompt=""),
            "writes no end token",
        ),
        ("{{ raise_exception('No system role') if messages[0].role == 'system' }}" + template(), "No system role"),
    ],
)
def test_a_template_that_cannot_be_trusted(make_model, broken, complaint):
    model = make_model(broken)
    error = model.tokenize(chat(system("S"), *GOOD["messages"] * 2)).error
    assert error.startswith(f"{model.dataset}:1: ")
    assert complaint in error


def test_tools_and_calls_that_the_template_never_prints(chatml):
    assert '"tools"' in chatml.tokenize({**GOOD, "tools": TOOLS}).error
    assert "tool calls" in chatml.tokenize(chat(user("Q"), assistant("A", tool_calls=[call({})]))).error


def test_a_folder_without_a_tokenizer(make_model):
    model = make_model(template())
    (model.folder / "tokenizer.json").unlink()
    assert "has no tokenizer" in model.tokenize({"text": "a"}).error
    assert "has no tokenizer" in model.prompt("a").error


def test_a_damaged_tokenizer(make_model):
    model = make_model(template())
    (model.folder / "tokenizer.json").write_text("{")
    assert model.prompt("a").error.startswith(f"cannot load the tokenizer in {model.folder}: ")


def test_code_in_a_checkpoint_is_never_run(make_model, tmp_path):
    model = make_model(template())
    (model.folder / "custom.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    config = {"model_type": "custom", "auto_map": {"AutoConfig": "custom.Config"}}
    tokenizer_config = {"tokenizer_class": "Custom", "auto_map": {"AutoTokenizer": ["custom.Custom", None]}}
    (model.folder / "config.json").write_text(json.dumps(config))
    (model.folder / "tokenizer_config.json").write_text(json.dumps(tokenizer_config))
    assert "gloam never runs" in model.prompt("a").error
    assert not (tmp_path / "ran").exists()
