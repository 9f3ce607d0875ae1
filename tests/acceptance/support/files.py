"""The files that the tests do not make themselves, and a record of what a folder holds."""

import os
import shutil
from pathlib import Path

import pytest

REPO = Path(__file__).parents[3]
TINY_GLM = REPO / "examples/tiny-glm"
CONVERSATIONS = REPO / "examples/conversations.jsonl"
RELEASED = REPO / "tests/acceptance/released"
PUBLISHED = REPO.parent / "shared/published"


def published(name: str) -> Path:
    """A config or template of a published checkpoint. These are not ours to ship, so a test skips without them."""
    if not PUBLISHED.is_dir():
        pytest.skip(f"the published configs and templates are not in {PUBLISHED}")
    return PUBLISHED / name


def add_example_tokenizer(folder: Path) -> Path:
    """Copies every file of the example GLM but its config."""
    return shutil.copytree(TINY_GLM, folder, ignore=shutil.ignore_patterns("config.json"), dirs_exist_ok=True)


def contents(folder: Path) -> dict[str, bytes]:
    return {str(file.relative_to(folder)): file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def edit_unnoticed(file, old: str, new: str) -> None:
    """Keeps the file's size and time, as a copy that preserves times may."""
    before = file.stat()
    file.write_text(file.read_text(encoding="utf-8").replace(old, new), encoding="utf-8")
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert file.stat().st_size == before.st_size
