"""Which files of a folder, or of a dataset on the hub, make up a split. The rules are those of the datasets library.

They are applied to a list of names, so that nothing is downloaded to choose, and a card can point nowhere else. A
loading script is never run. The library is imported inside functions, so that other requests do not wait for it.
"""

import json
import re
from collections.abc import Generator
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple, TypeAlias

from gloam_worker import files, hub, mixing, replies
from gloam_worker.errors import WorkerError, summarize
from gloam_worker.mixing import some_of
from gloam_worker.replies import Replies, Reply

_CARD = "README.md"
_BARE_CARD = ".huggingface.yaml"
_SAVED_SPLITS = "dataset_dict.json"  # `save_to_disk` lists the splits there, and gives each a folder.
_LEFT_BY_DATASETS = re.compile(r"state\.json|cache-\w+\.arrow")

Splits: TypeAlias = dict[str, list[str]]


class Request(NamedTuple):
    source: str  # A folder, or a hub id.
    choice: str  # SPLIT, SUBSET/SPLIT or nothing.
    defaults: list[str]  # With no split named, the first of these that there is.


def of_repository(request: Request) -> Replies:
    snapshot = hub.Snapshot(request.source, "dataset", None, first=[_CARD, _BARE_CARD, _SAVED_SPLITS])
    chosen = yield from choose(request, snapshot.folder, sorted(snapshot.sizes))
    yield from snapshot.fetch(chosen)
    yield replies.result(files=[str(snapshot.folder / name) for name in chosen])


def choose(request: Request, folder: Path, names: list[str]) -> Generator[Reply, None, list[str]]:
    """In the order of `names`. Of the folder's files, only the card is read."""
    source = request.source
    subset, _, split = request.choice.rpartition("/")
    if not (data := data_files(names)):
        raise WorkerError(f"{source} has no JSON, CSV, Parquet, Arrow or text files, and gloam runs no loading script")
    try:
        splits, listed = _splits(source, folder, subset, data)
    except WorkerError:
        raise
    except Exception as error:  # The card is anybody's YAML, and the library does not say how it may fail.
        raise WorkerError(f"cannot tell the splits of {source} from its card and names: {summarize(error)}") from error
    split = split or next((name for name in request.defaults if name in splits), request.defaults[0])
    if split not in splits:
        found = [f"{name} ({some_of(members, 3)})" for name, members in splits.items()]
        strays = sorted(set(data).difference(*splits.values()))
        raise WorkerError(
            f'{source} has no split "{split}", only {", ".join(found) or "empty ones"}'
            + (f", and no split has {some_of(strays)}" if strays else "")
            + f". Name a split, as in {source}:SPLIT, or the files that you mean"
        )
    chosen = _of_commonest_format(source, splits[split])
    mixing.refuse_mixture(source, [name for name in chosen if name not in listed])
    taken = set(chosen)
    others = sorted((name for name in names if name not in taken), key=set(data).__contains__, reverse=True)
    left_out = f" Left out: {some_of(others)}." if others else ""
    yield replies.note(f"{source}: the split {split} is {some_of(chosen)}.{left_out}")
    return chosen


def has_configs(folder: Path) -> bool:
    """Whether a card says what the splits are. It is not parsed, as the README of any code may lie there."""
    cards = (folder / name for name in (_CARD, _BARE_CARD))
    return any(card.is_file() and re.search(rb"(?m)^configs:", card.read_bytes()) for card in cards)


def data_files(names: list[str]) -> list[str]:
    from datasets.data_files import FILES_TO_IGNORE

    saved = {path.parent for path in map(PurePosixPath, names) if path.suffix == ".arrow"}

    def is_data(path: PurePosixPath) -> bool:
        hidden = path.name.startswith(".") or any(part.startswith((".", "__")) for part in path.parent.parts)
        is_record = path.name in FILES_TO_IGNORE or (path.parent in saved and _LEFT_BY_DATASETS.fullmatch(path.name))
        return files.stem_and_suffix(path.name)[1] in files.SUFFIXES and not hidden and not is_record

    return [name for name in names if is_data(PurePosixPath(name))]


def _splits(source: str, folder: Path, subset: str, names: list[str]) -> tuple[Splits, set[str]]:
    """The files of each split that has any, and those that the card names one by one."""
    from datasets.data_files import _get_data_files_patterns, sanitize_patterns
    from fsspec.utils import glob_translate

    config = _subset(source, folder, subset)
    base = PurePosixPath(config.get("data_dir") or "")

    def matches(*patterns: str) -> list[str]:
        expression = re.compile("|".join(glob_translate(str(base / pattern)) for pattern in patterns))
        return list(filter(expression.match, names))

    if config.get("data_files") is not None:
        patterns = sanitize_patterns(config["data_files"])
    elif (folder / _SAVED_SPLITS).is_file():
        patterns = {split: [f"{split}/*"] for split in json.loads((folder / _SAVED_SPLITS).read_bytes())["splits"]}
    else:
        patterns = _get_data_files_patterns(matches)  # Its public form would list the folder anew for each pattern.
    splits = {str(split): found for split, each in patterns.items() if (found := matches(*each))}
    return splits, {str(base / pattern) for each in patterns.values() for pattern in each}


def _subset(source: str, folder: Path, name: str) -> dict[str, Any]:
    """One of the `configs` of the dataset's card."""
    import yaml
    from datasets.utils.metadata import MetadataConfigs
    from huggingface_hub import DatasetCard, DatasetCardData

    card = DatasetCard.load(folder / _CARD).data.to_dict() if (folder / _CARD).is_file() else {}
    if (folder / _BARE_CARD).is_file():
        card |= yaml.safe_load((folder / _BARE_CARD).read_bytes()) or {}
    configs = MetadataConfigs.from_dataset_card_data(DatasetCardData(**card)) or MetadataConfigs(default={})
    by_name: dict[str, dict[str, Any]] = {str(key): config for key, config in configs.items()}
    if (name := name or str(configs.get_default_config_name())) not in by_name:
        raise WorkerError(f"{source} has the subsets {some_of(list(by_name), 30)}. Name one as {source}:SUBSET/SPLIT")
    return by_name[name]


def _of_commonest_format(source: str, names: list[str]) -> list[str]:
    from datasets.load import infer_module_for_data_files_list

    def format_of(*suffixes: str) -> str:
        return str(infer_module_for_data_files_list([f"data{suffix}" for suffix in suffixes])[0])

    suffixes = {name: files.stem_and_suffix(name)[1] for name in names}
    commonest = format_of(*suffixes.values())
    chosen = [name for name in names if format_of(suffixes[name]) == commonest]
    if commonest == "text" and len(chosen) < len(names):
        rows = [name for name in names if suffixes[name] != ".txt"]
        raise mixing.refusal(source, f"has text files ({some_of(chosen)}) beside files of rows ({some_of(rows)})")
    return chosen
