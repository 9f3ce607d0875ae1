"""Imports a user's reward function and calls it. Only the reward process runs this."""

import collections
import difflib
import functools
import importlib.util
import inspect
import math
import sys
import traceback
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType
from typing import Any, SupportsFloat

from gloam_worker.errors import WorkerError, summarize
from gloam_worker.replies import counted


@dataclass
class Outcome:
    scores: list[float | None] = field(default_factory=list)
    metrics: dict[str, list[float]] = field(default_factory=lambda: collections.defaultdict(list))
    extra_columns: set[str] = field(default_factory=set)

    def log_metric(self, name: str, value: float) -> None:
        self.metrics[str(name)].append(float(value))

    def log_extra(self, column: str, values: object) -> None:
        self.extra_columns.add(str(column))


@dataclass(frozen=True)
class Failure:
    problem: str  # It follows the function's name in a sentence.
    symptom: str | None = None  # The same whichever rows are beside the one at fault. None if no row can be.
    answer: int | None = None  # The index of the one at fault, if that is known.


class _BadScoreError(Exception):
    def __init__(self, value: object, answer: int) -> None:
        problem = f"returned {value!r:.80} for an answer, but must return a finite number, or None for no score"
        self.failure = Failure(problem, answer=answer)


class Function:
    def __init__(self, spec: str) -> None:
        file, _, name = spec.rpartition(":")
        self._file = Path(file).expanduser().resolve()
        if not self._file.is_file():
            raise WorkerError(f"there is no file {self._file}")
        try:
            module = _import_file(self._file)
        except (Exception, SystemExit) as error:
            raise WorkerError(f"importing it raised {self._describe(error)}") from error
        if not callable(function := getattr(module, name, None)):
            raise WorkerError(f"{self._file.name} has no function {name}. {_suggest(module, name)}")
        self._function: Callable[..., Any] = function
        self._parameters = inspect.signature(function).parameters.values()
        while isinstance(function, functools.partial):
            function = function.func
        self.is_async = any(map(inspect.iscoroutinefunction, (function, type(function).__call__)))

    def call(self, keywords: dict[str, Any], finish: Callable[[Any], object]) -> Outcome | Failure:
        """`finish` runs a coroutine. A plain decorator can hide that a function is asynchronous."""
        outcome = Outcome()
        try:
            returned = self._start(keywords, outcome)
            outcome.scores = _scores(finish(returned) if inspect.iscoroutine(returned) else returned, keywords)
        except (Exception, SystemExit) as error:  # noqa: BLE001 - The worker reports it.
            return self._failure(error)
        return outcome

    async def call_async(self, keywords: dict[str, Any]) -> Outcome | Failure:
        outcome = Outcome()
        try:
            outcome.scores = _scores(await self._start(keywords, outcome), keywords)
        except (Exception, SystemExit) as error:  # noqa: BLE001 - The worker reports it.
            return self._failure(error)
        return outcome

    def _start(self, keywords: dict[str, Any], outcome: Outcome) -> Any:
        offered = keywords | {"log_metric": outcome.log_metric, "log_extra": outcome.log_extra}
        named = [each for each in self._parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]
        for parameter in named:
            if parameter.default is parameter.empty and parameter.name not in offered:
                raise WorkerError(
                    f"takes {parameter.name}, which is a column of no row of this step. It is offered "
                    f"{', '.join(offered)}. If only some rows have that column, give the parameter a default"
                )
        if any(each.kind is each.VAR_KEYWORD for each in self._parameters):
            return self._function(**offered)
        return self._function(**{each.name: offered[each.name] for each in named if each.name in offered})

    def _failure(self, error: BaseException) -> Failure:
        if isinstance(error, _BadScoreError):
            return error.failure
        if isinstance(error, WorkerError):
            return Failure(str(error))
        return Failure(f"raised {self._describe(error)}", f"{type(error).__name__}{self._place(error)}")

    def _describe(self, error: BaseException) -> str:
        return f"{type(error).__name__}{self._place(error)}: {summarize(error):.300}"

    def _place(self, error: BaseException) -> str:
        """The innermost line of the user's file. A `SyntaxError` has none, and names its own."""
        frames = [each for each in traceback.extract_tb(error.__traceback__) if each.filename == str(self._file)]
        return f" at {self._file.name}:{frames[-1].lineno} (`{frames[-1].line}`)" if frames else ""


def _import_file(file: Path) -> ModuleType:
    """Once, and as for a script: the files beside it can be imported, and its functions can be pickled."""
    name = file.stem
    while name in sys.modules or name in sys.stdlib_module_names:
        if getattr(sys.modules.get(name), "__file__", None) == str(file):
            return sys.modules[name]
        name += "_"
    spec = importlib.util.spec_from_file_location(name, file)
    if not (spec and spec.loader):
        raise ImportError(f"{file} is no Python file")
    sys.path.insert(0, str(file.parent))
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _suggest(module: ModuleType, name: str) -> str:
    public = {key: value for key, value in vars(module).items() if callable(value) and not key.startswith("_")}
    own = [key for key, value in public.items() if getattr(value, "__module__", None) == module.__name__]
    if near := difflib.get_close_matches(name, public):
        return f"Did you mean {' or '.join(near)}?"
    return f"It defines {', '.join(own) or 'none'}"


def _scores(returned: Any, keywords: dict[str, Any]) -> list[float | None]:
    wanted = len(keywords["completion_ids"])
    values = returned.tolist() if hasattr(returned, "tolist") else returned
    if isinstance(values, str | bytes | Mapping | set) or not isinstance(values, Iterable):
        raise WorkerError(f"returned {returned!r:.80}, but must return a list with a number or None for each answer")
    values = list(values)
    if len(values) != wanted:
        raise WorkerError(f"returned {counted(len(values), 'value')} for {counted(wanted, 'answer')}")
    return [_score(value, index) for index, value in enumerate(values)]


def _score(value: Any, answer: int) -> float | None:
    if value is None:
        return None
    number = value.tolist() if hasattr(value, "tolist") else value
    if not (isinstance(number, SupportsFloat) and math.isfinite(number)):
        raise _BadScoreError(value, answer)
    return float(number)
