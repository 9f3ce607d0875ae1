"""The manual's links resolve, its commands have real options, and those that can run here do.

A ```sh block is run, in page order and in one folder for each page, unless its first line starts with `# needs`.
It may use $MODEL, $ADAPTER, examples/ and the files of DATA, and writes under runs/.
"""

import functools
import json
import os
import re
import runpy
import shlex
import shutil
import subprocess
import sys
from collections import Counter
from pathlib import Path
from urllib.parse import unquote

import pytest

import files
import product
import tiny

GUIDES = [files.REPO / "README.md", *sorted(files.REPO.glob("docs/*.md"))]
PAGES = [*GUIDES, files.REPO / "CHANGELOG.md", *sorted(files.REPO.glob("docs/*/*.md"))]
FENCE = re.compile(r"^ *```(\w*)\n(.*?)^ *```$", re.MULTILINE | re.DOTALL)
REFERENCE = runpy.run_path(str(files.REPO / "scripts/option_reference.py"))

SUMS = [(f"What is {n} + 2?", str(n + 2)) for n in range(8)]
DUSK = "The air scatters blue light away, and the red light is left. Dusk is the darkest part of evening twilight. "
DATA = {
    "chats.jsonl": [json.loads(line) for line in files.CONVERSATIONS.read_text().splitlines()],
    "pairs.jsonl": [
        {
            "prompt": [{"role": "user", "content": question}],
            "chosen": [{"role": "assistant", "content": answer}],
            "rejected": [{"role": "assistant", "content": "It is night."}],
        }
        for question, answer in SUMS
    ],
    "prompts.jsonl": [{"prompt": [{"role": "user", "content": q}], "answer": answer} for q, answer in SUMS[:2]],
    "texts.jsonl": [{"text": f"Evening {n}. {DUSK * 3}"} for n in range(16)],
}


def name_of(page: Path) -> str:
    return str(page.relative_to(files.REPO))


def without_fences(page: Path) -> str:
    return FENCE.sub("", page.read_text())


def anchors(page: Path) -> set[str]:
    """As GitHub makes them."""
    headings = re.findall(r"^#+ +(.*)", without_fences(page), re.MULTILINE)
    slugs = Counter(re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings)
    return {f"{slug}-{n}" if n else slug for slug, count in slugs.items() for n in range(count)}


def runnable_blocks(page: Path) -> list[str]:
    blocks = FENCE.findall(page.read_text())
    return [code for language, code in blocks if language == "sh" and not code.lstrip().startswith("# needs")]


@functools.cache
def real_flags() -> dict[str, set[str]]:
    def spellings(option) -> set[str]:
        return {option.name} | ({"--no-" + option.name[2:]} if " " not in option.usage else set())

    return {
        command: {"--help"}.union(*map(spellings, REFERENCE["options_of"](command)))
        for command in REFERENCE["commands"]()
    }


def unreal_words(code: str, is_shell: bool = True) -> list[str]:
    """The commands and flags that gloam lacks. Outside a shell, "gloam" may be followed by prose."""
    code = re.sub(r"(^|\s)#.*", "", code.replace("\\\n", " "))
    code = re.sub(r"""(?<=\s)('[^'\n]*'|"[^"\n]*")""", "TEXT", code)
    unreal = []
    for command, rest in re.findall(r"(?:^|[\s/(])gloam +([a-z][a-z-]*)([^|;&\n]*)", code):
        if command in real_flags():
            flags = [flag.replace("_", "-") for flag in re.findall(r"(?<=\s)--[\w-]+", rest)]
            unreal += [f"gloam {command} {flag}" for flag in flags if flag not in real_flags()[command]]
        elif is_shell:
            unreal.append(f"gloam {command}")
    return unreal


@pytest.fixture(scope="module")
def shell(tmp_path_factory, warm_worker) -> dict[str, str]:
    """The environment of a block. The model's context is short, since a random model seldom ends its answer."""
    folder = tmp_path_factory.mktemp("manual")
    config = files.add_example_tokenizer(folder / "config") / "config.json"
    changes = dict(max_position_embeddings=256, num_nextn_predict_layers=1)
    config.write_text(json.dumps(tiny.read_config(files.TINY_GLM) | changes))
    model, adapter = folder / "model", folder / "run/final"
    product.run("init --config", config, "--output-dir", model)
    product.run("train --max-steps 1 --model", model, "--dataset", files.CONVERSATIONS, "--output-dir", adapter.parent)

    program, *words = product.command()
    gloam = [str(Path(shutil.which(program)).absolute()), *words]
    (folder / "bin").mkdir()
    for name, command in dict(gloam=gloam, python=[sys.executable]).items():
        (folder / "bin" / name).write_text(f'#!/bin/sh\nexec {shlex.join(command)} "$@"\n')
        (folder / "bin" / name).chmod(0o755)
    return os.environ | {
        "MODEL": str(model),
        "ADAPTER": str(adapter),
        "PATH": os.pathsep.join([str(folder / "bin"), os.environ["PATH"]]),
        "PYTHONPATH": os.pathsep.join(filter(None, [str(files.REPO / "python"), os.environ.get("PYTHONPATH")])),
        "HF_HUB_OFFLINE": "1",
        "PIP_NO_INDEX": "1",
    }


def test_option_reference_is_current():
    written = (files.REPO / "docs/options.md").read_text()
    assert written == REFERENCE["page"]() + "\n", "run scripts/option_reference.py > docs/options.md"


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_resolve(page):
    broken = []
    for link in re.findall(r"\]\(([^)\s]+)\)", re.sub(r"`[^`\n]*`", "", without_fences(page))):
        if re.match(r"[a-z]+:", link):
            continue
        path, _, anchor = unquote(link).partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and target.suffix == ".md" and anchor not in anchors(target)):
            broken.append(link)
    assert not broken


def test_readme_lists_every_page():
    readme = (files.REPO / "README.md").read_text()
    assert not [name_of(page) for page in PAGES[1:] if f"({name_of(page)})" not in readme]


def test_unreal_commands_and_options_are_found():
    code = 'srun gloam train --no-shuffle --system "--x" \\\n  --lr 1 | tee --append log  # --y\nbuild/gloam merge'
    assert unreal_words(code) == ["gloam train --lr", "gloam merge"]


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_commands_have_only_real_options(page):
    blocks = [(code, language == "sh") for language, code in FENCE.findall(page.read_text())]
    blocks.append(("\n".join(re.findall(r"^    .*", without_fences(page), re.MULTILINE)), False))
    assert not [word for code, is_shell in blocks for word in unreal_words(code, is_shell)]


def test_example_scripts_have_only_real_options():
    scripts = list(files.REPO.glob("examples/*/*.sbatch"))
    assert scripts
    for script in scripts:
        subprocess.run(["bash", "-n", script], check=True)
        assert not unreal_words(script.read_text())


@pytest.mark.parametrize("page", [page for page in GUIDES if runnable_blocks(page)], ids=name_of)
def test_commands_run(tmp_path, shell, page):
    shutil.copytree(files.REPO / "examples", tmp_path / "examples")
    for name, rows in DATA.items():
        tiny.write_dataset(rows, tmp_path / name)
    for code in runnable_blocks(page):
        result = subprocess.run(
            ["bash", "-e", "-o", "pipefail", "-c", code],
            cwd=tmp_path,
            env=shell,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=product.TIMEOUT,
            check=False,
        )
        assert result.returncode == 0, f"{code}\nexit {result.returncode}\n{result.stderr[-2000:]}"
