"""The rewards of a run: from the specs of --reward to each step's scores, or to the function and row at fault."""

import difflib
import math
import statistics
import time
from collections.abc import Sequence
from types import SimpleNamespace

from gloam_worker import replies
from gloam_worker.answers import UNREADABLE
from gloam_worker.errors import WorkerError, located
from gloam_worker.replies import Replies
from gloam_worker.rewards.functions import Failure, Outcome
from gloam_worker.rewards.groups import Group, keywords
from gloam_worker.rewards.process import RewardProcess
from gloam_worker.rewards.shipped import SHIPPED


class Rewards:
    def __init__(self) -> None:
        self._names: dict[str, str] = {}  # By spec.
        self._timeout = 0.0
        self._process: RewardProcess | None = None
        self._noted: set[str] = set()

    def begin(self, specs: list[str], timeout: float) -> list[str]:
        """Returns a name for each, no two of which are alike."""
        names = _names_of(specs)
        if self._process:
            self._process.end()
        own = [spec for spec in specs if spec not in SHIPPED]
        self._process = RewardProcess(own, timeout) if own else None
        self._names, self._timeout = names, timeout
        return list(names.values())

    def score(self, groups: Sequence[Group], step: int, max_steps: int) -> Replies:
        outcomes = {spec: _shipped(spec, groups) for spec in self._names if spec in SHIPPED}
        if self._process:
            outcomes |= self._call(self._process, groups, SimpleNamespace(global_step=step, max_steps=max_steps))
            yield from self._note_once(groups, list(outcomes.values()))
        yield replies.result(
            scores=[outcomes[spec].scores for spec in self._names],
            metrics=_mean_metrics([outcomes[spec] for spec in self._names]),
            questions=[group.question for group in groups],
            texts=[text for group in groups for text in group.texts_or_none()],
        )

    def _call(self, process: RewardProcess, groups: Sequence[Group], state: SimpleNamespace) -> dict[str, Outcome]:
        outcomes = {}
        given = keywords(groups, state)
        for specs in process.rounds():
            for spec, found in process.call(specs, given).items():
                if isinstance(found, Failure):
                    message = f"the reward {self._names[spec]} {found.problem}"
                    source = self._row_at_fault(process, spec, found, groups, given)
                    raise WorkerError(f"{source}: {message}" if source else message)
                outcomes[spec] = found
        return outcomes

    def _row_at_fault(
        self, process: RewardProcess, spec: str, failure: Failure, groups: Sequence[Group], given: dict[str, object]
    ) -> str | None:
        """Calls the function with one row at a time, and begins no call once another time-out has passed."""
        start, deadline = 0, time.monotonic() + self._timeout
        for group in groups:
            answers = range(start, start := start + len(group.answer_ids))
            if failure.answer in answers or (failure.symptom and len(groups) == 1):
                return group.source
            if failure.symptom and time.monotonic() < deadline:
                alone = {
                    name: value[answers.start : answers.stop] if isinstance(value, list) else value
                    for name, value in given.items()
                }
                again = process.call([spec], alone)[spec]
                if isinstance(again, Failure) and again.symptom == failure.symptom:
                    return group.source
        return None

    def _note_once(self, groups: Sequence[Group], outcomes: Sequence[Outcome]) -> Replies:
        columns = {column for outcome in outcomes for column in outcome.extra_columns}
        notes = {f'a reward gives log_extra the column "{column}", which gloam does not record' for column in columns}
        if any(group.reader.misses_calls for group in groups):
            notes.add(UNREADABLE)
        yield from map(replies.note, sorted(notes - self._noted))
        self._noted |= notes


def _names_of(specs: list[str]) -> dict[str, str]:
    for spec in specs:
        file, _, function = spec.rpartition(":")
        if specs.count(spec) > 1:
            raise WorkerError(f"--reward {spec} is given twice")
        if not (spec in SHIPPED or (file.endswith(".py") and function)):
            hint = "".join(f". Did you mean {near}?" for near in difflib.get_close_matches(spec, SHIPPED, 1))
            raise WorkerError(f"--reward {spec} must be FILE.py:FUNCTION, or one of {', '.join(SHIPPED)}{hint}")
    short = [spec.rpartition(":")[2] for spec in specs]
    return {spec: name if short.count(name) == 1 else spec for spec, name in zip(specs, short, strict=True)}


def _shipped(name: str, groups: Sequence[Group]) -> Outcome:
    outcome = Outcome()
    for group in groups:
        with located(f"{group.source}: the reward {name}"):
            outcome.scores += SHIPPED[name](group)
    return outcome


def _mean_metrics(outcomes: Sequence[Outcome]) -> dict[str, float]:
    """NaN, such as the mean of nothing, counts as no value: JSON cannot hold it, and it is no reason to end a run."""
    logged: dict[str, list[float]] = {}
    for outcome in outcomes:
        for name, values in outcome.metrics.items():
            logged.setdefault(name, []).extend(filter(math.isfinite, values))
    return {name: statistics.fmean(values) for name, values in logged.items() if values}
