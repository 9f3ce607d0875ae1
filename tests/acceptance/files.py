"""The files that the tests do not make themselves, and a record of what a folder holds."""

from pathlib import Path

import pytest

REPO = Path(__file__).parents[2]
TINY_GLM = REPO / "examples/tiny-glm"
CONVERSATIONS = REPO / "examples/conversations.jsonl"
PUBLISHED = REPO.parent / "shared/published"


def published(name: str) -> Path:
    """A config or template of a published checkpoint. These are not ours to ship, so a test skips without them."""
    if not PUBLISHED.is_dir():
        pytest.skip(f"the published configs and templates are not in {PUBLISHED}")
    return PUBLISHED / name


def contents(folder: Path) -> dict[str, bytes]:
    return {str(file.relative_to(folder)): file.read_bytes() for file in folder.rglob("*") if file.is_file()}
