"""`gloam.harness`: lm-evaluation-harness gets the same results through gloam as through transformers."""

import json
import math
import os
import shutil
import subprocess
import sys

import lm_eval
import pytest
import tokenizers
import torch
import yaml
from lm_eval.api.instance import Instance
from lm_eval.models.huggingface import HFLM
from lm_eval.tasks import TaskManager
from pytest import approx

import files
import gloam
import reference
import tiny
from gloam import harness
from gloam.harness import GloamLM
from gloam.text_files import TextFiles

pytestmark = pytest.mark.usefixtures("warm_worker")

CPU = dict(dtype="float32", device="cpu", threads=1)
CONTEXT = 48
DOCS = [
    dict(question="What is the gloaming?", choices=["Dusk.", "Noon, or so.", "A"], label=0),
    dict(question="Name a colour of the sky ", choices=["red", "blue"], label=1),
    dict(question="The sun sets in the west. " * 12, choices=["So it does.", "No"], label=0),  # longer than CONTEXT
    dict(question="<sop>Opened already", choices=["yes", "no"], label=0),
]
ASKING = dict(doc_to_text="{{question}}", doc_to_target="{{choices[label]}}")
TASKS = {
    "choose": ASKING | dict(output_type="multiple_choice", doc_to_choice="choices", doc_to_target="label"),
    "score": ASKING | dict(output_type="loglikelihood"),
    "roll": dict(output_type="loglikelihood_rolling", doc_to_text="", doc_to_target="question"),
    "write": ASKING | dict(output_type="generate_until", generation_kwargs=dict(until=["ou", "\n"], max_gen_toks=10)),
}


def add_tokenizer(folder):
    """The example's, which here opens each text with a token."""
    files.add_example_tokenizer(folder)
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    opening = [("<sop>", tokenizer.token_to_id("<sop>"))]
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(single="<sop> $A", special_tokens=opening)
    tokenizer.save(str(folder / "tokenizer.json"))
    update(folder / "tokenizer_config.json", bos_token="<sop>")
    return folder


def update(file, **keys):
    file.write_text(json.dumps(json.loads(file.read_text()) | keys))


def write_model(family, folder, **overrides):
    config = tiny.read_config(files.TINY_GLM)
    keys = {key: config[key] for key in ("vocab_size", "eos_token_id")}
    return add_tokenizer(tiny.write_model(family, folder, **keys, max_position_embeddings=CONTEXT, **overrides))


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    """Its head is sharp, so that some tokens have more than half of the probability."""
    folder = write_model("llama", tmp_path_factory.mktemp("base"), tie_word_embeddings=False)
    weights = tiny.read_weights(folder)
    return tiny.write_weights(
        folder, weights | {"lm_head.weight": weights["lm_head.weight"] * 4}, tiny.read_config(folder)
    )


@pytest.fixture(scope="module")
def ours(base, warm_worker):
    with GloamLM(model=base, **CPU) as model:
        yield model


@pytest.fixture(scope="module")
def theirs(base):
    return HFLM(str(base), dtype="float32", device="cpu")


@pytest.fixture(scope="module")
def tasks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tasks")
    data = dict(data_files=dict(test=str(tiny.write_dataset(DOCS, folder / "docs.jsonl"))), cache_dir=str(folder / "c"))
    for name, task in TASKS.items():
        common = dict(task=name, dataset_path="json", dataset_kwargs=data, test_split="test")
        (folder / f"{name}.yaml").write_text(yaml.safe_dump(common | task))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("datasets.config.HF_HUB_OFFLINE", True)
        patch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
        patch.setattr("lm_eval.evaluator.add_env_info", lambda results: None)  # It takes seconds.
        yield folder


def responses(model, tasks, **options):
    manager = TaskManager(include_path=str(tasks), include_defaults=False)
    found = lm_eval.simple_evaluate(model=model, tasks=list(TASKS), task_manager=manager, bootstrap_iters=0, **options)
    return {name: flat([sample["resps"] for sample in samples]) for name, samples in found["samples"].items()}


def flat(value):
    return [leaf for each in value for leaf in flat(each)] if isinstance(value, list | tuple) else [value]


def assert_same(found, expected):
    assert found.keys() == expected.keys() == TASKS.keys()
    for name in TASKS:
        assert found[name] == approx(expected[name], rel=2e-5, abs=2e-4), name


def writing(model, prompts=("The sun", "What is the gloaming?"), **settings):
    return model.generate_until([Instance("generate_until", {}, (prompt, settings), 0) for prompt in prompts])


@pytest.mark.parametrize(
    "options",
    [{}, dict(apply_chat_template=True, system_instruction="Be brief.", num_fewshot=1)],
    ids=["plain", "chat"],
)
def test_each_kind_of_task_gets_the_results_of_transformers(ours, theirs, tasks, options):
    assert_same(responses(ours, tasks, **options), responses(theirs, tasks, **options))


@pytest.mark.parametrize(
    "options",
    [
        dict(add_bos_token=False, max_length=20, prefix_token_id=7, think_end_token="e"),
        dict(add_bos_token=True, max_length=100, enable_thinking=False, think_end_token=300, batch_size=1),
    ],
    ids=["short", "long"],
)
def test_the_options_of_hflm(base, tasks, options, monkeypatch):
    monkeypatch.setattr(harness, "_REQUESTS_AT_ONCE", 3)
    expected = responses(HFLM(str(base), dtype="float32", device="cpu", **options), tasks, apply_chat_template=True)
    with GloamLM(model=base, **CPU, **options) as model:
        assert_same(responses(model, tasks, apply_chat_template=True), expected)


@pytest.mark.parametrize("layout", [{}, dict(tensor_parallel=2), dict(pipeline_parallel=2)], ids=["dp2", "tp2", "pp2"])
def test_an_adapter_of_a_glm_on_two_ranks(tmp_path, tasks, layout):
    glm = write_model("glm_moe_dsa", tmp_path / "glm", **tiny.NO_CHOICE)
    adapter = tiny.write_peft_adapter(reference.load(glm), tmp_path / "adapter", target_modules=["q_b_proj", "o_proj"])
    peer = HFLM(reference.adapted(glm, adapter), tokenizer=str(glm), backend="causal")
    with GloamLM(model=glm, adapter=adapter, nproc=2, **CPU, **layout) as model:
        assert_same(responses(model, tasks), responses(peer, tasks))


def test_an_adapter_brings_its_tokenizer_and_template(tmp_path, base, tasks):
    adapter = tiny.write_peft_adapter(reference.load(base), tmp_path / "adapter", target_modules=["v_proj"])
    files.add_example_tokenizer(adapter)  # which opens a text with nothing
    (adapter / "chat_template.jinja").write_text(
        "{% for m in messages %}<|user|>{{ m.content }}{% endfor %}<|assistant|>"
    )
    peer = HFLM(str(base), peft=str(adapter), tokenizer=str(adapter), dtype="float32", device="cpu")
    with GloamLM(model=base, adapter=adapter, **CPU) as model:
        assert_same(responses(model, tasks, apply_chat_template=True), responses(peer, tasks, apply_chat_template=True))


def test_the_base_supplies_the_text_files_that_an_adapter_lacks(tmp_path, base):
    (tmp_path / "chat_template.jinja").write_text("own")
    tokenizer = TextFiles(str(base), str(tmp_path)).tokenizer()
    assert (tokenizer.chat_template, tokenizer.bos_token) == ("own", "<sop>")

    packed = shutil.copytree(base, tmp_path / "packed", ignore=shutil.ignore_patterns("*.jinja"))
    update(packed / "tokenizer_config.json", chat_template="packed")
    adapter = shutil.copytree(files.TINY_GLM, tmp_path / "adapter", ignore=shutil.ignore_patterns("*.jinja"))
    tokenizer = TextFiles(str(packed), str(adapter)).tokenizer()
    assert (tokenizer.chat_template, tokenizer.bos_token) == ("packed", None)


def test_is_greedy_where_the_log_probabilities_leave_it_open(tmp_path, base, theirs):
    """Each continuation takes the likeliest tokens, but for the second likeliest in at most one place."""
    requests, truths, logprobs = [], [], []
    for first in range(20, 26):
        for turn in (None, *range(5)):
            row = [first, 40]
            for place in range(5):
                best = theirs.model(torch.tensor([row])).logits[0, -1].log_softmax(-1).topk(2)
                row.append(best.indices[int(place == turn)].item())
                logprobs.append(best.values[0].item())
            requests.append((("", ""), row[:2], row[2:]))
            truths.append(turn is None)
    assert min(logprobs) < math.log(0.5) < max(logprobs)

    ending = shutil.copytree(base, tmp_path / "ending")  # Its end tokens are within the greedy continuations.
    ends = tiny.read_config(base)["eos_token_id"] + [continuation[1] for _, _, continuation in requests[::6]]
    update(ending / "generation_config.json", eos_token_id=ends)
    with GloamLM(model=ending, **CPU) as model:
        assert [is_greedy for _, is_greedy in model._loglikelihood_tokens(requests)] == truths


def test_an_empty_context_and_an_empty_text(ours, theirs):
    pairs = [Instance("loglikelihood", {}, ("", text), 0) for text in ("Dusk", "<sop>Dusk")]
    assert flat(ours.loglikelihood(pairs)) == approx(flat(theirs.loglikelihood(pairs)), abs=2e-4)
    texts = [Instance("loglikelihood_rolling", {}, ("",), 0)]
    assert ours.loglikelihood_rolling(texts) == approx(theirs.loglikelihood_rolling(texts), abs=2e-4)
    assert ours.loglikelihood([]) == ours.generate_until([]) == []


@pytest.mark.parametrize("first_round", [2, 256])
def test_stop_strings_within_and_across_tokens(ours, theirs, first_round, monkeypatch):
    monkeypatch.setattr(harness, "_FIRST_ROUND", first_round)
    whole = writing(theirs, max_gen_toks=14)
    assert writing(ours, max_gen_toks=14) == whole
    assert len(whole[0]) > 20
    for start in range(0, len(whole[0]) - 6, 5):
        for until in ([whole[0][start]], [whole[0][start : start + 20], whole[0][start + 1 : start + 8]]):
            assert writing(ours, until=until, max_gen_toks=14) == writing(theirs, until=until, max_gen_toks=14)


def test_sampling_follows_the_seed_and_the_limits_of_transformers(ours, theirs):
    def draw(model, seed, count=4, tokens=5, **settings):
        torch.manual_seed(seed)
        return writing(model, ["The sun"] * count, do_sample=True, temperature=50.0, max_gen_toks=tokens, **settings)

    assert draw(ours, 1) == draw(ours, 1) != draw(ours, 2)
    assert len(set(draw(ours, 1))) == 4
    assert draw(ours, 1, top_k=1) == draw(ours, 1, top_p=1e-6) == writing(theirs, ["The sun"], max_gen_toks=5) * 4

    prompt = torch.tensor([theirs.tok_encode("The sun")]).repeat(1000, 1)
    drawn = theirs._model_generate(prompt, prompt.shape[1] + 1, [], do_sample=True, temperature=50.0)[:, -1:]
    likeliest = set(theirs.tokenizer.batch_decode(drawn, skip_special_tokens=True))
    assert set(draw(ours, 1, 100, 1)) <= likeliest
    assert not set(draw(ours, 1, 100, 1, top_k=0)) <= likeliest


def test_what_cannot_be_honoured_is_refused(tmp_path, base, llama, ours):
    refusals = {
        "no option pretrained. Call it model": lambda: GloamLM(pretrained=base),
        "no option learning_rate": lambda: GloamLM(model=base, learning_rate=1),
        "name a model": GloamLM,
        "batch_size is 'auto:4'": lambda: GloamLM(model=base, batch_size="auto:4"),
        "max_length is 0": lambda: GloamLM(model=base, max_length=0),
        "needs think_end_token": lambda: GloamLM(model=base, enable_thinking=True),
        "float16": lambda: GloamLM(model=base, dtype="float16"),
        "has no tokenizer": lambda: GloamLM(model=llama, **CPU),
        "device is given both": lambda: GloamLM.create_from_arg_obj(dict(model=base, **CPU), dict(device="cuda")),
        "num_beams=4, which the task": lambda: writing(ours, max_gen_toks=2, num_beams=4),
        "generate with max_length": lambda: writing(ours, max_gen_toks=2, max_length=9),
        "needs a temperature": lambda: writing(ours, max_gen_toks=2, do_sample=True),
        "below max_length, 48": lambda: writing(ours),
        "has 0 tokens": lambda: ours.loglikelihood([Instance("loglikelihood", {}, ("Dusk", ""), 0)]),
        "leave out the name": lambda: ours.chat_template("tool_use"),
        "unknown role": lambda: ours.apply_chat_template([dict(role="critic", content="No.")]),
    }
    for cause, call in refusals.items():
        with pytest.raises(gloam.Error, match=cause):
            call()

    penalised = shutil.copytree(base, tmp_path / "penalised")
    update(penalised / "generation_config.json", repetition_penalty=1.05)
    with GloamLM(model=penalised, **CPU) as model:
        with pytest.raises(gloam.UsageError, match=r"repetition_penalty=1\.05, which the model's"):
            writing(model, max_gen_toks=2)
        assert writing(model, max_gen_toks=2, repetition_penalty=None, num_beams=1) == writing(ours, max_gen_toks=2)


def python(*words):
    path = os.pathsep.join(filter(None, [str(files.REPO / "python"), os.environ.get("PYTHONPATH")]))
    variables = os.environ | dict(PYTHONPATH=path, HF_HUB_OFFLINE="1")
    result = subprocess.run(
        [sys.executable, *map(str, words)], env=variables, capture_output=True, text=True, check=False
    )
    assert result.returncode == 0, result.stderr[-3000:]


@pytest.mark.slow
def test_the_command(tmp_path, base, theirs, tasks):
    model = ["--model_args", f"model={base},device=cpu,threads=1,nproc=2"]
    python("-m", "gloam.harness", *model, "--tasks", tasks / "write.yaml", "--output_path", tmp_path, "--log_samples")
    [samples] = tmp_path.rglob("samples_write_*.jsonl")
    found = flat([json.loads(line)["resps"] for line in samples.read_text().split("\n")[:-1]])
    assert found == responses(theirs, tasks)["write"]


def test_importing_gloam_does_not_import_the_harness():
    python("-c", "import sys, gloam; assert 'lm_eval' not in sys.modules")
