"""Finds the folder of a checkpoint or an adapter, fetching it from the Hugging Face hub if need be.

huggingface_hub is imported inside functions, so that other requests do not wait for it.
"""

import fnmatch
import glob
import json
from collections.abc import Generator, Iterable
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from gloam_worker import replies
from gloam_worker.errors import WorkerError, summarize
from gloam_worker.replies import Replies, Reply, counted

_TIMEOUT_SECONDS = 10
_WEIGHTS = "model.safetensors"
_WEIGHTS_INDEX = "model.safetensors.index.json"
_TEXT_FILES = (
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "merges.txt",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/*.jinja",
)
_ADAPTER_FILES = ("adapter_config.json", "adapter_model.safetensors")


@dataclass(frozen=True)
class FileSet:
    patterns: tuple[str, ...]  # What to download. A `*` does not reach into folders.
    required: tuple[str, ...]  # The first is the config.
    shards: tuple[str, ...] | None = None  # Of a checkpoint that has an index, those that are needed. Else all are.

    def includes(self, name: str) -> bool:
        folder = PurePosixPath(name).parent
        return any(
            fnmatch.fnmatchcase(name, pattern) and folder == PurePosixPath(pattern).parent for pattern in self.patterns
        )

    def missing_from(self, folder: Path) -> list[str]:
        names = set(self.required)
        if _WEIGHTS in names and (folder / _WEIGHTS_INDEX).is_file():
            names.remove(_WEIGHTS)
            names.update(_all_shards(folder) if self.shards is None else self.shards)
        return sorted(name for name in names if not (folder / name).is_file())


def _all_shards(folder: Path) -> set[str]:
    return set(json.loads((folder / _WEIGHTS_INDEX).read_bytes())["weight_map"].values())


MODEL = FileSet((*_TEXT_FILES, "*.safetensors", _WEIGHTS_INDEX), required=("config.json", _WEIGHTS))
MODEL_WITHOUT_WEIGHTS = FileSet(_TEXT_FILES, required=("config.json",))
ADAPTER = FileSet(_ADAPTER_FILES, required=_ADAPTER_FILES)
ADAPTER_WITHOUT_WEIGHTS = FileSet(_ADAPTER_FILES[:1], required=_ADAPTER_FILES[:1])


def model_with_shards(shards: Iterable[object]) -> FileSet:
    """A checkpoint with its index and just these shards. One that is a single file comes whole."""
    names = tuple(map(str, shards))
    return FileSet((*_TEXT_FILES, _WEIGHTS, _WEIGHTS_INDEX, *map(glob.escape, names)), MODEL.required, names)


class _HubUnavailableError(Exception):
    """The hub cannot supply a repository, though the cache still may. The message says why."""


def resolve(name: str, files: FileSet, revision: str | None) -> Replies:
    """With no `revision`, the newest. The machines of one run all ask for the commit that the first of them got."""
    folder = Path(name) if name and Path(name).is_dir() else (yield from _fetch(name, files, revision))
    yield replies.result(folder=str(folder))


def _fetch(repo: str, files: FileSet, revision: str | None) -> Generator[Reply, None, Path]:
    from huggingface_hub import constants
    from huggingface_hub.errors import HFValidationError
    from huggingface_hub.utils import validate_repo_id  # type: ignore[attr-defined]

    try:
        validate_repo_id(repo)
    except HFValidationError as error:
        raise WorkerError(f'"{repo}" is neither a folder nor a hub id of the form org/name') from error

    if constants.HF_HUB_OFFLINE:
        return _find_in_cache(repo, files, revision, reason="HF_HUB_OFFLINE is set")
    try:
        return (yield from _download(repo, files, revision))
    except _HubUnavailableError as error:
        folder = _find_in_cache(repo, files, revision, reason=str(error))
        yield replies.note(f"using the cached copy of {repo}, because {error}")
        return folder


def _download(repo: str, files: FileSet, revision: str | None) -> Generator[Reply, None, Path]:
    import httpx
    from huggingface_hub import model_info, snapshot_download, try_to_load_from_cache
    from huggingface_hub.errors import RepositoryNotFoundError

    try:
        info = model_info(repo, revision=revision, files_metadata=True, timeout=_TIMEOUT_SECONDS)
    except RepositoryNotFoundError as error:
        reason = "the hub does not show it (check the name, or run `hf auth login` if it is private)"
        raise _HubUnavailableError(reason) from error
    except (httpx.HTTPError, OSError) as error:
        raise _HubUnavailableError(f"the hub cannot be reached ({summarize(error)})") from error

    sizes = {file.rfilename: file.size or 0 for file in info.siblings or [] if files.includes(file.rfilename)}
    if files.required[0] not in sizes:
        raise WorkerError(f"{repo} on the hub has no {files.required[0]}; is it the right kind of repository?")
    absent = [name for name in sizes if not isinstance(try_to_load_from_cache(repo, name, revision=info.sha), str)]
    if absent:
        megabytes = sum(sizes[name] for name in absent) / 1e6
        yield replies.note(f"downloading {counted(len(absent), 'file')} of {repo} ({megabytes:,.1f} MB)")
    try:
        folder = Path(snapshot_download(repo, revision=revision, allow_patterns=[glob.escape(name) for name in sizes]))
    except (httpx.HTTPError, OSError) as error:
        raise WorkerError(f"cannot download {repo}: {summarize(error)}") from error
    if missing := files.missing_from(folder):
        raise WorkerError(f"{repo} on the hub has no {missing[0]}; gloam reads weights from safetensors files only")
    return folder


def _find_in_cache(repo: str, files: FileSet, revision: str | None, reason: str) -> Path:
    from huggingface_hub import try_to_load_from_cache

    config = try_to_load_from_cache(repo, files.required[0], revision=revision)
    if not isinstance(config, str):
        raise WorkerError(f"{repo} is neither a folder nor in the hub's cache, and {reason}")
    folder = Path(config).parent
    if missing := files.missing_from(folder):
        raise WorkerError(f"the cached copy of {repo} lacks {missing[0]}, and {reason}")
    return folder
