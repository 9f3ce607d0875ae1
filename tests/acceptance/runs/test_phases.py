"""A run goes on from another's checkpoint, under other options."""

import json
import os
import shutil
from collections import Counter

import pytest
import torch
from safetensors.torch import load_file

import checks
import product
import tiny
from files import RELEASED

FULL = "--tuner full --batch-size 2 --learning-rate 0.01 --save-steps 1 --max-steps 4"


@pytest.fixture
def unbroken(tmp_path, glm, dataset):
    return product.train(glm, dataset, tmp_path / "whole", FULL)


def go_on(work, *options, start="whole/checkpoint-2", into="next"):
    """The steps of the new phase alone."""
    product.run("train --continue-from", work / start, "--output-dir", work / into, *options)
    lines = [json.loads(line) for line in (work / into / "metrics.jsonl").read_text().splitlines()]
    border = max(index for index, line in enumerate(lines) if "continued_from" in line)
    return [line for line in lines[border:] if "loss" in line]


def weights(folder):
    adapter = folder / "adapter_model.safetensors"
    return load_file(adapter) if adapter.exists() else tiny.read_weights(folder)


def assert_same_bits(found, wanted):
    torch.testing.assert_close(weights(found), weights(wanted), atol=0, rtol=0)


def marked_rows(path, lengths):
    """Each row is known by its length."""
    return tiny.write_dataset([{"input_ids": [5, 6, 7] + [8] * (n - 3)} for n in lengths], path)


@pytest.mark.parametrize(
    "options",
    [
        FULL,
        FULL + " --optimizer muon --shuffle --lr-scheduler cosine --save-dtype bfloat16 --nproc 2 --zero 3",
        "--batch-size 2 --learning-rate 0.01 --save-steps 1 --max-steps 4 --nora on --recompute layer",
    ],
)
def test_with_no_change_it_is_the_unbroken_run(tmp_path, glm, dataset, options):
    whole = product.train(glm, dataset, tmp_path / "whole", options)
    layout = "--nproc 2 --zero 3" if "nproc" in options else ""
    assert [step["loss"] for step in go_on(tmp_path, layout)] == [step["loss"] for step in whole[2:]]
    assert_same_bits(tmp_path / "next/final", tmp_path / "whole/final")
    assert product.steps(tmp_path / "next")[:2] == whole[:2]


@pytest.mark.parametrize("layout", ["", "--nproc 2"])
def test_lower_rate_keeps_the_moments_and_the_place_in_the_data(tmp_path, unbroken, layout):
    go_on(tmp_path, "--learning-rate 0.0025 --max-steps 3", layout)
    start, full, lower = (
        checks.flat(dict(sorted(weights(tmp_path / folder).items())))
        for folder in ("whole/checkpoint-2", "whole/checkpoint-3", "next/final")
    )
    assert (4 * (lower - start) - (full - start)).norm() < 0.02 * (full - start).norm()


def test_skipped_batch_moves_neither_the_step_nor_the_tokens(tmp_path, unbroken):
    assert unbroken[2]["tokens"] != unbroken[3]["tokens"]
    [step] = go_on(tmp_path, "--skip-steps 1 --max-steps 3")
    assert (step["step"], step["tokens"]) == (3, unbroken[3]["tokens"])
    assert step["total_tokens"] == unbroken[1]["total_tokens"] + step["tokens"]


def test_it_says_what_changed_and_the_report_joins_the_phases(tmp_path, unbroken):
    said = product.messages(
        "train --learning-rate 0.002 --continue-from", tmp_path / "whole/checkpoint-2", "--output-dir", tmp_path / "b"
    )
    assert "Changed: --learning-rate from 0.01 to 0.002.\n" in said
    go_on(tmp_path, "--max-steps 6 --batch-size 1", start="b", into="c")
    assert [step["step"] for step in product.steps(tmp_path / "c")] == [1, 2, 3, 4, 5, 6]
    page = (tmp_path / "c/report.html").read_text()
    loss_chart = page.split("<figure>")[1].split("</svg>")[0]
    assert (loss_chart.count("<circle"), loss_chart.count('class="phase"')) == (6, 2)
    assert "learning-rate: 0.002" in page.split("<h2>Phases</h2>")[1].split("</table>")[0]


def test_schedule_spans_all_phases_unless_it_restarts(tmp_path, unbroken):
    linear = "--lr-scheduler linear --max-steps 6"
    rates = lambda steps: [step["learning_rate"] for step in steps]  # noqa: E731
    assert rates(go_on(tmp_path, linear)) == pytest.approx([0.01 * n / 6 for n in (4, 3, 2, 1)])
    restarted = go_on(tmp_path, linear, "--restart-schedule", into="again")
    assert rates(restarted) == pytest.approx([0.01, 0.0075, 0.005, 0.0025])
    assert rates(go_on(tmp_path, start="again/checkpoint-4", into="later")) == rates(restarted)[2:]


def test_tensor_that_stops_training_keeps_what_it_learned(tmp_path, glm, unbroken):
    go_on(tmp_path, "--freeze self_attn")
    start, end = weights(tmp_path / "whole/checkpoint-2"), weights(tmp_path / "next/final")
    name = "model.layers.0.self_attn.o_proj.weight"
    assert torch.equal(end[name], start[name])
    assert not torch.equal(end[name], weights(glm)[name])
    assert not torch.equal(end["model.norm.weight"], start["model.norm.weight"])
    with_old_model = ["train --freeze self_attn --model", glm, "--continue-from", tmp_path / "whole/checkpoint-2"]
    product.refuses(*with_old_model, "--output-dir", tmp_path / "wrong", naming=["self_attn", "--model"])


@pytest.mark.parametrize("layout", ["", "--nproc 2 --zero 1"])
def test_tensor_that_begins_to_train_takes_adams_first_steps(tmp_path, glm, dataset, layout):
    """Under the run's count of updates, fresh moments would move it by about 0.64 of the rate and not by all of it."""
    product.train(glm, dataset, tmp_path / "whole", FULL, "--freeze model.norm --max-steps 2")
    go_on(tmp_path, "--reset freeze --max-steps 5", layout)
    change = weights(tmp_path / "next/checkpoint-3")["model.norm.weight"] - weights(glm)["model.norm.weight"]
    assert change.abs().median() == pytest.approx(0.01, rel=1e-3)
    shutil.copytree(tmp_path / "next", tmp_path / "cut", ignore=shutil.ignore_patterns("final", "checkpoint-[45]"))
    product.run("train --resume --output-dir", tmp_path / "cut", layout)
    assert_same_bits(tmp_path / "cut/final", tmp_path / "next/final")


def test_bfloat16_model_stays_so_when_the_checkpoint_becomes_the_base(tmp_path, glm, dataset):
    product.run("export --save-dtype bfloat16 --model", glm, "--output-dir", tmp_path / "base")
    product.run("train", FULL, "--model", tmp_path / "base", "--dataset", dataset, "--output-dir", tmp_path / "whole")
    go_on(tmp_path, "--train-only mlp")
    assert weights(tmp_path / "next/final")["model.norm.weight"].dtype == torch.bfloat16


def test_adapter_goes_on_with_fewer_factors_and_a_model_with_a_new_adapter(tmp_path, glm, dataset, unbroken):
    [first, _] = go_on(tmp_path, "--tuner lora --lora-rank 2")
    assert first["loss"] == pytest.approx(unbroken[2]["loss"], rel=1e-6)
    go_on(tmp_path, "--freeze o_proj", start="next/checkpoint-3", into="fewer")
    start, end = weights(tmp_path / "next/checkpoint-3"), weights(tmp_path / "fewer/final")
    assert {name for name in start if torch.equal(start[name], end[name])} == {n for n in start if "o_proj" in n}


def test_indexers_are_added_warmed_up_and_trained_in_one_chain(tmp_path, model, dataset):
    product.train(model("glm4_moe_lite"), dataset, tmp_path / "whole", FULL, "--max-steps 2")
    new_indexers = "--model-type glm_moe_dsa --index-topk 8 --index-n-heads 4 --index-head-dim 16"
    product.run("export", new_indexers, "--model", tmp_path / "whole/checkpoint-2", "--output-dir", tmp_path / "dsa")
    go_on(tmp_path, "--tuner indexer --dense-warmup --max-steps 3 --model", tmp_path / "dsa")
    [step] = go_on(tmp_path, "--tuner full --no-dense-warmup --max-steps 4", start="next", into="sparse")
    assert step["step"] == 4
    warm, sparse, fresh = (weights(tmp_path / name) for name in ("next/final", "sparse/final", "dsa"))
    for name in warm:
        assert torch.equal(warm[name], sparse[name] if ".indexer." in name else fresh[name]), name
    assert any(not torch.equal(warm[name], fresh[name]) for name in warm)


@pytest.mark.parametrize("first", ["", "--dataset-weights 1,1", "--token-weights 1,1"])
def test_each_dataset_goes_on_with_what_it_has_not_given(tmp_path, llama, first):
    short, long = range(10, 22), range(30, 42)
    a, b = marked_rows(tmp_path / "a.jsonl", short), marked_rows(tmp_path / "b.jsonl", long)
    one = "--shuffle --batch-size 1 --save-last"
    seen = product.train(llama, a, tmp_path / "one", "--dataset", b, one, first, "--max-steps 9")
    seen += go_on(tmp_path, "--dataset", b, "--max-steps 11", start="one", into="two")
    seen += go_on(tmp_path, "--dataset", b, "--dataset", a, "--dataset-weights 1,1 --max-steps 40", start="two")
    for lengths in (short, long):
        drawn = [step["tokens"] for step in seen if step["tokens"] in lengths]
        assert sorted(drawn[:12]) == list(lengths)
        assert seen[-1]["tokens_by_dataset"][str(a if lengths is short else b)] == sum(drawn)
        assert max(Counter(drawn).values()) == 2


def test_longer_windows_go_on_where_the_shorter_ones_stopped(tmp_path, llama):
    torch.manual_seed(0)
    ids = torch.randint(3, 60, (161,)).tolist()
    text = tiny.write_dataset([{"input_ids": ids}], tmp_path / "text.jsonl")
    still = "--learning-rate 0 --save-last"
    product.train(llama, text, tmp_path / "whole", still, "--max-length 11 --max-steps 8")
    [step] = go_on(tmp_path, "--max-length 41 --max-steps 9", start="whole")
    third = tiny.write_dataset([{"input_ids": ids[80:121]}], tmp_path / "third.jsonl")
    assert step["loss"] == product.train(llama, third, tmp_path / "alone", still)[0]["loss"]


def test_one_command_serves_every_start_of_a_phase(tmp_path, unbroken):
    options = "--resume --skip-steps 1 --reset save-dtype --freeze mlp --max-steps 6"
    go_on(tmp_path, options)
    shutil.copytree(tmp_path / "next", tmp_path / "cut", ignore=shutil.ignore_patterns("final", "checkpoint-[56]"))
    assert len(go_on(tmp_path, options, into="cut")) == 4
    assert_same_bits(tmp_path / "cut/final", tmp_path / "next/final")


@pytest.mark.parametrize("run", ["lora", "full", "pattern"])
def test_stored_checkpoint_continues_to_the_steps_that_its_run_took(tmp_path, monkeypatch, run):
    monkeypatch.chdir(shutil.copytree(RELEASED, tmp_path / "released"))
    found = go_on(tmp_path, f"{run}.yaml", start=f"released/{run}/checkpoint-2")
    wanted = product.steps(RELEASED / run)[2:]
    assert [step["loss"] for step in found] == pytest.approx([step["loss"] for step in wanted], rel=1e-4)


def test_what_cannot_be_continued_is_refused_with_the_way_out(tmp_path, glm, dataset, unbroken):
    product.train(glm, dataset, tmp_path / "lora", "--save-steps 2 --max-steps 3")
    product.run("init --seed 9 --config", glm / "config.json", "--output-dir", tmp_path / "other")
    cases = [
        ("whole/final", [], "--save-last"),
        ("lora", [], "checkpoint-2"),
        ("nowhere", [], "no such folder"),
        ("whole", [], "--max-steps"),
        ("whole/checkpoint-2", ["--objective dpo"], "--objective sft"),
        ("whole/checkpoint-2", ["--reset frieze"], "freeze"),
        ("whole/checkpoint-2", ["--reset rope-theta"], "value that you want"),
        ("lora/checkpoint-2", ["--lora-rank 3"], "keeps its own"),
        ("lora/checkpoint-2", ["--tuner full"], "gloam export"),
        ("lora/checkpoint-2", ["--model", tmp_path / "other"], "other weights"),
    ]
    for start, options, cause in cases:
        command = ["train --continue-from", tmp_path / start, *options]
        product.refuses(*command, "--output-dir", tmp_path / "next", naming=[cause])
    into_its_own = ["--output-dir", tmp_path / "whole", "--overwrite"]
    product.refuses("train --continue-from", tmp_path / "whole/checkpoint-2", *into_its_own, naming=["would replace"])
    product.refuses("train --resume --skip-steps 1 --output-dir", tmp_path / "whole", naming=["--continue-from"])


@pytest.mark.parametrize("layout", ["", "--nproc 2"])
def test_command_runs_after_each_save_and_may_be_gloam(tmp_path, glm, dataset, layout):
    scoring = f'{os.environ.get("GLOAM", "gloam")} eval --json --dataset {dataset} --model "$GLOAM_CHECKPOINT"'
    command = product.Word(f"{scoring} >> {tmp_path}/scores; echo step $GLOAM_STEP; exit 3")
    run = product.training(
        glm, dataset, tmp_path / "out", FULL, "--max-steps 2 --json --on-checkpoint", command, layout
    )
    result = product.attempt(*run)
    assert json.loads(result.stdout)["finished"]
    assert result.stderr.count("exited with status 3") == 3
    assert "step 1\n" in result.stderr
    first, second, final = (json.loads(line)["loss"] for line in (tmp_path / "scores").read_text().splitlines())
    assert first != second == final


def test_no_record_of_a_run_can_name_a_command(tmp_path, glm, dataset):
    product.train(glm, dataset, tmp_path / "out", "--save-last")
    record = json.loads((tmp_path / "out/run.json").read_text())
    record["options"]["on-checkpoint"] = record["identity"]["--on-checkpoint"] = f"touch {tmp_path}/ran"
    (tmp_path / "out/run.json").write_text(json.dumps(record))
    product.run("train --resume --max-steps 2 --output-dir", tmp_path / "out")
    assert not (tmp_path / "ran").exists()


def test_file_that_joins_a_dataset_and_rows_that_were_dropped_come_before_any_repeat(tmp_path, llama):
    (tmp_path / "shards").mkdir()
    marked_rows(tmp_path / "shards/0.jsonl", range(10, 16))
    first = "--batch-size 1 --max-length 12 --overlong drop --max-steps 6 --save-last --output-dir"
    product.run("train --model", llama, "--dataset", tmp_path / "shards/*.jsonl", first, tmp_path / "one")
    marked_rows(tmp_path / "shards/1.jsonl", range(20, 23))
    steps = go_on(tmp_path, "--max-length 64 --max-steps 12", start="one")
    assert sorted(step["tokens"] for step in steps) == [13, 14, 15, 20, 21, 22]


def test_no_later_phase_trains_on_held_out_text_in_silence(tmp_path, llama):
    data = marked_rows(tmp_path / "a.jsonl", [100, 110, 120, 400])
    product.train(llama, data, tmp_path / "one", "--eval-share 0.2 --max-length 64 --save-last")
    go_on(tmp_path, "--max-length 128 --max-steps 2", start="one")
    lines = map(json.loads, (tmp_path / "next/metrics.jsonl").read_text().splitlines())
    assert [line["eval_labelled_tokens"] for line in lines if "eval_set" in line] == [146, 146, 146]

    phase = ["train --max-steps 2 --overwrite --continue-from", tmp_path / "one", "--output-dir", tmp_path / "other"]
    product.refuses(*phase, "--dataset", shutil.copy(data, tmp_path / "b.jsonl"), naming=["b.jsonl", "held out"])
    assert "do not compare" in product.messages(*phase, "--eval-share 0")
    marked_rows(data, [100, 110, 120, 401])
    assert "other tokens under this name" in product.messages(*phase)


def test_scaling_extends_the_context_that_the_checkpoint_was_trained_to(tmp_path, llama):
    config = tiny.read_config(llama) | {"max_position_embeddings": 16}
    short = tiny.write_weights(tmp_path / "short", tiny.read_weights(llama), config)
    product.train(short, marked_rows(tmp_path / "a.jsonl", [64]), tmp_path / "one", "--tuner full --save-last")
    go_on(tmp_path, "--rope-scaling rope_type=yarn,factor=2 --max-steps 2", start="one")
    saved = tiny.read_config(tmp_path / "next/final")
    assert (saved["rope_parameters"]["original_max_position_embeddings"], saved["max_position_embeddings"]) == (64, 128)


def test_other_commands_read_a_phases_recipe_with_what_it_inherits(tmp_path, llama):
    data = marked_rows(tmp_path / "a.jsonl", range(10, 30))
    product.train(llama, data, tmp_path / "one", "--eval-share 0.2 --learning-rate 0.01 --save-last")
    recipe = tmp_path / "two.yaml"
    recipe.write_text(f"continue-from: {tmp_path}/one\noutput-dir: {tmp_path}/two\nmax-steps: 2\n")
    assert "a.jsonl" in product.run("preview", recipe)
    product.run("train", recipe)
    last = json.loads((tmp_path / "two/metrics.jsonl").read_text().splitlines()[-1])
    assert product.report("eval", recipe)["loss"] == pytest.approx(last["eval_loss"])
    product.run("export", recipe, "--output-dir", tmp_path / "merged")
    merged = product.report("eval --eval-share 0.2 --dataset", data, "--model", tmp_path / "merged")
    assert merged["loss"] == pytest.approx(last["eval_loss"], rel=1e-5)


def test_phase_whose_input_was_removed_says_how_to_go_on(tmp_path, unbroken):
    steps = go_on(tmp_path, "--freeze mlp")
    shutil.rmtree(tmp_path / "whole")
    product.refuses("train --resume --max-steps 5 --output-dir", tmp_path / "next", naming=["--continue-from"])
    assert go_on(tmp_path, start="next/checkpoint-3", into="last")[0]["loss"] == steps[1]["loss"]
