"""The rewards that need no code. Each compares an answer, without its reasoning, with the row's reference."""

import dataclasses
import re
from collections.abc import Callable
from decimal import Decimal

from gloam_worker import strict_json
from gloam_worker.answers import count_matches, split_reasoning
from gloam_worker.conversation import ToolCall
from gloam_worker.errors import WorkerError, located
from gloam_worker.rewards.groups import Group
from gloam_worker.spelling import plain
from gloam_worker.tools import parse_calls

_REFERENCE_COLUMNS = ("ground_truth", "answer", "answers", "solution")
_MARKED = re.compile(
    r"<answer>((?:(?!<answer>).)*?)</answer>"
    r"|\\boxed\{((?:[^{}]|\{(?:[^{}]|\{[^{}]*\})*\})*)\}"
    r"|####([^\n]*)\Z",  # On any earlier line it is a heading in Markdown.
    re.DOTALL,
)
_NUMBER = re.compile(
    r"((?<![\w)])-)?\$?"  # After a term, a minus is a subtraction or a hyphen.
    r"((?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?(?:[eE][-+]?\d{1,3})?|(?<![\w.])\.\d+)"
    r"(?:/(0*[1-9]\d*))?"
)
_LATEX_FRACTION = re.compile(r"\\[dt]?frac\{(-?\d+)\}\{(\d+)\}")
_LATEX_DRESSING = re.compile(r"\\text\b|\\(?=[$%])|\\[,!]|\^\\circ|\{(?=,\})|(?<=,)\}")
_FORMULA = re.compile(r"\\[a-zA-Z]|[\^√π]")


def exact_match(group: Group) -> list[float]:
    accepted = {_marked(text) or text for text in _accepted_texts(group)}
    return [float((_marked(text) or text) in accepted) for text in _answer_texts(group)]


def numeric_answer(group: Group) -> list[float]:
    accepted = []
    for text in _accepted_texts(group):
        if (number := _final_number(text)) is None or _FORMULA.search(_without_latex(_marked(text) or text)):
            raise WorkerError(
                f"the reference {text[-80:]!r} gives no plain number; mend it, or use a reward of your own"
            )
        accepted.append(number)
    # The last number of a cut answer is just where the limit fell, and may be half of one.
    results = [
        text if stopped else (text + "\n" if _marked(text + "\n") else "")  # A line that #### opens is not closed.
        for text, stopped in zip(_answer_texts(group), group.stopped, strict=True)
    ]
    return [float(_final_number(text) in accepted) for text in results]


def tool_call(group: Group) -> list[float]:
    if not isinstance(group.prompt, list):
        raise WorkerError("tool calls are read in conversations, and this row is none")
    expected = _expected_calls(group)
    reader = dataclasses.replace(group.reader, expected=expected)
    if reader.misses_calls:
        raise WorkerError("gloam cannot read tool calls as this chat template writes them; use a reward of your own")
    made = [message.calls for message in dataclasses.replace(group, reader=reader).messages()]
    return [
        count_matches(calls, expected) / max(len(calls), len(expected)) if calls or expected else 1.0 for calls in made
    ]


SHIPPED: dict[str, Callable[[Group], list[float]]] = {
    reward.__name__: reward for reward in (exact_match, numeric_answer, tool_call)
}


def _reference(group: Group, names: tuple[str, ...]) -> object:
    columns = {plain(name): value for name, value in group.columns.items()}
    if isinstance(nested := columns.get("reward_model"), dict):  # As verl has it.
        columns = nested | columns
    for value in (*map(columns.get, names), group.reference):
        if value is not None and str(value).strip():
            return value
    raise WorkerError(
        f"the row has nothing to compare with. It needs a last turn of the assistant, or one of the columns "
        f"{', '.join(names)}, and has {', '.join(group.columns) or 'none'}"
    )


def _accepted_texts(group: Group) -> list[str]:
    reference = _reference(group, _REFERENCE_COLUMNS)
    values = reference if isinstance(reference, list) else [reference]
    if not values or not all(isinstance(each, str | int | float) and str(each).strip() for each in values):
        raise WorkerError(f"the reference is {reference!r:.80}, but must be a text, a number or a list of those")
    return [split_reasoning(str(each), is_open=False)[1].strip() for each in values]


def _answer_texts(group: Group) -> list[str]:
    return [message.content.strip() for message in group.messages()]


def _expected_calls(group: Group) -> tuple[ToolCall, ...]:
    if group.reader.expected:
        return tuple(group.reader.expected)
    reference = _reference(group, ("tool_calls", *_REFERENCE_COLUMNS))
    if isinstance(reference, str) and reference.lstrip().startswith(("[", "{")):
        with located("the reference"):
            reference = strict_json.parse(reference)
    if isinstance(reference, list | dict):
        return parse_calls(reference)
    return group.reader.read(str(reference), is_open=False).calls


def _marked(text: str) -> str | None:
    """What the text last marks as its result."""
    if not (found := _MARKED.findall(text)):
        return None
    inner = "".join(found[-1]).strip()
    return _marked(inner) or inner


def _without_latex(text: str) -> str:
    fractions = _LATEX_FRACTION.sub(r"\1/\2", text.replace("\N{MINUS SIGN}", "-"))
    return _LATEX_DRESSING.sub("", fractions)


def _final_number(text: str) -> Decimal | None:
    """A marked result must be one number, so that a list of guesses earns nothing."""
    marked = _marked(text)
    result = _without_latex(marked or text)
    numbers = _NUMBER.findall(result)
    if not numbers or (marked and (len(numbers) > 1 or _FORMULA.search(result))):
        return None
    sign, digits, denominator = numbers[-1]
    number = Decimal(sign + digits.replace(",", ""))
    return number / Decimal(denominator) if denominator else number
