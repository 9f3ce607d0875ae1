"""The tokens that start a generation, and those that stop it."""

from gloam.worker.conversation import Conversation, Message
from gloam.worker.errors import WorkerError, located
from gloam.worker.marks import Trace
from gloam.worker.template import ChatTemplate
from gloam.worker.tokenizer import Tokenizer
from gloam.worker.turn_ends import learn_turn_ends


def encode_chat(tokenizer: Tokenizer, text: str, system: str | None, thinking: bool | None) -> list[int]:
    if not tokenizer.has_chat_template:
        raise WorkerError(f"{tokenizer.folder} has no chat template; use --no-chat to continue the prompt as it is")
    preamble = () if system is None else (Message("system", system),)
    conversation = Conversation((*preamble, Message("user", text)))
    if system is not None:
        with located("the system prompt"):
            Trace(ChatTemplate(tokenizer), conversation)  # Refuses a message that the template would drop.

    if thinking is None:
        prompt = ChatTemplate(tokenizer).render_prompt(conversation)
    else:
        # GLM and Qwen know the switch by the first name, DeepSeek by the second.
        prompt, opposite = (
            ChatTemplate(tokenizer, enable_thinking=on, thinking=on).render_prompt(conversation)
            for on in (thinking, not thinking)
        )
        if prompt == opposite:
            raise WorkerError(
                f"the chat template of {tokenizer.folder} cannot turn thinking on or off; leave that option out"
            )
    ids, _ = tokenizer.encode_chat(prompt)
    return ids


def encode_plain(tokenizer: Tokenizer, text: str, system: str | None, thinking: bool | None) -> list[int]:
    if system is not None or thinking is not None:
        raise WorkerError("a system prompt and the thinking switch need the chat template; leave them or --no-chat out")
    ids = tokenizer.encode_text(text)
    if not ids:
        raise WorkerError("the prompt has no tokens, so there is nothing to continue")
    return ids


def stop_ids(tokenizer: Tokenizer) -> list[int]:
    ends = learn_turn_ends(ChatTemplate(tokenizer), tokenizer) if tokenizer.has_chat_template else None
    turn_ends = (ends.after_answer, ends.after_calls) if ends else ()
    return sorted({*tokenizer.end_ids, *(tokenizer.control_tokens[token] for token in turn_ends)})
