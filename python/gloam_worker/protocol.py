"""One JSON request a line comes in, and JSON lines go out.

A request is answered by any number of `{"row": …}` and `{"note": "text for the user"}` lines, and then by exactly one
`{"result": {…}}` or `{"error": "message"}`. The worker outlives an error.

    op        fields                                          result, and a row's fields beside its line and number
    resolve   id, kind, weights, shards, revision             folder
    split     source, choice, defaults, names                 files, documents
    unmixed   source, files                                   nothing, or files and documents
    tokenize  model, dataset or documents, options,           libraries, manner; input_ids, labels
              processes
    prompts   model, dataset, name, options, and `Wanted`     stop_ids; ids, context, columns, reference
    prompt    model, text, system, chat, thinking, options,   ids, stop_ids
              stop_tokens
    answer    model, options, ids, after, tools, reference    text, message, matching_calls
    habits    model, options, manners                         end_ids, before, after, drop_from
    decode    model, ids                                      texts
    probe     those of `Probe`                                server, model, base, adapted

A `dataset` is a file's path, or a list of rows. A conversation in a list gives rows that have its `manner`: for
`tokenize` always, and for `prompts` if the request has `manners`.

A result has `"documents": true` if each of its `files` is one document: for a local folder, whose `choice` may be
`files` to ask for that, or for a glob or a single file. `tokenize` takes those paths as `documents`, and makes one
stream of them. A row's `line` and `number` are then both the place of its file in the list, from 1, also for the parts
of a long file.

These serve GRPO and distillation. Each request to a server also has its `url` and a `timeout`.

    begin_rollouts   model, options, stop_tokens, rewards, reward_timeout          stop_ids, reward_names
    reward           model, options, step, max_steps, groups (see `Group.read`)    scores, metrics, questions, texts
    open_server      temperature                                                   server, model
    draw             adapter, and those of `Draw`                                  answers, each with ids and logprobs
    score            adapter, sequences                                            logprobs, at temperature 1
    close_server     nothing more                                                  nothing
    same_vocabulary  model, and the folder `teacher` or a server                   nothing
"""

import dataclasses
import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, BinaryIO

from gloam_worker import answers, dataset, documents, hub, prompt, prompt_rows, replies, splits, strict_json, vocabulary
from gloam_worker.errors import WorkerError, located, summarize
from gloam_worker.habits import learn_habits
from gloam_worker.manner import Manner
from gloam_worker.options import Options
from gloam_worker.replies import Replies
from gloam_worker.rewards.groups import Group
from gloam_worker.rewards.scoring import Rewards
from gloam_worker.row_stream import Documents, Source
from gloam_worker.stop_signals import outlive_stop_signals
from gloam_worker.tokenizer import load_tokenizer

_rewards = Rewards()


def serve(requests: Iterable[bytes], output: BinaryIO) -> None:
    for request in requests:
        for reply in answer(request):
            line = json.dumps(reply, ensure_ascii=False, separators=(",", ":"), default=str) + "\n"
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


def _options(fields: Mapping[object, object]) -> Options:
    values = fields.get("options")
    return Options.read(values if isinstance(values, dict) else {})


def _wanted(fields: Mapping[Any, Any]) -> prompt_rows.Wanted:
    return prompt_rows.Wanted(**_fields_of(prompt_rows.Wanted, fields))


def _fields_of(kind: type, fields: Mapping[Any, Any]) -> dict[str, Any]:
    return {field.name: fields[field.name] for field in dataclasses.fields(kind) if field.name in fields}


def _dispatch(request: object) -> Replies:
    match request:
        case {"op": "resolve", "id": str(name), "kind": "model", "shards": list(shards), **rest}:
            yield from hub.resolve(name, hub.model_with_shards(shards), _revision(rest))
        case {"op": "resolve", "id": str(name), "kind": "model", "weights": bool(weights), **rest}:
            yield from hub.resolve(name, hub.MODEL if weights else hub.MODEL_WITHOUT_WEIGHTS, _revision(rest))
        case {"op": "resolve", "id": str(name), "kind": "adapter", "weights": bool(weights), **rest}:
            yield from hub.resolve(name, hub.ADAPTER if weights else hub.ADAPTER_WITHOUT_WEIGHTS, _revision(rest))
        case {"op": "split", "source": str(source), "choice": str(choice), "defaults": list(defaults), **rest}:
            wanted, names = splits.Request(source, choice, defaults), rest.get("names")
            yield from documents.of_folder(wanted, names) if isinstance(names, list) else splits.of_repository(wanted)
        case {"op": "unmixed", "source": str(source), "files": list(files)}:
            yield from documents.of_matches(source, files)
        case {"op": "tokenize", "model": str(model), "documents": list(paths), "processes": int(count), **rest}:
            yield from dataset.tokenize(Documents(paths), Path(model), _options(rest), count)
        case {
            "op": "tokenize",
            "model": str(model),
            "dataset": str() | list() as rows,
            "processes": int(count),
            **rest,
        }:
            yield from dataset.tokenize(Source(rows), Path(model), _options(rest), count)
        case {"op": "prompts", "model": str(model), "dataset": str() | list() as rows, **rest}:
            named = Source(rows, str(rest.get("name", "")))
            yield from prompt_rows.prompts(named, Path(model), _options(rest), _wanted(rest))
        case {
            "op": "prompt",
            "model": str(model),
            "text": str(text),
            "system": str() | None as system,
            "chat": bool(chat),
            "thinking": bool() | None as thinking,
            **rest,
        }:
            tokenizer, options = load_tokenizer(Path(model)), _options(rest)
            if chat:
                ids = prompt.encode_chat(tokenizer, options, text, system, thinking)
            else:
                ids = prompt.encode_plain(tokenizer, text, system, thinking)
            yield replies.result(ids=ids, stop_ids=prompt.stop_ids(Path(model), options, _wanted(rest).stop_tokens))
        case {
            "op": "answer",
            "model": str(model),
            "options": dict(values),
            "ids": list(ids),
            "after": list(after),
            "tools": list(tools),
            "reference": dict() | None as reference,
        }:
            yield from answers.read_turn(Path(model), values, ids, after, tools, reference)
        case {"op": "answer", "model": str(model), "ids": list(ids)}:
            yield from answers.read_text(Path(model), ids)
        case {"op": "probe", **rest}:
            from gloam_worker.probe import Probe  # No other request needs an HTTP client.

            fields: dict[str, Any] = {str(name): value for name, value in rest.items()}
            yield from Probe(**fields).run()
        case {"op": "habits", "model": str(model), "manners": list(manners), **rest}:
            learned = learn_habits(load_tokenizer(Path(model)), _options(rest), [Manner(**each) for each in manners])
            yield replies.result(
                end_ids=learned.end_ids, before=learned.before, after=learned.after, drop_from=learned.drop_from
            )
        case {"op": "decode", "model": str(model), "ids": list(sequences)}:
            tokenizer = load_tokenizer(Path(model))
            yield replies.result(texts=[tokenizer.decode(ids) for ids in sequences])
        case _:
            yield from _dispatch_rollouts(request)


def _dispatch_rollouts(request: object) -> Replies:
    match request:
        case {
            "op": "begin_rollouts",
            "model": str(model),
            "stop_tokens": list(stop_tokens),
            "rewards": list(specs),
            "reward_timeout": int() | float() as timeout,
            **rest,
        }:
            outlive_stop_signals()
            stop_ids = prompt.stop_ids(Path(model), _options(rest), stop_tokens)
            yield replies.result(stop_ids=stop_ids, reward_names=_rewards.begin(specs, timeout))
        case {
            "op": "reward",
            "model": str(model),
            "options": dict(values),
            "step": int(step),
            "max_steps": int(max_steps),
            "groups": list(groups),
        }:
            yield from _rewards.score([Group.read(each, Path(model), values) for each in groups], step, max_steps)
        case {"op": "same_vocabulary", "model": str(model), "teacher": str(teacher)}:
            vocabulary.require_same(Path(model), Path(teacher))
            yield replies.result()
        case {"url": str(url), "timeout": int() | float() as timeout}:
            yield from _dispatch_to_server(request, url, timeout)
        case _:
            raise _not_understood(request)


def _dispatch_to_server(request: object, url: str, timeout: float) -> Replies:
    from gloam_worker.remote_model import Draw, remote_model  # Other requests need no HTTP client.

    remote = remote_model(url, timeout)
    match request:
        case {"op": "open_server", "temperature": int() | float() as temperature}:
            yield from remote.open(temperature)
        case {"op": "draw", "adapter": str() | None as adapter, **rest}:
            yield from remote.draw(adapter, Draw(**_fields_of(Draw, rest)))
        case {"op": "score", "adapter": str() | None as adapter, "sequences": list(sequences)}:
            yield from remote.score(adapter, sequences)
        case {"op": "close_server"}:
            yield from remote.close()
        case {"op": "same_vocabulary", "model": str(model)}:
            yield from remote.require_vocabulary_of(Path(model))
        case _:
            raise _not_understood(request)


def _not_understood(request: object) -> WorkerError:
    return WorkerError(f"the text worker does not understand the request {request!r:.200}")
