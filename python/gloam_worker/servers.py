"""A client for vLLM and SGLang that speaks in token ids.

It contacts the URL that it is given and no other: urllib3 reads no proxy from the environment, and redirects are off.
"""

import abc
import contextlib
import math
import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, ClassVar, TypeVar

import urllib3

from gloam_worker.errors import WorkerError, summarize

KEY_VARIABLE = "GLOAM_SERVER_API_KEY"
REQUESTS_AT_ONCE = 8
ANSWERS_AT_ONCE = 256  # A server decodes them as one batch, and vLLM's batches are at least this large by default.
_CONNECT_SECONDS = 10
_RETRIES = urllib3.Retry(
    total=3,
    backoff_factor=0.5,
    allowed_methods=None,
    status_forcelist=(429, 502, 503, 504),
    respect_retry_after_header=False,  # It could ask for hours.
    raise_on_status=False,
)

_Item = TypeVar("_Item")
_Reply = TypeVar("_Reply")


@dataclass(frozen=True)
class Sampling:
    max_new_tokens: int
    temperature: float = 1
    top_p: float = 1
    top_k: int = 0  # 0 for no limit.
    stop_ids: tuple[int, ...] = ()  # With any, the server's own end tokens stop it too. With none, nothing does.
    seed: int | None = None  # SGLang heeds it only with --enable-deterministic-inference.


@dataclass(frozen=True)
class Sampled:
    ids: list[int]
    logprobs: list[float]  # vLLM gives them before the temperature, and SGLang after it.


class RefusalError(WorkerError):
    """The server has answered, but not with success."""


class Connection:
    def __init__(self, url: str, timeout: float) -> None:
        self.url = _root_of(url)
        self._timeout = timeout
        key = os.environ.get(KEY_VARIABLE, "").strip()
        if not (key.isascii() and key.isprintable()):
            raise WorkerError(f"{KEY_VARIABLE} has characters that no key has; set it again")
        self._pool = urllib3.PoolManager(
            maxsize=ANSWERS_AT_ONCE,
            headers={"Authorization": f"Bearer {key}"} if key else {},
            timeout=urllib3.Timeout(connect=min(timeout, _CONNECT_SECONDS), read=timeout),
        )

    def request(self, route: str, body: object = None, *, repeatable: bool = True) -> urllib3.BaseHTTPResponse:
        """GET, or with a body POST. One that is not `repeatable` is sent again only if it cannot have been done."""
        retries = _RETRIES if repeatable else _RETRIES.new(read=0, other=0, status_forcelist=(429, 503))
        try:
            reply = self._pool.request(
                "GET" if body is None else "POST", self.url + route, json=body, retries=retries, redirect=False
            )
        except urllib3.exceptions.HTTPError as error:
            cause = getattr(error, "reason", error)
            if isinstance(cause, urllib3.exceptions.ReadTimeoutError):
                problem = f"it gave no reply within {self._timeout:g} seconds; raise --server-timeout"
            else:
                problem = f"{summarize(cause)}; check that the server is running, and the URL"
            raise WorkerError(f"{self.url}{route}: {problem}") from error
        if reply.status != 200:
            raise RefusalError(f"{self.url}{route} answers {reply.status}: {_explain(reply)}")
        return reply

    @contextlib.contextmanager
    def reading(self, route: str, body: object = None) -> Iterator[Any]:
        """Gives the reply's JSON. What goes wrong in taking it apart is the server's fault."""
        reply = self.request(route, body)
        try:
            yield reply.json()
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise WorkerError(
                f"{self.url}{route} does not answer as vLLM and SGLang do ({type(error).__name__}: "
                f"{summarize(error):.100}); check the URL, and that the server is of a recent release"
            ) from error


class Server(abc.ABC):
    """`adapter` is always the name of one that the server has loaded, or None for the base."""

    name: ClassVar[str]
    _ROUTE_PREFIX: ClassVar[str]
    _HOW_TO_ALLOW_LOADING: ClassVar[str]

    def __init__(self, connection: Connection, model: str, adapters: list[str]) -> None:
        self._connection = connection
        self.model = model
        self.adapters = adapters  # Those that it had at first.

    @abc.abstractmethod
    def sample(self, prompt: list[int], sampling: Sampling, adapter: str | None) -> Sampled: ...

    @abc.abstractmethod
    def score(self, ids: list[int], adapter: str | None) -> list[float]:
        """Entry i is log p(token i + 1 | tokens 0 to i)."""

    @abc.abstractmethod
    def decode(self, ids: list[int]) -> str:
        """With the special tokens."""

    def load_adapter(self, adapter: str, path: str, *, may_have_it: bool = True) -> None:
        """`path` is on the server's machine. It may cache prefixes by name, so each version needs a name of its own."""
        try:
            body = {"lora_name": adapter, "lora_path": path}
            self._connection.request(f"{self._ROUTE_PREFIX}/load_lora_adapter", body, repeatable=False)
        except RefusalError as error:
            advice = " If it has the adapter already, name that with --served-adapter." if may_have_it else ""
            raise WorkerError(
                f"{self.name} did not load the adapter. It must be started with {self._HOW_TO_ALLOW_LOADING}, and see "
                f"{path}.{advice} {error}"
            ) from error

    def unload_adapter(self, adapter: str) -> None:
        self._connection.request(f"{self._ROUTE_PREFIX}/unload_lora_adapter", {"lora_name": adapter}, repeatable=False)


class Vllm(Server):
    name = "vLLM"
    _ROUTE_PREFIX = "/v1"
    _HOW_TO_ALLOW_LOADING = "VLLM_ALLOW_RUNTIME_LORA_UPDATING=1, --enable-lora and a --max-lora-rank that is enough"

    def sample(self, prompt: list[int], sampling: Sampling, adapter: str | None) -> Sampled:
        body = _sampling_fields(sampling) | {"max_tokens": sampling.max_new_tokens, "logprobs": 0}
        with self._completing(prompt, adapter, body | {"return_token_ids": True, "seed": sampling.seed}) as reply:
            [choice] = reply["choices"]
            return _checked(choice["token_ids"], choice["logprobs"]["token_logprobs"])

    def score(self, ids: list[int], adapter: str | None) -> list[float]:
        with self._completing(ids, adapter, {"max_tokens": 1, "temperature": 0, "prompt_logprobs": 0}) as reply:
            entries = zip(ids[1:], reply["choices"][0]["prompt_logprobs"][1:], strict=True)
            return _checked(ids[1:], [entry[str(token)]["logprob"] for token, entry in entries]).logprobs

    def decode(self, ids: list[int]) -> str:
        with self._connection.reading("/detokenize", {"model": self.model, "tokens": ids}) as reply:
            return str(reply["prompt"])

    def _completing(
        self, prompt: list[int], adapter: str | None, fields: dict[str, object]
    ) -> contextlib.AbstractContextManager[Any]:
        return self._connection.reading("/v1/completions", {"model": adapter or self.model, "prompt": prompt} | fields)


class Sglang(Server):
    name = "SGLang"
    _ROUTE_PREFIX = ""
    _HOW_TO_ALLOW_LOADING = "--enable-lora, --lora-target-modules all and a --max-lora-rank that is enough"

    def sample(self, prompt: list[int], sampling: Sampling, adapter: str | None) -> Sampled:
        parameters = _sampling_fields(sampling) | {"max_new_tokens": sampling.max_new_tokens}
        if sampling.seed is not None:
            parameters["sampling_seed"] = sampling.seed
        with self._generating(prompt, adapter, {"sampling_params": parameters}) as reply:
            entries = reply["meta_info"]["output_token_logprobs"]
            return _checked([entry[1] for entry in entries], [entry[0] for entry in entries])

    def score(self, ids: list[int], adapter: str | None) -> list[float]:
        with self._generating(
            ids, adapter, {"sampling_params": {"max_new_tokens": 0}, "logprob_start_len": 0}
        ) as reply:
            entries = reply["meta_info"]["input_token_logprobs"][1:]
            if [entry[1] for entry in entries] != ids[1:]:
                raise ValueError("it has scored other tokens")
            return _checked(ids[1:], [entry[0] for entry in entries]).logprobs

    def decode(self, ids: list[int]) -> str:
        body = {"model": self.model, "tokens": ids, "skip_special_tokens": False}
        with self._connection.reading("/detokenize", body) as reply:
            return str(reply["text"])

    def _generating(
        self, prompt: list[int], adapter: str | None, fields: dict[str, object]
    ) -> contextlib.AbstractContextManager[Any]:
        body = {"input_ids": prompt, "return_logprob": True, "lora_path": adapter}
        return self._connection.reading("/generate", body | fields)


def connect(url: str, timeout: float) -> Server:
    connection = Connection(url, timeout)
    with connection.reading("/v1/models") as reply:
        cards = reply["data"]
        base = [card for card in cards if not card.get("parent")][0]  # noqa: RUF015 - An IndexError is reported.
        kind = {"vllm": Vllm, "sglang": Sglang}[base["owned_by"]]
        return kind(connection, str(base["id"]), [str(card["id"]) for card in cards if card.get("parent")])


def concurrently(ask: Callable[[_Item], _Reply], items: Iterable[_Item], at_once: int) -> list[_Reply]:
    """Sends no more after a failure. SGLang's unloading can hang behind a request, so none is left under way."""
    failures: list[WorkerError] = []

    def ask_unless_failed(item: _Item) -> _Reply:
        if failures:
            raise failures[0]
        try:
            return ask(item)
        except WorkerError as error:
            failures.append(error)
            raise

    with ThreadPoolExecutor(at_once) as threads:
        return list(threads.map(ask_unless_failed, items))


def _root_of(url: str) -> str:
    """People paste the address that they give an OpenAI client, which ends in /v1."""
    try:
        parts = urllib3.util.parse_url(url)
    except urllib3.exceptions.LocationParseError:
        parts = urllib3.util.Url()
    if "@" in url:
        raise WorkerError(f"the server's URL must hold no password; set {KEY_VARIABLE} instead")
    if parts.scheme not in ("http", "https") or not parts.host or parts.query or parts.fragment:
        raise WorkerError(f"the server's URL is {url}, but must be one such as http://localhost:8000")
    return parts.url.rstrip("/").removesuffix("/v1")


def _explain(reply: urllib3.BaseHTTPResponse) -> str:
    if reply.status in (401, 403):
        return f"it wants another key; set {KEY_VARIABLE}"
    if target := reply.get_redirect_location():
        return f"it redirects to {target:.200}, and gloam follows no redirect; if that is the server, give its URL"
    return " ".join(reply.data[:500].decode(errors="replace").split())


def _sampling_fields(sampling: Sampling) -> dict[str, object]:
    """All of them, since a server fills in those that are left out from the model's generation config."""
    return {
        "temperature": sampling.temperature,
        "top_p": sampling.top_p,
        "top_k": sampling.top_k or -1,
        "min_p": 0,
        "repetition_penalty": 1,
        "frequency_penalty": 0,
        "presence_penalty": 0,
        "ignore_eos": not sampling.stop_ids,  # SGLang would ignore the stop ids too.
        "stop_token_ids": list(sampling.stop_ids),
    }


def _checked(ids: list[Any], logprobs: list[Any]) -> Sampled:
    if len(ids) != len(logprobs) or not all(type(token) is int and 0 <= token < 2**31 for token in ids):
        raise ValueError("its tokens and their log-probabilities do not line up")
    if not all(map(math.isfinite, logprobs)):
        raise ValueError("a log-probability is not finite")
    return Sampled(ids, logprobs)
