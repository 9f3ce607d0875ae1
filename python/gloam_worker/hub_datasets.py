"""Finds the files of a dataset on the Hugging Face hub: `org/name`, `org/name:SPLIT` or `org/name:SUBSET/SPLIT`.

Only data files and the card are fetched. A dataset's loading script is never run.
"""

import fnmatch
import glob
import json
import re
import urllib.parse
from collections.abc import Generator
from pathlib import Path
from typing import Any, TypeAlias

from gloam_worker import replies
from gloam_worker.errors import WorkerError, summarize
from gloam_worker.replies import Replies, Reply, counted

_TIMEOUT_SECONDS = 10
_DATA_FILE = re.compile(r"\.(jsonl|ndjson|json|csv|tsv|txt|parquet)(\.gz)?\Z", re.IGNORECASE)
_METADATA = {"dataset_info.json", "dataset_infos.json", "dataset_dict.json", "config.json", "requirements.txt"}
_SPLIT_WORDS = {
    "train": {"train", "training"},
    "validation": {"validation", "valid", "val", "dev"},
    "test": {"test", "testing", "eval", "evaluation"},
}

Splits: TypeAlias = dict[str, list[str]]


def resolve(source: str) -> Replies:
    import httpx
    from huggingface_hub import cached_assets_path, constants
    from huggingface_hub.errors import RepositoryNotFoundError

    # The hub's cache cannot tell a whole split from an interrupted download, so whole ones are recorded.
    record = cached_assets_path("gloam", "datasets") / f"{urllib.parse.quote(source, safe='')}.json"
    reason = "HF_HUB_OFFLINE is set"
    if not constants.HF_HUB_OFFLINE:
        try:
            paths = yield from _download(source)
        except RepositoryNotFoundError:
            reason = "the hub does not show it (check the name, or run `hf auth login` if it is private)"
        except (httpx.HTTPError, OSError) as error:
            reason = f"the hub cannot supply it ({summarize(error)})"
        else:
            record.write_text(json.dumps(paths))
            yield replies.result(files=paths)
            return
    paths = json.loads(record.read_bytes() or b"[]") if record.is_file() else []
    if not paths or not all(Path(path).is_file() for path in paths):
        raise WorkerError(f"the dataset {source} is neither a file nor in the hub's cache, and {reason}")
    if not constants.HF_HUB_OFFLINE:
        yield replies.note(f"using the cached copy of {source}, because {reason}")
    yield replies.result(files=paths)


def _download(source: str) -> Generator[Reply, None, list[str]]:
    from huggingface_hub import dataset_info, snapshot_download, try_to_load_from_cache

    repo, _, choice = source.partition(":")
    subset, _, split = choice.rpartition("/")
    info = dataset_info(repo, files_metadata=True, timeout=_TIMEOUT_SECONDS)
    sizes = {file.rfilename: file.size or 0 for file in info.siblings or [] if _is_data(file.rfilename)}
    if not sizes:
        raise WorkerError(
            f"{repo} on the hub has no JSON, CSV, Parquet or text files, and gloam runs no loading script"
        )
    configs = info.card_data.get("configs") if info.card_data else None
    splits = _splits(_choose_subset(repo, configs or [{}], subset), sorted(sizes))
    if not (names := splits.get(split or "train")):
        found = [name for name, files in splits.items() if files] or ["none"]
        raise WorkerError(
            f'{repo} has no split "{split or "train"}", only {", ".join(found)}. Name one as {repo}:SPLIT, or as '
            f"{repo}:SUBSET/SPLIT"
        )
    cached = (try_to_load_from_cache(repo, name, revision=info.sha, repo_type="dataset") for name in names)
    if absent := [name for name, path in zip(names, cached, strict=True) if not isinstance(path, str)]:
        megabytes = sum(sizes[name] for name in absent) / 1e6
        yield replies.note(f"downloading {counted(len(absent), 'file')} of {repo} ({megabytes:,.1f} MB)")
    patterns = [glob.escape(name) for name in names]
    folder = Path(snapshot_download(repo, repo_type="dataset", revision=info.sha, allow_patterns=patterns))
    return [str(folder / name) for name in names]


def _is_data(name: str) -> bool:
    return bool(_DATA_FILE.search(name)) and Path(name).name not in _METADATA and "/." not in f"/{name}"


def _choose_subset(repo: str, configs: list[dict[str, Any]], subset: str) -> dict[str, Any]:
    """Among the `configs` of the dataset's card."""
    by_name = {str(config.get("config_name", "default")): config for config in configs}
    defaults = [name for name, config in by_name.items() if config.get("default") or len(by_name) == 1]
    if (name := subset or next(iter(defaults), "default")) not in by_name:
        raise WorkerError(f"{repo} has the subsets {', '.join(by_name):.300}. Name one as {repo}:SUBSET/SPLIT")
    return by_name[name]


def _splits(config: dict[str, Any], names: list[str]) -> Splits:
    folder = f"{config['data_dir'].strip('/')}/" if config.get("data_dir") else ""
    declared = config.get("data_files")
    if declared is None:
        return _splits_by_name([name for name in names if name.startswith(folder)])
    splits: Splits = {}
    for entry in _listed(declared):
        split, patterns = (entry["split"], entry["path"]) if isinstance(entry, dict) else ("train", entry)
        matching = (name for name in names if any(_matches(name, folder + each) for each in _listed(patterns)))
        splits.setdefault(split, []).extend(matching)
    return splits


def _splits_by_name(names: list[str]) -> Splits:
    """Without a card, a word in a file's path names its split. If none has such a word, all are for training."""
    words = {name: set(re.split(r"[^a-z]+", name.lower())) for name in names}
    splits = {split: [name for name in names if words[name] & keys] for split, keys in _SPLIT_WORDS.items()}
    return splits if any(splits.values()) else {"train": names}


def _matches(name: str, pattern: str) -> bool:
    """Only `**` reaches into folders."""
    if "**" in pattern:
        return fnmatch.fnmatchcase(name, pattern.replace("**/", "*"))
    return name.count("/") == pattern.count("/") and fnmatch.fnmatchcase(name, pattern)


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
