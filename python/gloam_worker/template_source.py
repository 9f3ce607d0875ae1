"""What a template's source says: its variables, and its typos."""

import difflib
import functools
from dataclasses import dataclass

import jinja2
import jinja2.meta
from jinja2 import nodes

from gloam_worker.errors import SetupError
from gloam_worker.limits import bounded
from gloam_worker.tokenizer import template_environment

# Without these a template is wrong even where it renders.
_VITAL_NAMES = ("messages", "add_generation_prompt")
_USUAL_NAMES = (
    *_VITAL_NAMES,
    *("tools", "bos_token", "eos_token", "pad_token", "enable_thinking", "message", "role", "content", "name"),
    *("reasoning_content", "tool_calls", "tool_call", "tool_call_id", "function", "arguments"),
    *("system", "user", "assistant", "tool"),
)


@dataclass(frozen=True)
class Source:
    variables: frozenset[str]
    typo: str  # A sentence on a likely one, or nothing. Jinja prints a misspelled name as nothing, with no error.


@functools.lru_cache(maxsize=8)
def read_source(text: str, name: str) -> Source:
    """`name` is the template's, for errors."""
    environment = template_environment()
    try:
        with bounded(name):  # Jinja works out constants as it goes.
            tree = environment.parse(text)
            variables = frozenset(jinja2.meta.find_undeclared_variables(tree))
    except jinja2.TemplateSyntaxError as error:
        raise SetupError(f"{name} has a mistake in line {error.lineno}: {error.message}") from error

    words = [(node.lineno, node.name) for node in tree.find_all(nodes.Name) if node.name in variables]
    words += [(node.lineno, node.attr) for node in tree.find_all(nodes.Getattr)]
    words += [(node.lineno, node.value) for node in tree.find_all(nodes.Const) if isinstance(node.value, str)]
    typos = [
        (f'line {line} has "{word}", perhaps for "{meant}"', meant)
        for line, word in sorted(set(words))
        if word.isidentifier() and word not in _USUAL_NAMES
        for meant in difflib.get_close_matches(word, _USUAL_NAMES, n=1, cutoff=0.82)
    ]
    for typo, meant in typos:
        if meant in _VITAL_NAMES and meant not in variables:
            raise SetupError(f"{name} has a mistake: {typo}")
    return Source(variables, typos[0][0] if typos else "")
