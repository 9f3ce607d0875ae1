"""The tokens that start a generation, and those that stop it."""

from collections.abc import Sequence
from pathlib import Path

from gloam_worker.conversation import Conversation, Message
from gloam_worker.errors import WorkerError
from gloam_worker.marks import Trace
from gloam_worker.options import Options
from gloam_worker.template import ChatTemplate
from gloam_worker.tokenizer import Tokenizer, configured_end_ids, has_tokenizer, load_tokenizer
from gloam_worker.turn_ends import learn_turn_ends

THINKING_SWITCHES = ("enable_thinking", "thinking")  # GLM and Qwen know the first, and DeepSeek the second.


def encode_chat(
    tokenizer: Tokenizer, options: Options, text: str, system: str | None, thinking: bool | None
) -> list[int]:
    if not (options.chat_template or tokenizer.chat_templates):
        raise WorkerError(f"{tokenizer.folder} has no chat template; use --no-chat to continue the prompt as it is")
    template = ChatTemplate.chosen(tokenizer, options)
    preamble = () if system is None else (Message("system", system, place="the system prompt"),)
    conversation = Conversation((*preamble, Message("user", text)))
    if system is not None:
        Trace(template, conversation)  # Refuses a message that the template would drop.

    arguments = thinking_arguments(template, thinking)
    ids, _ = tokenizer.encode_chat(template.with_arguments(**arguments).render_prompt(conversation))
    return ids


def thinking_arguments(template: ChatTemplate, thinking: bool | None) -> dict[str, bool]:
    """The template's variables that switch its reasoning on or off."""
    if thinking is None:
        return {}
    trial = Conversation((Message("user", "Go."),))
    switched = (template.with_arguments(**dict.fromkeys(THINKING_SWITCHES, state)) for state in (True, False))
    on, off = (each.render_prompt(trial) for each in switched)
    if on == off:
        raise WorkerError(f"{template.name} cannot turn thinking on or off; leave that option out")
    return {name: thinking for name in THINKING_SWITCHES if not template.unread([name])}


def encode_plain(tokenizer: Tokenizer, text: str, system: str | None, thinking: bool | None) -> list[int]:
    if system is not None or thinking is not None:
        raise WorkerError("a system prompt and the thinking switch need the chat template; leave them or --no-chat out")
    ids = tokenizer.encode_text(text)
    if not ids:
        raise WorkerError("the prompt has no tokens, so there is nothing to continue")
    return ids


def stop_ids(model: Path, options: Options, extra: Sequence[str | int]) -> list[int]:
    """The model's end tokens, those that end a turn of its template, and the `extra` spellings and ids."""
    ids = {token if isinstance(token, int) else _id_of(token, load_tokenizer(model)) for token in extra}
    if not has_tokenizer(model):
        return sorted(ids.union(token for _, token in configured_end_ids(model)))
    tokenizer = load_tokenizer(model)
    has_template = options.chat_template or tokenizer.chat_templates
    ends = learn_turn_ends(ChatTemplate.chosen(tokenizer, options), tokenizer) if has_template else None
    turn_ends = (ends.after_answer, ends.after_calls) if ends else ()
    return sorted(ids.union(tokenizer.end_ids, (tokenizer.control_tokens[token] for token in turn_ends)))


def _id_of(spelling: str, tokenizer: Tokenizer) -> int:
    ids, _ = tokenizer.encode_chat(spelling)
    if len(ids) != 1:
        raise WorkerError(f"the stop token {spelling!r} is {len(ids)} tokens of this model; give one, or its id")
    return ids[0]
