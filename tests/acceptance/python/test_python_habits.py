"""An engine prompts its model, and saves it, as its steps have taught it."""

import pytest

import files
import gloam
import product
import tiny

pytestmark = pytest.mark.usefixtures("warm_worker")

ASKED = [{"question": "What is dusk?"}]
PLAIN = [{"question": "What is dusk?", "answer": "Late twilight."}]
REASONED = [{"question": "What is dawn?", "answer": "<think>It comes first.</think>Early twilight."}]


def prompt(engine, **options) -> list[int]:
    return engine.generate(ASKED, max_new_tokens=1, **options)[0][0].prompt_ids


def saved_prompt(engine, model, folder) -> list[int]:
    engine.save(folder)
    with gloam.Engine(model=model, adapter=folder, tuner="none") as reader:
        return prompt(reader)


@pytest.mark.parametrize("ranks", [1, 2])
def test_only_the_rows_of_a_step_decide_the_prompt(tmp_path, chat_model, ranks):
    with gloam.Engine(model=chat_model, nproc=ranks, threads=1) as engine:
        thinking, direct = prompt(engine), prompt(engine, thinking=False)
        assert thinking != direct
        plain, reasoned, _ = engine.tokenize(PLAIN + REASONED * 2)
        engine.backward([reasoned] * 3)
        engine.discard_gradients()
        with pytest.raises(gloam.Error):
            engine.backward(REASONED * 3, lambda rows: 1)
        engine.backward([plain], lambda rows: -rows[0].mean())
        assert prompt(engine) == thinking
        engine.step()
        assert prompt(engine) == saved_prompt(engine, chat_model, tmp_path / "direct") == direct
        assert prompt(engine, thinking=True) == thinking
        engine.backward(REASONED * 2)
        engine.step()
        assert prompt(engine) == saved_prompt(engine, chat_model, tmp_path / "thinking") == thinking


@pytest.mark.parametrize(
    ("of_engine", "of_call"), [({}, {"thinking": False}), ({"template_args": {"enable_thinking": False}}, {})]
)
def test_training_on_answers_teaches_their_prompt(tmp_path, chat_model, of_engine, of_call):
    with gloam.Engine(model=chat_model, **of_engine) as engine:
        [[answer]] = engine.generate(ASKED, max_new_tokens=3, **of_call)
        engine.backward([answer.row])
        engine.step()
        assert answer.prompt_ids != prompt(engine, thinking=True)
        assert prompt(engine) == saved_prompt(engine, chat_model, tmp_path / "saved") == answer.prompt_ids


def test_a_saved_state_keeps_what_was_taught(tmp_path, chat_model, capfd):
    with gloam.Engine(model=chat_model) as engine:
        engine.backward(PLAIN)
        engine.step()
        taught = prompt(engine)
        engine.save_state(tmp_path / "state")
        engine.save(tmp_path / "straight")
    rows = tiny.write_dataset(PLAIN, tmp_path / "rows.jsonl")
    product.run(
        "train --max-steps 2 --save-steps 1 --model", chat_model, "--dataset", rows, "--output-dir", tmp_path / "run"
    )
    for index, state in enumerate(["state", "run/checkpoint-1"]):
        with gloam.Engine(model=chat_model) as engine:
            assert prompt(engine) != taught
            engine.load_state(tmp_path / state)
            assert prompt(engine) == saved_prompt(engine, chat_model, tmp_path / f"resumed{index}") == taught
    assert files.contents(tmp_path / "resumed0") == files.contents(tmp_path / "straight")
    assert "another chat template" not in capfd.readouterr().err

    with gloam.Engine(model=chat_model, template_args={"enable_thinking": True}) as engine:
        engine.load_state(tmp_path / "state")
    assert "another chat template" in capfd.readouterr().err
