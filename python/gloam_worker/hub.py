"""Finds the folder of a checkpoint or an adapter, fetching it from the Hugging Face hub if need be.

huggingface_hub turns to its cache by itself when the hub cannot be reached. It is imported inside functions, so that
other requests do not wait for it.
"""

import fnmatch
import glob
import json
from collections.abc import Generator, Iterable
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

from gloam_worker import replies
from gloam_worker.errors import WorkerError, summarize
from gloam_worker.replies import Replies, Reply, counted

_WEIGHTS = "model.safetensors"
_WEIGHTS_INDEX = "model.safetensors.index.json"
# Configs, tokenizers, templates, and the code that an `auto_map` names, which an export carries and gloam never runs.
_TEXT_FILES = ("*.json", "*.jinja", "*.txt", "*.model", "*.tiktoken", "*.py", "additional_chat_templates/*.jinja")
# To do without one of these would change the tokens.
_TOKENIZER_FILES = (
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "chat_template.jinja",
    "additional_chat_templates/*.jinja",
)


class Snapshot:
    """One commit of a repository, as a folder in the hub's cache that has the files named `first`."""

    def __init__(self, repo: str, repo_type: str, revision: str | None, first: list[str]) -> None:
        from huggingface_hub import get_cached_repo_tree
        from huggingface_hub.errors import CachedRepoTreeNotFoundError

        self._repo, self._type = repo, repo_type
        self.folder = self._download(first, revision)
        try:
            listing = get_cached_repo_tree(repo, repo_type=repo_type, revision=self.folder.name)
            self.sizes = {file.path: file.size for file in listing}
        except CachedRepoTreeNotFoundError:  # Offline, and the cache was filled file by file.
            self.sizes = {str(file.relative_to(self.folder)): 0 for file in self.folder.rglob("*") if file.is_file()}

    def fetch(self, names: Iterable[str]) -> Replies:
        if absent := [name for name in names if not (self.folder / name).is_file()]:
            if not _is_offline():
                megabytes = sum(self.sizes[name] for name in absent) / 1e6
                yield replies.note(f"downloading {counted(len(absent), 'file')} of {self._repo} ({megabytes:,.1f} MB)")
            self._download(absent, self.folder.name, lacking=f"the cached copy of {self._repo} lacks {absent[0]}")

    def _download(self, names: list[str], revision: str | None, lacking: str = "") -> Path:
        from huggingface_hub import errors, get_session, snapshot_download
        from huggingface_hub.utils import httpx  # type: ignore[attr-defined]  # Whichever one this release uses.

        repo = self._repo
        if _limit_wait not in (hooks := get_session().event_hooks["request"]):
            hooks.append(_limit_wait)
        try:
            wanted = [glob.escape(name) for name in names]
            folder = snapshot_download(
                repo, repo_type=self._type, revision=revision, allow_patterns=wanted, local_files_only=_is_offline()
            )
        except errors.HFValidationError as error:
            raise WorkerError(f'"{repo}" is neither a folder nor a hub id of the form org/name') from error
        except errors.GatedRepoError as error:
            raise WorkerError(
                f"{repo} is gated. Ask for access on its page on the hub, and once you have it, run `hf auth login` or "
                "set HF_TOKEN"
            ) from error
        except (httpx.HTTPError, OSError) as error:
            if isinstance(error, errors.RepositoryNotFoundError):
                reason = "the hub does not show it (check the name, or run `hf auth login` if it is private)"
            elif _is_offline():
                reason = "HF_HUB_OFFLINE is set"
            else:
                reason = f"it cannot be downloaded ({summarize(error.__cause__ or error)})"
            absent = lacking or f"{repo} is neither a folder nor in the hub's cache"
            raise WorkerError(f"{absent}, and {reason}") from error
        return Path(folder)


def _is_offline() -> bool:
    from huggingface_hub import is_offline_mode

    return is_offline_mode()


def _limit_wait(request: Any) -> None:
    """The library sets no limit on asking for a commit, so a hub that does not answer would hold the run for ever."""
    from huggingface_hub.constants import HF_HUB_ETAG_TIMEOUT

    limits = request.extensions["timeout"]
    request.extensions["timeout"] = {phase: seconds or HF_HUB_ETAG_TIMEOUT for phase, seconds in limits.items()}


def _matches(name: str, patterns: Iterable[str]) -> bool:
    """A `*` does not reach into folders."""
    folder = PurePosixPath(name).parent
    return any(fnmatch.fnmatchcase(name, each) and folder == PurePosixPath(each).parent for each in patterns)


@dataclass(frozen=True)
class FileSet:
    required: tuple[str, ...]  # The first is the config.
    weights: tuple[str, ...] = ()  # Patterns.
    shards: tuple[str, ...] | None = None  # Of a checkpoint that has an index, those that are needed. Else all are.

    def missing_from(self, folder: Path) -> list[str]:
        names = set(self.required)
        if _WEIGHTS in names and (folder / _WEIGHTS_INDEX).is_file():
            names.remove(_WEIGHTS)
            names.update(_all_shards(folder) if self.shards is None else self.shards)
        return sorted(name for name in names if not (folder / name).is_file())


def _all_shards(folder: Path) -> set[str]:
    return set(json.loads((folder / _WEIGHTS_INDEX).read_bytes())["weight_map"].values())


MODEL = FileSet(("config.json", _WEIGHTS), ("*.safetensors", _WEIGHTS_INDEX))
MODEL_WITHOUT_WEIGHTS = FileSet(("config.json",))
ADAPTER = FileSet(("adapter_config.json", "adapter_model.safetensors"), ("adapter_model.safetensors",))
ADAPTER_WITHOUT_WEIGHTS = FileSet(("adapter_config.json",))


def model_with_shards(shards: Iterable[object]) -> FileSet:
    """A checkpoint with its index and just these shards. One that is a single file comes whole."""
    names = tuple(map(str, shards))
    return FileSet(MODEL.required, (_WEIGHTS, _WEIGHTS_INDEX, *map(glob.escape, names)), names)


def resolve(name: str, files: FileSet, revision: str | None) -> Replies:
    """With no `revision`, the newest. The machines of one run all ask for the commit that the first of them got."""
    folder = Path(name) if name and Path(name).is_dir() else (yield from _fetch(name, files, revision))
    yield replies.result(folder=str(folder))


def _fetch(repo: str, files: FileSet, revision: str | None) -> Generator[Reply, None, Path]:
    config = files.required[0]
    snapshot = Snapshot(repo, "model", revision, first=[config])
    if config not in snapshot.sizes:
        raise WorkerError(f"{repo} has no {config}; is it the right kind of repository?")
    yield from snapshot.fetch(name for name in snapshot.sizes if _matches(name, (*_TOKENIZER_FILES, *files.weights)))
    if missing := files.missing_from(snapshot.folder):
        raise WorkerError(f"{repo} lacks {missing[0]}; gloam reads weights from safetensors files only")
    try:
        texts = (name for name in snapshot.sizes if _matches(name, _TEXT_FILES) and not name.endswith(".index.json"))
        yield from snapshot.fetch(texts)
    except WorkerError as error:  # transformers caches only the files that it reads, and those are enough to train.
        yield replies.note(f"{error}. gloam does not read that file, but an export cannot carry it.")
    return snapshot.folder
