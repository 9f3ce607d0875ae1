"""What the saved files of a tuned model must say, so that it is prompted and stopped as it was taught.

The habits go into the chat template itself, as defaults that a caller's own variables override. So they reach every
program that reads the template.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from gloam_worker.conversation import Conversation, Message
from gloam_worker.manner import Manner
from gloam_worker.options import Options
from gloam_worker.prompt import THINKING_SWITCHES
from gloam_worker.template import ChatTemplate
from gloam_worker.tokenizer import Tokenizer
from gloam_worker.turn_ends import TurnEnds, learn_turn_ends
from gloam_worker.turns import transcribe

_QUESTION = Conversation((Message("user", "Go."),))
_START_OF_AFTER = "{# The prompt ends as in training. #}"


@dataclass(frozen=True)
class Habits:
    end_ids: list[int]
    defaults: dict[str, Any] = field(default_factory=dict)  # Of the template's variables.
    after: str = ""  # Jinja source to put after the template.
    drop_from: str = ""  # Where the template has this text, the rest is an earlier run's `after`, which is replaced.

    @property
    def before(self) -> str:
        return "".join(f"{{% set {name} = {name} | default({value!r}) %}}\n" for name, value in self.defaults.items())


def learn_habits(tokenizer: Tokenizer, options: Options, manners: Sequence[Manner]) -> Habits:
    """`manners` are those of the taught files. The thinking mode is that of most conversations."""
    if not (options.chat_template or tokenizer.chat_templates):
        return Habits(tokenizer.end_ids[:1])
    template = ChatTemplate.chosen(tokenizer, options)
    ends = learn_turn_ends(template, tokenizer)
    if ends is None:
        return Habits(tokenizer.end_ids[:1])
    end_ids = [tokenizer.control_tokens[token] for token in (ends.after_answer, ends.after_calls)]
    if not manners:
        return Habits(end_ids)

    source, has_earlier_after = _without_after(tokenizer, options)
    if has_earlier_after:
        template = ChatTemplate(tokenizer, source + "\n", template.arguments)
    manner = functools.reduce(Manner.joined_with, manners)
    defaults = template.arguments | manner.variables
    after = ""
    if manner.reasoning_lead != 0 and not any(name in defaults for name in THINKING_SWITCHES):
        reasons = manner.reasoning_lead > 0
        switch, after = _prompt_as_taught(template.with_arguments(**manner.variables), ends, reasons=reasons)
        defaults |= switch
    return Habits(end_ids, defaults, after and _START_OF_AFTER + after, _START_OF_AFTER if has_earlier_after else "")


def options_as_taught(tokenizer: Tokenizer, options: Options, manners: Sequence[Manner]) -> Options:
    """Those under which a model that has not been saved is prompted as its saved files will prompt it."""
    habits = learn_habits(tokenizer, options, manners)
    if habits.after or habits.drop_from:
        source, _ = _without_after(tokenizer, options)
        options = replace(options, chat_template=f"{source}{habits.after}\n")
    unread = ChatTemplate.chosen(tokenizer, options).unread(habits.defaults)
    taught = {name: value for name, value in habits.defaults.items() if name not in unread}
    return replace(options, template_args=options.template_args | taught)


def _without_after(tokenizer: Tokenizer, options: Options) -> tuple[str, bool]:
    """The template's source without the last newline, which Jinja drops, and whether it had an earlier `after`."""
    source, marker, _ = (options.chat_template or tokenizer.chat_templates[0]).partition(_START_OF_AFTER)
    return (source if marker else source.removesuffix("\n")), bool(marker)


def _prompt_as_taught(template: ChatTemplate, ends: TurnEnds, *, reasons: bool) -> tuple[dict[str, Any], str]:
    """Variables to set, or else Jinja source to append, so that a prompt is all that came before a taught answer."""
    answer = Message("assistant", "trial-answer", reasoning="trial-reasoning" if reasons else None)
    transcript = transcribe(Conversation((*_QUESTION.messages, answer)), template, ends)
    (turn,) = transcript.turns
    taught, prompt = transcript.text[: turn.start], template.render_prompt(_QUESTION)
    if prompt == taught or turn.lost_reasoning:
        return {}, ""
    switches = [name for name in THINKING_SWITCHES if not template.unread([name])]
    switch = dict.fromkeys(switches, reasons)
    switched = template.with_arguments(**switch).render_prompt(_QUESTION)
    if switched == taught:
        return switch, ""
    if taught.startswith(prompt):
        # GLM-5.2's switch also takes away a system line that the samples had, and GLM-5.3-Flash has no switch.
        unless = " and ".join(f"{name} is not defined" for name in switches) or "not enable_thinking"
        return (
            {},
            f"{{% if add_generation_prompt and {unless} %}}{{{{ {taught.removeprefix(prompt)!r} }}}}{{% endif %}}",
        )
    return (switch if switched != prompt else {}), ""
