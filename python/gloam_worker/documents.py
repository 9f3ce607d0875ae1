"""Tells whether a folder or a glob is a set of documents, one a file, and which of its files those are."""

import collections
import contextlib
import itertools
import re
from pathlib import Path, PurePosixPath

from gloam_worker import files, mixing, replies, splits
from gloam_worker.errors import WorkerError
from gloam_worker.files import document
from gloam_worker.layouts import Layouts
from gloam_worker.mixing import some_of
from gloam_worker.notes import Notes
from gloam_worker.replies import Replies, counted

EVERY_FILE = "files"  # As in FOLDER:files.
MOST_TXT_FILES = 50_000  # Otherwise each has a token store, and a process can map only about 65,000.

_SOURCE = re.compile(
    r"\.(md|markdown|mdx|rst|adoc|org|tex|bib|html?|xhtml|xml|css|scss|ya?ml|toml|ini|cfg|cmake|proto|sql|"
    r"py|pyi|pyx|c|h|cc|hh|cpp|hpp|cxx|cu|cuh|rs|go|zig|java|kt|scala|cs|swift|m|mm|dart|[cm]?js|jsx|ts|tsx|vue|svelte|"
    r"rb|php|pl|lua|r|jl|hs|ml|exs?|erl|clj|lisp|el|lean|f|f90|v|sv|vhdl?|sol|asm|s|sh|bash|zsh|ps1|bat)"
)
_MANIFEST = re.compile(r"(.*/)?(package(-lock)?|[jt]sconfig[^/]*|composer|deno|vcpkg|CMakePresets)\.json")
_FIXTURE = re.compile(r"(^|/)(tests|testdata|fixtures)/")
_TRAINING = re.compile(r"(?<![^-_./ \d])train(ing)?[-_./ \d]")  # As the datasets library finds that split.
_TRAINING_ALONE = re.compile(r"(^|/)train(ing)?(/|\.txt)")
_HELD_OUT_FOLDERS = ("test", "val", "valid", "validation", "dev", "eval")


def of_folder(request: splits.Request, names: list[str]) -> Replies:
    """The folder's documents, or else the files of a split."""
    source, names = request.source, sorted(names, key=lambda name: name.split("/"))
    hint = f"{source}:{EVERY_FILE} reads every text file in it as a document"
    if request.choice == EVERY_FILE:
        yield from _take(source, Path(source), names)
        return
    code = [name for name in names if _is_source(name) and not mixing.is_paperwork(name)]
    data = [name for name in splits.data_files(names) if not _belongs_to_code(name)]
    if not request.choice and _is_documents(Path(source), code, data):
        _refuse_leak(request, names, hint)
        wanted = {name for name in names if _is_source(name) or _is_txt(name)}
        if others := [name for name in names if name not in wanted and not document.why_no_text(f"{source}/{name}")]:
            yield replies.note(f"{source}: left out {counted(len(others), 'other file')} ({some_of(others)}). {hint}.")
        left_out = set(others)
        yield from _take(source, Path(source), [name for name in names if name not in left_out])
        return
    try:
        chosen = yield from splits.choose(request, Path(source), names)
    except WorkerError as error:
        if code or not data:
            raise WorkerError(f"{str(error).removesuffix('.')}. {hint}") from error
        raise
    if code and not request.choice:
        _refuse_settings(source, chosen, code, hint)
        if len(code) > len(data):
            yield replies.note(f"{source} also has {counted(len(code), 'source or text file')}. {hint}.")
    paths = [str(Path(source, name)) for name in chosen]
    yield replies.result(files=paths, documents=True) if _are_too_many(paths) else replies.result(files=paths)


def of_matches(source: str, paths: list[str]) -> Replies:
    """For a glob or a single file. The result is empty if these are data files that belong together."""
    code = list(filter(_is_source, paths))
    is_beside_data = len(code) < len(paths) and all(map(mixing.is_paperwork, code))
    if is_beside_data or all(map(_holds_rows, code)):
        if len(paths) > 1:
            mixing.refuse_mixture(source, paths)
        yield replies.result(files=paths, documents=True) if _are_too_many(paths) else replies.result()
        return
    others = [path for path in paths if not _is_source(path) and not _is_txt(path)]
    if rows := [path for path in others if files.stem_and_suffix(path)[1] in files.SUFFIXES or _holds_rows(path)]:
        raise WorkerError(
            f"{source} would mix documents ({some_of(code)}) with files of rows ({some_of(rows)}). Narrow the glob, "
            f"give each kind its own --dataset, or write FOLDER:{EVERY_FILE} to read every text file as a document"
        )
    texts = [path for path in paths if _is_txt(path) and not _belongs_to_code(path)]
    if any(map(_TRAINING_ALONE.search, texts)):
        mixing.refuse_mixture(source, texts)
    yield from _take(source, Path(), paths)


def _is_source(name: str) -> bool:
    return bool(_SOURCE.fullmatch(files.stem_and_suffix(name)[1])) or PurePosixPath(name).name == "CMakeLists.txt"


def _is_txt(name: str) -> bool:
    return files.stem_and_suffix(name)[1] == ".txt"


def _belongs_to_code(name: str) -> bool:
    """For a name with the suffix of a data file."""
    return _is_source(name) or mixing.is_paperwork(name) or bool(_MANIFEST.fullmatch(name))


def _are_too_many(names: list[str]) -> bool:
    return len(names) > MOST_TXT_FILES and all(map(_is_txt, names))


def _is_documents(folder: Path, code: list[str], data: list[str]) -> bool:
    """A folder with a training split, by its card or its names, is a dataset however much lies beside that."""
    texts, rows = list(filter(_is_txt, data)), list(itertools.filterfalse(_is_txt, data))
    if _are_too_many(texts):  # Among so many titles, some have the word by chance.
        has_split = any(map(_TRAINING_ALONE.search, texts)) or any(map(_TRAINING.search, rows))
    elif not rows and len(code) > len(texts):
        has_split = any(map(_TRAINING.search, texts))
    else:
        return False
    return not has_split and not (data and splits.has_configs(folder))


def _refuse_leak(request: splits.Request, names: list[str], hint: str) -> None:
    """Documents have no splits. Code has its tests, so a folder of that name counts only beside one called train."""
    source = request.source
    if "train" not in request.defaults:
        raise WorkerError(
            f"{source} is a folder of documents that is trained on, and has no split to evaluate on. Use "
            "--eval-share, or another folder"
        )
    folders = {name.partition("/")[0] for name in names if "/" in name}
    if "train" in folders and (held_out := sorted(folders.intersection(_HELD_OUT_FOLDERS))):
        raise WorkerError(
            f"{source} would mix held-out documents ({some_of(held_out)}) with train. Name one folder, such as "
            f"{Path(source, 'train')}; {hint}"
        )


def _refuse_settings(source: str, chosen: list[str], code: list[str], hint: str) -> None:
    """Refuses a split that is made of a code repository's settings, or of what its tests read."""
    settings = list(filter(_belongs_to_code, chosen))
    may_be_settings = len(code) >= len(chosen) and all(name.endswith(".json") for name in chosen)
    if may_be_settings and not any(_TRAINING.search(name) or _holds_rows(f"{source}/{name}") for name in chosen):
        settings = chosen
    if len(code) >= len(chosen) and all(map(_FIXTURE.search, chosen)):
        settings = chosen
    if settings:
        raise WorkerError(
            f"{source} has source or text files ({some_of(code, 3)}), and would give {some_of(settings)} as data. "
            f"Name the data files that you mean; or {hint}"
        )


def _holds_rows(path: str) -> bool:
    """Whether it opens with a row that gloam knows, or with two objects, whose keys --columns may rename."""
    is_header = Layouts({}).is_header
    with contextlib.suppress(WorkerError):
        rows = itertools.islice(files.read_rows(path, is_header, Notes()), 2) if Path(path).is_file() else ()
        objects = [value for _, value in rows if isinstance(value, dict)]
        return len(objects) > 1 or any(map(is_header, objects))
    return False


def _take(source: str, folder: Path, names: list[str]) -> Replies:
    by_fault = collections.defaultdict(list)
    for name in names:
        by_fault[document.why_no_text(str(folder / name))].append(name)
    taken = by_fault.pop(None, [])
    faults = ", ".join(f"{counted(len(each), fault)} ({some_of(each, 3)})" for fault, each in by_fault.items() if fault)
    if not taken:
        raise WorkerError(f"{source} has no text" + (f", only {faults}" if faults else ""))
    left_out = f" Left out: {faults}." if faults else ""
    yield replies.note(f"{source} is {counted(len(taken), 'document')}: {some_of(taken)}.{left_out}")
    yield replies.result(files=[str(folder / name) for name in taken], documents=True)
