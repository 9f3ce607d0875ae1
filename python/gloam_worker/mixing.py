"""Refuses files that, by their names, should not be read as one dataset, though a glob or a split has them all."""

import collections
import functools
import operator
import re
from pathlib import PurePosixPath

from gloam_worker import files
from gloam_worker.errors import WorkerError

_HELD_OUT = "test|testing|eval|evaluation|val|valid|validate|validation|dev|heldout|holdout|held out|hold out"
_HELD_OUT_WORD = re.compile(rf"\b({_HELD_OUT})(s|sets?|data|dataset|split)?\b")
_HELD_OUT_IN_CHINESE = re.compile("测试|測試|验证|驗證|评测")
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_PAPERWORK = re.compile(
    r"(read.?me|(mit.|apache.|bsd.|data.)?licen[cs]es?|copying|copyright|notice|authors|citation|change(s|log)|"
    r"requirements|(md5|sha\d*)sums?)([-._ ].*)?",
    re.IGNORECASE,
)
_TRAINING_SPLIT = re.compile(r"(?:^|/)(train\w*(?=-\d{5}-of-\d{5})|train_(?:sft|gen|prefs)\b)")
_SHARD_COUNT = re.compile(r"(?<=-\d{5})-of-\d{5}[^/]*$")
_COPY = re.compile(r"( - Copy| copy| ?\(\d+\))+$")


def refuse_mixture(source: str, names: list[str]) -> None:
    if paperwork := list(filter(is_paperwork, names)):
        raise refusal(source, f"would give {some_of(paperwork)} as data")
    if len(names) < 2:
        return
    if (held_out := _held_out(names)) and (rest := [name for name in names if name not in held_out]):
        raise refusal(source, f"would mix held-out data ({some_of(sorted(held_out))}) with {some_of(rest)}")
    splits = {found[-1]: name for name in names if (found := _TRAINING_SPLIT.findall(name))}
    if len(splits) > 1:
        raise refusal(source, f"would mix the splits of {some_of(list(splits.values()))}")
    copies = collections.defaultdict(list)
    stems = [_SHARD_COUNT.sub("", files.stem_and_suffix(name)[0]) for name in names]
    present = set(stems)
    for name, stem in zip(names, stems, strict=True):
        copies[original if (original := _COPY.sub("", stem)) in present else stem].append(name)
    if twice := next((each for each in copies.values() if len(each) > 1), None):
        raise refusal(source, f"has what seem to be the same rows in {some_of(twice)}")


def refusal(source: str, cause: str) -> WorkerError:
    return WorkerError(
        f"{source} {cause}. Name the files that you mean, with a narrower glob or by repeating the option, or "
        "rename them. (`hf download --repo-type dataset` fetches those of a dataset on the hub.)"
    )


def some_of(names: list[str], most: int = 10) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most:,} more" if len(names) > most else "")


def is_paperwork(name: str) -> bool:
    stem, suffix = files.stem_and_suffix(PurePosixPath(name).name)
    return suffix in (".txt", ".md", "") and bool(_PAPERWORK.fullmatch(stem))


def _held_out(names: list[str]) -> set[str]:
    """Those with such a word that not all have, or that have it in the place of another's "train"."""
    training = [name.lower().rpartition("train") for name in names if "train" in name.lower()]
    twins = {before + word + after for before, _, after in training for word in _HELD_OUT.split("|")}
    words = {name: " ".join(_WORD.findall(_HELD_OUT_IN_CHINESE.sub(" test ", name))).lower() for name in names}
    marks = {name: collections.Counter(match[1] for match in _HELD_OUT_WORD.finditer(words[name])) for name in names}
    common = functools.reduce(operator.and_, marks.values())  # Such as that of a folder above them.
    return {name for name in names if marks[name] - common or name.lower() in twins}
