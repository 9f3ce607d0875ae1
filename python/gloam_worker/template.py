"""A checkpoint's chat template, fed each message in the form that it expects."""

import dataclasses
import difflib
import functools
import json
import traceback
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from gloam_worker.conversation import Conversation, Message, ToolCall
from gloam_worker.errors import WorkerError, summarize, trial
from gloam_worker.limits import bounded
from gloam_worker.options import Options, ReasoningPolicy
from gloam_worker.template_source import read_source
from gloam_worker.tokenizer import RESERVED_ARGUMENTS, Tokenizer


@dataclass(frozen=True)
class _CallForm:
    """How a template wants a turn with tool calls."""

    string_arguments: bool  # GLM walks over an object; DeepSeek concatenates a string.
    null_content: bool  # Older GLM templates print a null as "None"; DeepSeek-V3 prints calls only beside a null.


_CALL_FORMS = [_CallForm(string, null) for null in (False, True) for string in (False, True)]


class ChatTemplate:
    def __init__(self, tokenizer: Tokenizer, source: str | None, arguments: dict[str, Any]) -> None:
        """`source` replaces the checkpoint's template. `arguments` are its variables, such as `clear_thinking`."""
        self.name = "the template of --chat-template" if source else f"the chat template of {tokenizer.folder}"
        self._tokenizer = tokenizer
        self._source = source
        self.arguments = arguments
        sources = [read_source(text, self.name) for text in ([source] if source else tokenizer.chat_templates)]
        self._variables = {name for each in sources for name in each.variables} - RESERVED_ARGUMENTS
        # For the end of an error that a typo might explain.
        self.hint = next((f" (in the template, {each.typo})" for each in sources if each.typo), "")

    @classmethod
    def chosen(cls, tokenizer: Tokenizer, options: Options) -> "ChatTemplate":
        if not (options.chat_template or tokenizer.chat_templates):
            raise WorkerError(
                f'{tokenizer.folder} has no chat template; give one with --chat-template, or use "text" rows'
            )
        keeping = {"clear_thinking": False} if options.earlier_reasoning is ReasoningPolicy.KEEP else {}
        template = cls(tokenizer, options.chat_template, keeping | options.template_args)
        template.require_variables(options.template_args, "--template-args")
        return template

    def with_arguments(self, **arguments: object) -> "ChatTemplate":
        return ChatTemplate(self._tokenizer, self._source, self.arguments | arguments)

    def unread(self, names: Iterable[str]) -> list[str]:
        """Those that would have no effect as variables."""
        return [name for name in names if name not in self._variables]

    def require_variables(self, names: Iterable[str], place: str) -> None:
        for name in self.unread(names):
            closest = difflib.get_close_matches(name, sorted(self._variables), n=1)
            advice = f'did you mean "{closest[0]}"?' if closest else "remove it"
            raise WorkerError(f'{place}: {self.name} has no variable "{name}" to set; {advice}')

    def prints(self, conversation: Conversation, key: str) -> bool:
        """Whether this key of the messages' `extras` has any effect on the text."""
        messages = tuple(
            dataclasses.replace(message, extras={name: each for name, each in message.extras.items() if name != key})
            for message in conversation.messages
        )
        text = self.render(conversation)
        with trial():
            return text != self.render(dataclasses.replace(conversation, messages=messages))
        return True

    def render(self, conversation: Conversation) -> str:
        return self._render(conversation, self._call_form, add_generation_prompt=False)

    def render_prompt(self, conversation: Conversation) -> str:
        """The text that a server gives the model to have it answer `conversation`."""
        return self._render(conversation, self._call_form, add_generation_prompt=True)

    def _render(self, conversation: Conversation, form: _CallForm, *, add_generation_prompt: bool) -> str:
        messages = [spell_message(message, form) for message in conversation.messages]
        arguments = self.arguments | conversation.arguments | {"add_generation_prompt": add_generation_prompt}
        with bounded(self.name, len(messages)):
            try:
                return self._tokenizer.render_chat(messages, list(conversation.tools), self._source, arguments)
            except MemoryError:
                raise
            except Exception as error:  # A template is a program, and may raise anything.
                frames = traceback.extract_tb(error.__traceback__)
                lines = [f" in line {frame.lineno}" for frame in frames if frame.filename == "<template>"]
                raise WorkerError(f"{self.name} fails{''.join(lines[-1:])}: {summarize(error)}") from error

    @functools.cached_property
    def _call_form(self) -> _CallForm:
        """The first form in which the template prints a trial call properly."""
        call = ToolCall("trial", {"key": "trial-value"})
        chat = Conversation(
            messages=(Message("user", "Go."), Message("assistant", "", calls=(call,))),
            tools=({"type": "function", "function": {"name": "trial", "description": "", "parameters": {}}},),
        )
        for form in _CALL_FORMS:
            with trial():
                text = self._render(chat, form, add_generation_prompt=False)
                if "trial-value" in text and repr(call.arguments) not in text:
                    return form
        return _CALL_FORMS[0]  # The template knows no calls. A row that has some is refused when they go missing.


def spell_message(message: Message, form: _CallForm = _CALL_FORMS[0]) -> dict[str, Any]:
    """In OpenAI's layout."""
    fields: dict[str, Any] = {"role": message.role, "content": message.content, **message.extras}
    if message.reasoning is not None:
        fields["reasoning_content"] = message.reasoning
    if message.calls:
        fields["tool_calls"] = [_spell_call(call, form) for call in message.calls]
        if form.null_content and not message.content:
            fields["content"] = None
    return fields


def _spell_call(call: ToolCall, form: _CallForm) -> dict[str, Any]:
    arguments = json.dumps(call.arguments, ensure_ascii=False) if form.string_arguments else call.arguments
    return {"type": "function", **call.extras, "function": {"name": call.name, "arguments": arguments}}
