"""`generate --dataset` answers a dataset's conversations anew."""

import json

import pytest
import transformers

import files
import product
import tiny

pytestmark = pytest.mark.usefixtures("warm_worker")


def continued(model, dataset, *options) -> list[dict]:
    output = product.run("generate --max-new-tokens 4 --model", model, "--dataset", dataset, *options)
    return [json.loads(line) for line in output.splitlines()]


def test_prompts_are_those_of_transformers_and_answers_those_of_a_single_prompt(tmp_path, chat_model):
    rows = [json.loads(line) for line in files.CONVERSATIONS.read_text().splitlines()]
    plain, with_tools = rows[0], rows[-1]
    calling = with_tools | {"messages": with_tools["messages"][:2]}
    dataset = tiny.write_dataset([plain, with_tools, calling, plain], tmp_path / "d.jsonl")
    lines = continued(chat_model, dataset, "--limit 3 --no-thinking")
    tokenizer = transformers.AutoTokenizer.from_pretrained(chat_model)
    for number, (line, row) in enumerate(zip(lines, [plain, with_tools, calling], strict=True), start=1):
        *context, reference = row["messages"]
        assert (line["source"], line["messages"], line["reference"]) == (f"{dataset}:{number}", context, reference)
        assert line.get("tools") == row.get("tools")
        assert line["prompt_ids"] == tokenizer.apply_chat_template(
            context, row.get("tools"), add_generation_prompt=True, enable_thinking=False, return_dict=False
        )
    question = product.Word(plain["messages"][0]["content"])
    alone = product.report("generate --max-new-tokens 4 --no-thinking --model", chat_model, "--prompt", question)
    assert alone.pop("logprobs") == pytest.approx(lines[0]["logprobs"], abs=1e-4)
    assert alone.items() <= lines[0].items()


def test_rows_may_end_before_an_answer_and_keep_their_other_columns(tmp_path, chat_model):
    question = [{"role": "user", "content": "Why?"}]
    rows = [
        {"messages": question, "level": 3, "ids": ["mine"]},
        {"prompt": "Why?", "answer": 42},
        {"prompt": question, "question": "Why, I say?", "messages": None, "tags": {"set": "dev"}},
        {"prompt": "Dusk is"},
        {"prompt": "Why?", "response": None},
    ]
    lines = continued(chat_model, tiny.write_dataset(rows, tmp_path / "d.jsonl"))
    tokenizer = transformers.AutoTokenizer.from_pretrained(chat_model)
    asked = tokenizer.apply_chat_template(question, add_generation_prompt=True, return_dict=False)
    assert [line["prompt_ids"] for line in lines] == [asked, asked, asked, tokenizer.encode("Dusk is"), asked]
    assert (lines[0]["level"], lines[0]["row_ids"], lines[1]["answer"]) == (3, ["mine"], 42)
    assert (lines[2]["messages"], lines[2]["question"], lines[2]["tags"]) == (question, "Why, I say?", {"set": "dev"})
    assert not any("reference" in line for line in lines)


def test_a_share_picks_the_rows_that_training_holds_out(tmp_path, chat_model):
    dataset = tiny.write_dataset([{"query": "Q", "response": "?" * 3 * n} for n in range(1, 13)], tmp_path / "d.jsonl")
    lengths = {sample["source"]: len(sample["input_ids"]) for sample in product.preview(chat_model, dataset)}
    assert len(set(lengths.values())) == 12
    held_out = [len(each) + 1 for each in product.logprobs(chat_model, dataset, "--eval-share 0.3")]
    assert [lengths[line["source"]] for line in continued(chat_model, dataset, "--eval-share 0.3")] == held_out


def test_a_row_without_a_prompt_is_named_before_anything_is_generated(tmp_path, chat_model):
    dataset = tiny.write_dataset([{"query": "Q", "response": "A"}, {"text": "Dusk."}], tmp_path / "d.jsonl")
    assert f"{dataset}:2" in product.error("generate --model", chat_model, "--dataset", dataset)


def test_a_training_recipe_does_not_bring_its_batches_or_absent_ranks(tmp_path, llama):
    dataset = tiny.write_dataset([{"input_ids": [5, 6]}], tmp_path / "d.jsonl")
    keys = {"model": llama, "output-dir": tmp_path / "run", "batch-size": 512, "tensor-parallel": 2, "offload": "base"}
    (recipe := tmp_path / "recipe.yaml").write_text("".join(f"{key}: {value}\n" for key, value in keys.items()))
    said = product.messages("generate", recipe, "--device cpu --max-new-tokens 2 --dataset", dataset)
    assert "are left out: batch-size, tensor-parallel, offload." in said
