"""The tokenizer, the template and the end tokens that a model was taught with go wherever it goes."""

import functools
import json
import shutil

import pytest
import transformers

import chats
import files
import product
import reference
import tiny
from chats import ANSWER, CHATML, QUESTION, THOUGHT, base_model, say, tuned_with_chatml

pytestmark = pytest.mark.usefixtures("warm_worker")

TEMPLATES = ["tiny-glm", "GLM-4.7-Flash", "GLM-5.1", "GLM-5.2", "GLM-5.3-Flash"]


def export(work, *options):
    product.run("export --output-dir", work / "exported", *options)
    return work / "exported"


def prompt_of(*options):
    return product.report("generate --max-new-tokens 1 --prompt", product.Word(QUESTION), *options)["prompt_ids"]


def served_prompt(folder, **variables):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    asked = [say("user", QUESTION)]
    return tokenizer.apply_chat_template(asked, add_generation_prompt=True, return_dict=False, **variables)


def teach(work, source, rows, *options):
    """The result, and the tokens that came before the first one that was taught."""
    work.mkdir(exist_ok=True)
    dataset = tiny.write_dataset(rows, work / "rows.jsonl")
    product.run("train --model", source, "--dataset", dataset, "--output-dir", work / "run", *options)
    sample = product.preview(source, dataset, *options)[0]
    first = next(at for at, label in enumerate(sample["labels"]) if label != -100)
    return work / "run/final", sample["input_ids"][:first]


def exchange(row=None, **on_answer):
    return {"messages": [say("user", QUESTION), say("assistant", ANSWER, **on_answer)], **(row or {})}


def end_tokens(folder):
    listed = [
        json.loads((folder / name).read_text())["eos_token_id"] for name in ("config.json", "generation_config.json")
    ]
    return [ends if isinstance(ends, list) else [ends] for ends in listed]


@pytest.fixture(scope="module")
def taught_without_reasoning(tmp_path_factory):
    """For a template, it gives a model and what `teach` returns for an answer with no reasoning."""

    @functools.cache
    def run(template):
        work = tmp_path_factory.mktemp("direct")
        source, _ = chats.chat_model(work / "m", template)
        return source, *teach(work, source, [exchange()])

    return run


@pytest.mark.parametrize("template", TEMPLATES)
def test_a_model_taught_without_reasoning_is_prompted_so_unless_asked(tmp_path, taught_without_reasoning, template):
    source, final, context = taught_without_reasoning(template)
    exported = export(tmp_path, "--model", source, "--adapter", final)
    assert served_prompt(exported) == context != served_prompt(source)
    assert served_prompt(exported, enable_thinking=True) == served_prompt(source)
    whole = [transformers.AutoTokenizer.from_pretrained(each) for each in (source, exported)]
    assert len({each.apply_chat_template(exchange()["messages"], tokenize=False) for each in whole}) == 1 or (
        template == "GLM-5.1"  # It writes an empty think block only with thinking on.
    )


@pytest.mark.parametrize("template", ["tiny-glm", "GLM-5.2"])
def test_teaching_it_to_reason_again_brings_the_thinking_back(tmp_path, taught_without_reasoning, template):
    chat_model, first, direct = taught_without_reasoning(template)
    assert prompt_of("--model", chat_model, "--adapter", first) == direct
    assert prompt_of("--model", chat_model, "--adapter", first, "--thinking") == served_prompt(chat_model)
    second, _ = teach(tmp_path / "second", chat_model, [exchange(reasoning_content=THOUGHT)], "--adapter", first)
    assert prompt_of("--model", chat_model, "--adapter", second) == served_prompt(chat_model)
    third, _ = teach(tmp_path / "third", chat_model, [exchange()], "--adapter", second)
    assert prompt_of("--model", chat_model, "--adapter", third) == direct


@pytest.mark.parametrize(
    ("direct", "reasoned", "weights", "thinks"),
    [(3, 1, None, False), (1, 3, None, True), (3, 1, "1,2", True), (1, 3, "2,1", False)],
)
def test_a_mixture_is_prompted_as_most_of_it_was_taught(tmp_path, chat_model, direct, reasoned, weights, thinks):
    other = tiny.write_dataset([exchange(reasoning_content=THOUGHT)] * reasoned, tmp_path / "reasoned.jsonl")
    dataset = tiny.write_dataset([exchange()] * direct, tmp_path / "direct.jsonl")
    mixture = ["--dataset", dataset, "--dataset", other, f"--dataset-weights {weights}" if weights else ""]
    product.run("train --model", chat_model, *mixture, "--output-dir", tmp_path / "run")
    tuned = ["--model", chat_model, "--adapter", tmp_path / "run/final"]
    thinking = served_prompt(chat_model)
    assert prompt_of(*tuned, "--thinking") == thinking
    assert (prompt_of(*tuned) == thinking) == thinks


def test_one_reasoned_row_does_not_set_the_mode_of_its_file(tmp_path, chat_model):
    final, direct = teach(tmp_path, chat_model, [exchange(), exchange(reasoning_content=THOUGHT), exchange()])
    assert prompt_of("--model", chat_model, "--adapter", final) == direct


@pytest.mark.parametrize(
    ("fields", "thinks"),
    [
        ({"content": f"<think>{THOUGHT}</think>Dusk."}, True),
        ({"content": f"{THOUGHT}</think>Dusk."}, True),
        ({"content": "<think>\n\n</think>Dusk."}, False),
        ({"content": "Dusk.", "reasoning_content": "\n"}, False),
    ],
)
def test_reasoning_counts_wherever_it_is_written_unless_it_is_blank(tmp_path, chat_model, fields, thinks):
    row = {"messages": [{"role": "user", "content": "When?"}, {"role": "assistant", **fields}]}
    final, _ = teach(tmp_path, chat_model, [row])
    assert (prompt_of("--model", chat_model, "--adapter", final) == served_prompt(chat_model)) == thinks


def test_an_adapter_that_changes_no_habit_holds_no_text_file(tmp_path, chat_model):
    final, _ = teach(tmp_path, chat_model, [exchange(), exchange(reasoning_content=THOUGHT)])
    assert files.contents(final).keys() == {"adapter_config.json", "adapter_model.safetensors"}


@pytest.mark.parametrize("given_by", ["option", "rows"])
def test_the_templates_variables_are_kept(tmp_path, given_by):
    source, _ = base_model(tmp_path / "m", "{{ mood | default('plain') }}" + CHATML)
    row = {"chat_template_kwargs": {"mood": "it's-grave"}} if given_by == "rows" else {}
    final, context = teach(tmp_path, source, [exchange(row)], "" if row else "--template-args mood='it's-grave'")
    assert prompt_of("--model", source, "--adapter", final) == context != served_prompt(source)
    assert served_prompt(final, mood="plain") == served_prompt(source)


def test_a_checkpoint_on_the_way_has_the_template_and_its_end_token(tmp_path):
    source, tokenizer = base_model(tmp_path / "m")
    checkpoint = tuned_with_chatml(tmp_path, source, "--save-steps 1").with_name("checkpoint-1")
    exported = export(tmp_path, "--model", source, "--adapter", checkpoint)
    assert (exported / "chat_template.jinja").read_text() == CHATML
    assert end_tokens(exported) == [tokenizer.convert_tokens_to_ids([tokenizer.eos_token, "<|im_end|>"])] * 2


@pytest.mark.parametrize("kept_in", ["its own file", "the tokenizer's config"])
def test_another_trainers_tokenizer_reaches_eval_and_export(tmp_path, kept_in):
    """It adds tokens in the embedding's spare rows, and ends a turn with one of them."""
    source, tokenizer = chats.chat_model(tmp_path / "m", spare_rows=2)
    adapter = tiny.write_adapter(reference.load(source), tmp_path / "adapter")
    tokenizer.add_special_tokens({"eos_token": "<|im_end|>"})
    tokenizer.add_tokens(["<|im_start|>"], special_tokens=True)
    tokenizer.chat_template = CHATML
    tokenizer.save_pretrained(adapter, save_jinja_files=kept_in == "its own file")
    dataset = tiny.write_dataset([exchange()], tmp_path / "rows.jsonl")
    ids = tokenizer.apply_chat_template(exchange()["messages"], return_dict=False)
    assert product.report("eval --model", source, "--adapter", adapter, "--dataset", dataset)["tokens"] == len(ids)

    exported = export(tmp_path, "--model", source, "--adapter", adapter)
    assert product.preview(exported, dataset)[0]["input_ids"] == ids
    assert served_prompt(exported) == served_prompt(adapter)
    assert all(tokenizer.eos_token_id in ends for ends in end_tokens(exported))


def test_the_code_that_a_config_names_is_carried_and_no_other(tmp_path, llama):
    source = tiny.write_variant(llama, tmp_path / "m", auto_map={"AutoConfig": "shape.Config"})
    (source / "tokenizer_config.json").write_text(json.dumps({"auto_map": {"AutoTokenizer": ["words.Words", None]}}))
    carried = {"shape.py": "", "words.py": "from .tools import x\n", "tools.py": "", "tiktoken.model": "AA== 0\n"}
    for name, text in (carried | {"video_preprocessor_config.json": "{}", "my_script.py": ""}).items():
        (source / name).write_text(text)
    exported = export(tmp_path, "--model", source)
    assert files.contents(exported).keys() == files.contents(source).keys() - {"my_script.py"}

    kept = {"notes.py": b"mine", "model-before.safetensors": b"mine"}
    for name, content in kept.items():
        (exported / name).write_bytes(content)
    (source / "shape.py").unlink()
    export(tmp_path, "--model", source, "--overwrite")
    assert "auto_map" not in tiny.read_config(exported)
    assert not (exported / "shape.py").exists()
    assert files.contents(exported).items() >= kept.items()


@pytest.mark.parametrize("name", ["merges.txt", "additional_chat_templates/other.jinja"])
@pytest.mark.parametrize("command", ["export --model", "init --config", "train --tuner full --model"])
def test_a_link_out_of_the_folder_is_refused(tmp_path, llama, dataset, command, name):
    source = shutil.copytree(llama, tmp_path / "m")
    private = tmp_path / "private" / name
    private.parent.mkdir(parents=True)
    private.write_text("private")
    first = name.partition("/")[0]
    (source / first).symlink_to(tmp_path / "private" / first)
    data = ("--dataset", dataset) if command.startswith("train") else ()
    assert name in product.error(command, source, *data, "--output-dir", tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_the_links_of_the_hubs_cache_and_of_a_mirror_are_followed(tmp_path, chat_model):
    repository = tmp_path / "hub/models--org--name"
    snapshot, mirror, shared = repository / "snapshots/abc", tmp_path / "mirror", tmp_path / "hub/blobs/00"
    for folder in (snapshot, mirror, shared, repository / "blobs"):
        folder.mkdir(parents=True)
    for number, file in enumerate(chat_model.iterdir()):
        blob = repository / "blobs" / str(number)
        if file.name == "tokenizer.json":
            blob.symlink_to(shutil.copy(file, shared / str(number)))
        else:
            shutil.copy(file, blob)
        (snapshot / file.name).symlink_to(f"../../blobs/{number}")
        (mirror / file.name).symlink_to(snapshot / file.name)
    for source in (snapshot, mirror):
        assert (
            files.contents(export(tmp_path, "--overwrite --model", source)).keys() == files.contents(chat_model).keys()
        )


def test_an_adapter_may_name_another_of_the_bases_tokens_as_its_end(tmp_path, chat_model):
    adapter = tiny.write_adapter(reference.load(chat_model), tmp_path / "adapter")
    settings = json.loads((chat_model / "tokenizer_config.json").read_text())
    (adapter / "tokenizer_config.json").write_text(json.dumps(settings | {"eos_token": "<|system|>"}))
    exported = export(tmp_path, "--model", chat_model, "--adapter", adapter)
    end = transformers.AutoTokenizer.from_pretrained(exported).convert_tokens_to_ids("<|system|>")
    assert all(end in ends for ends in end_tokens(exported))


def test_a_generation_config_that_would_not_stop_after_a_text_is_refused(tmp_path, chat_model):
    source = shutil.copytree(chat_model, tmp_path / "m")
    other = transformers.AutoTokenizer.from_pretrained(source).convert_tokens_to_ids("<|system|>")
    (source / "generation_config.json").write_text(json.dumps({"eos_token_id": other}))
    dataset = tiny.write_dataset([{"text": "Dusk."}], tmp_path / "rows.jsonl")
    assert "generation_config.json" in product.error("preview --model", source, "--dataset", dataset)
