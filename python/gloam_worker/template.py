"""A checkpoint's chat template, fed each message in the form that it expects."""

import contextlib
import functools
import json
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from gloam_worker.conversation import Conversation, Message, ToolCall
from gloam_worker.errors import WorkerError
from gloam_worker.options import Options, ReasoningPolicy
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
        self._arguments = arguments

    @classmethod
    def chosen(cls, tokenizer: Tokenizer, options: Options) -> "ChatTemplate":
        if not (options.chat_template or tokenizer.chat_templates):
            raise WorkerError(
                f'{tokenizer.folder} has no chat template; give one with --chat-template, or use "text" rows'
            )
        keeping = {"clear_thinking": False} if options.earlier_reasoning is ReasoningPolicy.KEEP else {}
        template = cls(tokenizer, options.chat_template, keeping | options.template_args)
        for name in template.unread(options.template_args):
            raise WorkerError(f'--template-args: {template.name} has no variable "{name}" to set')
        return template

    def with_arguments(self, **arguments: object) -> "ChatTemplate":
        return ChatTemplate(self._tokenizer, self._source, self._arguments | arguments)

    def unread(self, names: Iterable[str]) -> list[str]:
        """Those that would have no effect as variables."""
        return [name for name in names if name not in self._words or name in RESERVED_ARGUMENTS]

    def render(self, conversation: Conversation) -> str:
        return self._render(conversation, self._call_form, add_generation_prompt=False)

    def render_prompt(self, conversation: Conversation) -> str:
        """The text that a server gives the model to have it answer `conversation`."""
        return self._render(conversation, self._call_form, add_generation_prompt=True)

    def _render(self, conversation: Conversation, form: _CallForm, *, add_generation_prompt: bool) -> str:
        messages = [spell_message(message, form) for message in conversation.messages]
        own = {name: value for name, value in conversation.arguments.items() if name not in RESERVED_ARGUMENTS}
        arguments = self._arguments | own | {"add_generation_prompt": add_generation_prompt}
        return self._tokenizer.render_chat(messages, list(conversation.tools), self._source, arguments)

    @functools.cached_property
    def _words(self) -> set[str]:
        return set(re.findall(r"\w+", self._source or "\n".join(self._tokenizer.chat_templates)))

    @functools.cached_property
    def _call_form(self) -> _CallForm:
        """The first form in which the template prints a trial call properly."""
        call = ToolCall("trial", {"key": "trial-value"})
        trial = Conversation(
            messages=(Message("user", "Go."), Message("assistant", "", calls=(call,))),
            tools=({"type": "function", "function": {"name": "trial", "description": "", "parameters": {}}},),
        )
        for form in _CALL_FORMS:
            with contextlib.suppress(WorkerError):
                text = self._render(trial, form, add_generation_prompt=False)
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
