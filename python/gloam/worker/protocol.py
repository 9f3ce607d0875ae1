"""One JSON request a line comes in, and JSON lines go out.

A request is answered by any number of `{"row": …}` and `{"note": "text for the user"}` lines, and then by exactly one
`{"result": {…}}` or `{"error": "message"}`. The worker outlives an error.

    op        fields                               result
    resolve   id, kind, weights, revision          folder
    tokenize  model, dataset, reasoning            nothing; a row has line, input_ids and labels
    prompt    model, text, system, chat, thinking  ids, stop_ids
    decode    model, ids                           texts
"""

import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import BinaryIO

from gloam.worker import dataset, hub, prompt, replies, strict_json
from gloam.worker.errors import WorkerError, located, summarize
from gloam.worker.labels import ReasoningPolicy
from gloam.worker.replies import Replies
from gloam.worker.tokenizer import load_tokenizer


def serve(requests: Iterable[bytes], output: BinaryIO) -> None:
    for request in requests:
        for reply in answer(request):
            line = json.dumps(reply, ensure_ascii=False, separators=(",", ":")) + "\n"
            output.write(line.encode(errors="replace"))  # An error may quote half a surrogate pair.
            output.flush()


def answer(request: bytes) -> Replies:
    try:
        with located("the text worker's request"):
            fields = strict_json.parse(request)
        yield from _dispatch(fields)
    except WorkerError as error:
        yield replies.error(str(error))
    except Exception as error:  # noqa: BLE001  # The caller waits for a last line, whatever went wrong.
        yield replies.error(f"the text worker failed with {type(error).__name__}: {summarize(error)}")


def _revision(fields: Mapping[object, object]) -> str | None:
    revision = fields.get("revision")
    return None if revision is None else str(revision)


def _dispatch(request: object) -> Replies:
    match request:
        case {"op": "resolve", "id": str(name), "kind": "model", "weights": bool(weights), **rest}:
            yield from hub.resolve(name, hub.MODEL if weights else hub.MODEL_WITHOUT_WEIGHTS, _revision(rest))
        case {"op": "resolve", "id": str(name), "kind": "adapter", **rest}:
            yield from hub.resolve(name, hub.ADAPTER, _revision(rest))
        case {"op": "tokenize", "model": str(model), "dataset": str(path), "reasoning": str(policy)}:
            yield from dataset.tokenize(path, Path(model), ReasoningPolicy.named(policy))
        case {
            "op": "prompt",
            "model": str(model),
            "text": str(text),
            "system": str() | None as system,
            "chat": bool(chat),
            "thinking": bool() | None as thinking,
        }:
            tokenizer = load_tokenizer(Path(model))
            encode = prompt.encode_chat if chat else prompt.encode_plain
            yield replies.result(ids=encode(tokenizer, text, system, thinking), stop_ids=prompt.stop_ids(tokenizer))
        case {"op": "decode", "model": str(model), "ids": list(sequences)}:
            tokenizer = load_tokenizer(Path(model))
            yield replies.result(texts=[tokenizer.decode(ids) for ids in sequences])
        case _:
            raise WorkerError(f"the text worker does not understand the request {request!r:.200}")
