"""A model for lm-evaluation-harness on `gloam.Engine`. `python -m gloam.harness` is `lm_eval` with that model.

Tokens, truncation and stopping follow the harness's `HFLM`, so that scores can be compared with transformers'.
"""

import bisect
import functools
import hashlib
import json
import logging
import math
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, Self, TypeAlias

import jinja2
import torch
from torch import Tensor

from gloam.engine import Engine, Folder
from gloam.errors import Error, UsageError
from gloam.text_files import TextFiles

try:
    from lm_eval import utils
    from lm_eval.api.instance import Instance
    from lm_eval.api.model import TemplateLM
    from lm_eval.api.registry import register_model
    from lm_eval.models import utils as model_utils
    from tqdm import tqdm
except ModuleNotFoundError as missing:
    missing.add_note("gloam.harness needs gloam's extra `harness`. Run `pip install lm_eval`.")
    raise

_Ids: TypeAlias = list[int]

# The engine's other options are for training, or for text that it tokenizes itself, and would do nothing here.
_ENGINE_OPTIONS = (
    *("layers", "index_pattern", "dense_warmup", "dtype"),
    *("micro_batch_tokens", "attention", "kernels", "device", "offload", "threads"),
    *("nproc", "tensor_parallel", "sequence_parallel", "context_parallel", "pipeline_parallel", "expert_parallel"),
    *("zero", "timeout"),
)
# Settings of transformers' `generate` that gloam lacks, each with the value at which it does nothing.
_IDLE_SETTINGS: dict[str, object] = {
    **dict.fromkeys(("num_beams", "num_return_sequences", "repetition_penalty", "guidance_scale"), 1),
    **dict.fromkeys(("no_repeat_ngram_size", "min_length", "min_new_tokens", "penalty_alpha"), 0),
    **dict.fromkeys(("bad_words_ids", "suppress_tokens", "begin_suppress_tokens", "sequence_bias"), None),
    **dict.fromkeys(
        ("forced_bos_token_id", "forced_eos_token_id", "exponential_decay_length_penalty", "stop_strings"), None
    ),
}
_IDLE_SAMPLING: dict[str, object] = {"min_p": 0, "typical_p": 1, "epsilon_cutoff": 0, "eta_cutoff": 0, "top_h": None}
_TRANSFORMERS_TOP_K = 50  # where neither the task nor the generation config names one
_ANY_LENGTH = 10**9  # Rows are cut here, and one that fills the context has a further token that is only predicted.
_REQUESTS_AT_ONCE = 1024  # between which the progress bar moves and the harness's cache is written
_FIRST_ROUND = 256  # tokens
_ROUNDING = 1e-3  # of a log-probability

_logger = logging.getLogger("lm_eval.gloam")


@dataclass(frozen=True)
class _Decoding:
    until: tuple[str, ...]
    max_tokens: int
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0


@register_model("gloam")
class GloamLM(TemplateLM):  # type: ignore[misc]  # lm_eval ships no types.
    """Holds an engine until it is closed or Python ends.

    `options` are the engine's, for the model, its speed and its ranks. `batch_size` is the number of answers in flight
    in generation. The other keywords are those of `HFLM`.
    """

    max_gen_toks = 256

    def __init__(
        self,
        model: Folder | None = None,
        adapter: Folder | None = None,
        *,
        max_length: int | None = None,
        batch_size: int | str | None = None,
        add_bos_token: bool | None = None,
        prefix_token_id: int | None = None,
        enable_thinking: bool | None = None,
        think_end_token: str | int | None = None,
        chat_template_args: Mapping[str, object] | None = None,
        **options: object,
    ) -> None:
        super().__init__()
        if unknown := [name for name in options if name not in _ENGINE_OPTIONS]:
            own_name = {"pretrained": "model", "peft": "adapter"}.get(unknown[0])
            advice = f"Call it {own_name}." if own_name else f"Of the engine's, it takes {', '.join(_ENGINE_OPTIONS)}."
            raise UsageError(f"gloam's model for the harness has no option {unknown[0]}. {advice}")
        if model is None:
            raise UsageError("name a model, as in model=FOLDER.")
        if enable_thinking and think_end_token is None:
            raise UsageError("enable_thinking needs think_end_token, such as </think>, to find the answer.")
        if not isinstance(chat_template_args, Mapping | None):
            raise UsageError("chat_template_args must be a mapping. On a command line, give --model_args as JSON.")
        for name, switch in {"add_bos_token": add_bos_token, "enable_thinking": enable_thinking}.items():
            if not isinstance(switch, bool | None):
                raise UsageError(f"{name} is {switch!r}, but must be true or false.")
        limit = None if max_length is None else _count("max_length", max_length)
        self.batch_size = None if batch_size in (None, "auto") else _count("batch_size", batch_size)
        self._add_bos_token = add_bos_token
        self._prefix_token_id = prefix_token_id
        self._thinks = enable_thinking
        self._think_end = int(str(think_end_token)) if str(think_end_token).isdigit() else think_end_token
        self._template_args = dict(chat_template_args or {})
        if enable_thinking is not None:
            self._template_args["enable_thinking"] = enable_thinking
        self._sources = {"model": os.fspath(model), "adapter": None if adapter is None else os.fspath(adapter)}
        self._options = options

        self._engine = Engine(**self._sources, tuner="none", max_length=_ANY_LENGTH, **options)
        try:
            files = TextFiles(os.fspath(model), self._sources["adapter"])
            self.tokenizer = files.tokenizer(**{} if add_bos_token is None else {"add_bos_token": add_bos_token})
            config = files.text_config()
            self._generation_config = files.generation_config()
            self._vocabulary: int = config["vocab_size"]
            self.max_length: int = limit or model_utils.resolve_max_length(SimpleNamespace(**config), self.tokenizer)
        except BaseException:
            self.close()
            raise

    @classmethod
    def create_from_arg_obj(cls, arg_dict: dict[str, Any], additional_config: dict[str, Any] | None = None) -> Self:
        """`--device` and `--batch_size` may also stand among the model's arguments."""
        flags = {name: value for name, value in (additional_config or {}).items() if value not in (None, "auto")}
        if twice := sorted(flags.keys() & arg_dict.keys()):
            raise UsageError(f"{twice[0]} is given both by itself and in model_args.")
        return cls(**arg_dict, **flags)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        self._engine.close()

    def get_model_info(self) -> dict[str, object]:
        """Goes into the results' `config`."""
        return {"gloam": self._sources | self._options}

    @property
    def eot_token_id(self) -> int | None:
        end: int | None = self.tokenizer.eos_token_id
        return end

    @property
    def prefix_token_id(self) -> int:
        for token in (self._prefix_token_id, self.tokenizer.bos_token_id, self.eot_token_id):
            if token is not None:
                return token
        raise UsageError("the tokenizer has neither a first nor an end token to start a text. Give prefix_token_id.")

    @property
    def tokenizer_name(self) -> str:
        """Names the harness's cache of rendered prompts, so it must change whenever they do."""
        parts = [self.tokenizer.chat_template, self.tokenizer.special_tokens_map, self._template_args]
        return "gloam-" + hashlib.sha256(json.dumps(parts, sort_keys=True, default=str).encode()).hexdigest()[:16]

    def chat_template(self, chat_template: bool | str = False) -> str | None:
        if isinstance(chat_template, str):  # The harness would record that template, and apply the default one.
            raise UsageError(f"only the default chat template can be applied, so leave out the name {chat_template}.")
        source: str | None = super().chat_template(chat_template)
        return source

    def apply_chat_template(self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True) -> str:
        if not self.tokenizer.chat_template:
            raise UsageError("this model has no chat template to apply.")
        ending = {"add_generation_prompt": add_generation_prompt, "continue_final_message": not add_generation_prompt}
        try:
            return str(
                self.tokenizer.apply_chat_template(chat_history, tokenize=False, **ending, **self._template_args)
            )
        except jinja2.TemplateError as error:
            raise Error(f"the chat template refuses a conversation: {error}") from error

    def tok_encode(self, string: str, add_special_tokens: bool | None = None) -> _Ids:
        if add_special_tokens is None:
            return self._encode(string, self.tokenizer.decode(self.prefix_token_id))
        return list(self.tokenizer.encode(string, add_special_tokens=add_special_tokens))

    def _encode(self, text: str, opening: str | None) -> _Ids:
        """A text that starts with its `opening` gets no second one."""
        is_opened = model_utils.has_bos_prefix(text, opening)
        return self.tok_encode(text, add_special_tokens=not is_opened and self._add_bos_token is not False)

    def _loglikelihood_tokens(
        self, requests: list[tuple[tuple[str, str], _Ids, _Ids]], disable_tqdm: bool = False
    ) -> list[tuple[float, bool]]:
        if self._thinks:
            raise UsageError("enable_thinking is for tasks that generate, since a scored answer has no reasoning.")
        for (_, text), _, continuation in requests:
            if not 0 < len(continuation) <= self.max_length:
                raise Error(
                    f"the continuation {text!r:.60} has {len(continuation)} tokens, but must have from 1 to "
                    f"max_length, {self.max_length}."
                )
        _warn_of_cuts([context + continuation for _, context, continuation in requests], self.max_length + 1)
        results: list[tuple[float, bool]] = []
        for part in _in_parts(requests, "loglikelihood", disable_tqdm):
            rows, logprobs = self._score([(context, continuation) for _, context, continuation in part])
            for (texts, _, _), each, is_greedy in zip(part, logprobs, self._are_greedy(rows, logprobs), strict=True):
                results.append((each.double().sum().item(), is_greedy))
                self.cache_hook.add_partial("loglikelihood", texts, results[-1])
        return results

    def loglikelihood_rolling(self, requests: list[Instance], disable_tqdm: bool = False) -> list[float]:
        windows = [
            (index, utils.make_disjoint_window(window))
            for index, request in enumerate(requests)
            for window in utils.get_rolling_token_windows(
                self.tok_encode(request.args[0]), self.prefix_token_id, self.max_length, context_len=1
            )
        ]
        sums = [0.0] * len(requests)
        for part in _in_parts(windows, "loglikelihood_rolling", disable_tqdm):
            _, logprobs = self._score([window for _, window in part])
            for (index, _), each in zip(part, logprobs, strict=True):
                sums[index] += each.double().sum().item()
        return sums

    def _score(self, pairs: Sequence[tuple[_Ids, _Ids]]) -> tuple[list[_Ids], list[Tensor]]:
        """Each context and continuation as one row, cut from the left, and the continuation's log-probabilities."""
        rows = [(context + continuation)[-self.max_length - 1 :] for context, continuation in pairs]
        logprobs = self._engine.logprobs({"input_ids": row} for row in rows)
        return rows, [each[-len(continuation) :] for each, (_, continuation) in zip(logprobs, pairs, strict=True)]

    def _are_greedy(self, rows: list[_Ids], logprobs: list[Tensor]) -> list[bool]:
        """Whether each row's last tokens, which have these log-probabilities, are all the likeliest in their place.

        A token with more than half of the probability is, and one with less than an even share is not. The engine
        decodes the others: first a row's least likely token alone, which settles most rows, and then the rest.
        """
        even_share = -math.log(max(self._vocabulary, len(self.tokenizer)))
        verdicts = [each.min().item() >= even_share - _ROUNDING for each in logprobs]
        doubts: dict[int, list[int]] = {}  # the places in a row that are still open
        spans: dict[int, range] = {}  # those to decode next
        for index, (row, each) in enumerate(zip(rows, logprobs, strict=True)):
            start = len(row) - len(each)
            places = (start + (each <= math.log(0.5) + _ROUNDING).nonzero().flatten()).tolist()
            if verdicts[index] and places:
                worst = start + int(each.argmin())
                doubts[index], spans[index] = places, range(worst, worst + 1)

        while spans:
            prompts = {index: tuple(rows[index][: span.start]) for index, span in spans.items()}
            distinct = list(dict.fromkeys(prompts.values()))  # A question's choices often share one.
            answers = self._engine.generate(
                ({"input_ids": prompt} for prompt in distinct),
                max_new_tokens=max(map(len, spans.values())),
                temperature=0,
                batch_size=self.batch_size,
            )
            decoded = {prompt: answer.ids for prompt, [answer] in zip(distinct, answers, strict=True)}
            for index, span in spans.items():
                ids = decoded[prompts[index]][: len(span)]  # An end token cuts it short, and the next round goes on.
                verdicts[index] = ids == rows[index][span.start : span.start + len(ids)]
                doubts[index] = [place for place in doubts[index] if place not in span[: len(ids)] and verdicts[index]]
            spans = {index: range(places[0], places[-1] + 1) for index, places in doubts.items() if places}
        return verdicts

    def generate_until(self, requests: list[Instance], disable_tqdm: bool = False) -> list[str]:
        groups: dict[_Decoding, list[int]] = {}
        for index, request in enumerate(requests):
            groups.setdefault(self._decoding(request.args[1]), []).append(index)
        texts = [""] * len(requests)
        for decoding, indices in groups.items():
            room = self.max_length - decoding.max_tokens
            prompts = {index: self._encode(requests[index].args[0], self.tokenizer.bos_token) for index in indices}
            _warn_of_cuts(list(prompts.values()), room)
            for part in _in_parts(indices, "generate_until", disable_tqdm):
                answers = self._answer([prompts[index][-room:] for index in part], decoding)
                for index, ids in zip(part, answers, strict=True):
                    texts[index] = self._text_of(ids, decoding.until)
                    self.cache_hook.add_partial("generate_until", requests[index].args, texts[index])
        return texts

    def _decoding(self, generation_kwargs: dict[str, Any]) -> _Decoding:
        """As in transformers, the model's generation config supplies what the task leaves out."""
        given = dict(model_utils.normalize_gen_kwargs(generation_kwargs, self.max_gen_toks))
        until = tuple(filter(None, [*given.pop("until"), self.tokenizer.eos_token]))
        max_tokens, samples = given.pop("max_gen_toks"), given.pop("do_sample")
        temperature = float(given.pop("temperature", 0))
        if unknown := sorted(given.keys() - {"top_k", "top_p", *_IDLE_SETTINGS, *_IDLE_SAMPLING}):
            raise UsageError(f"gloam cannot generate with {unknown[0]}. Take it out of the generation's arguments.")
        settings = self._generation_config | given
        for name, idle in (_IDLE_SETTINGS | (_IDLE_SAMPLING if samples else {})).items():
            if settings.get(name) not in (None, [], idle):
                source = "the task" if name in given else "the model's generation_config.json"
                raise UsageError(
                    f"gloam cannot generate with {name}={settings[name]}, which {source} asks for. To do without it, "
                    f"give --gen_kwargs {name}=None."
                )
        if not 0 < max_tokens < self.max_length:
            raise UsageError(
                f"max_gen_toks is {max_tokens}, but must be above 0 and below max_length, {self.max_length}."
            )
        if not samples:
            return _Decoding(until, max_tokens)
        if temperature <= 0:
            raise UsageError("do_sample needs a temperature above 0.")
        top_k, top_p = settings.get("top_k", _TRANSFORMERS_TOP_K), settings.get("top_p")
        return _Decoding(until, max_tokens, temperature, top_k or 0, 1.0 if top_p is None else top_p)

    @functools.cached_property
    def _spellings(self) -> list[str]:
        tokens = range(min(self._vocabulary, len(self.tokenizer)))
        return list(self.tokenizer.batch_decode([[token] for token in tokens]))

    def _answer(self, prompts: list[_Ids], decoding: _Decoding) -> list[_Ids]:
        """Each answer, up to the token that ends it or completes a stop string.

        The engine stops only at tokens. So it is given all that hold a stop string, and a string that spans several is
        looked for between rounds. Those double the answers' length, since each reads the prompts again.
        """

        def has_stop(text: str) -> bool:
            return any(stop in text for stop in decoding.until)

        def first_stop(ids: _Ids) -> int:
            return bisect.bisect_left(
                range(len(ids)), True, key=lambda at: has_stop(self.tokenizer.decode(ids[: at + 1]))
            )

        stop_tokens = [token for token, spelling in enumerate(self._spellings) if has_stop(spelling)]
        answers: list[_Ids] = [[] for _ in prompts]
        unfinished, length = list(range(len(prompts))), 0
        while unfinished and length < decoding.max_tokens:
            more = min(max(length, _FIRST_ROUND), decoding.max_tokens - length)
            found = self._engine.generate(
                ({"input_ids": prompts[index] + answers[index]} for index in unfinished),
                max_new_tokens=more,
                temperature=decoding.temperature,
                top_k=decoding.top_k,
                top_p=decoding.top_p,
                stop_tokens=stop_tokens,
                seed=int(torch.randint(2**62, ())),  # The harness seeds torch.
                batch_size=self.batch_size,
            )
            going_on = []
            for index, [answer] in zip(unfinished, found, strict=True):
                ids = answers[index] + answer.ids
                stop = first_stop(ids)
                answers[index] = ids[: stop + 1]
                if stop == len(ids) and answer.finish_reason == "length":
                    going_on.append(index)
            unfinished, length = going_on, length + more
        return answers

    def _text_of(self, ids: _Ids, until: Sequence[str]) -> str:
        end = self._think_end
        if isinstance(end, int):
            start = max((at + 1 for at, token in enumerate(ids) if token == end), default=0)
            text, end = self.tokenizer.decode(ids[start:], skip_special_tokens=True).lstrip(), None
        else:
            text = self.tokenizer.decode(ids, skip_special_tokens=True)
        return str(model_utils.postprocess_generated_text(text, list(until), end))


def _count(name: str, value: object) -> int:
    if not (str(value).isdecimal() and int(str(value)) > 0):
        raise UsageError(f"{name} is {value!r}, but must be a whole number above 0.")
    return int(str(value))


def _warn_of_cuts(rows: list[_Ids], most: int) -> None:
    if cut := sum(len(row) > most for row in rows):
        _logger.warning("%d of %d requests lose their first tokens to fit max_length.", cut, len(rows))


def _in_parts(items: list[Any], kind: str, quiet: bool) -> Iterator[list[Any]]:
    with tqdm(total=len(items), desc=f"Running {kind} requests", disable=quiet) as progress:
        for start in range(0, len(items), _REQUESTS_AT_ONCE):
            yield (part := items[start : start + _REQUESTS_AT_ONCE])
            progress.update(len(part))


def main() -> None:
    """The harness's own command, but for its defaults: transformers, the first GPU, and one request at a time."""
    from lm_eval._cli import HarnessCLI
    from lm_eval.config.evaluate_config import EvaluatorConfig

    utils.setup_logging()
    command = HarnessCLI()
    arguments = command.parse_args()
    if arguments.command == "run":
        configured = EvaluatorConfig.load_yaml_config(arguments.config) if arguments.config else {}
        for name, default in {"model": "gloam", "device": "auto", "batch_size": "auto"}.items():
            if getattr(arguments, name, None) is None and name not in configured:
                setattr(arguments, name, default)
    try:
        command.execute(arguments)
    except Error as error:
        print(f"gloam: error: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, UsageError) else 1)


if __name__ == "__main__":
    main()
