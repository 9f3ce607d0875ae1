"""A stand-in for vLLM or SGLang on the loopback, which computes with transformers and PEFT and can be given faults.

Its routes and fields follow `CompletionRequest` and `CompletionResponse` of vLLM 0.36, and `GenerateReqInput` and
`SamplingParams` of SGLang 1.0. It refuses a field that it does not act on.
"""

import json
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import peft
import torch
import transformers

import reference
import tiny

BASE = "org/base"
NEUTRAL = dict(top_p=1, top_k=-1, min_p=0, repetition_penalty=1, frequency_penalty=0, presence_penalty=0)


@dataclass
class StandIn:
    kind: str  # "vllm" or "sglang"
    model: Path
    dtype: torch.dtype = torch.float32
    scales: dict[str, float] = field(default_factory=dict)  # Of the factors of the modules whose names have the key.
    decoding_scales: dict[str, float] = field(default_factory=dict)
    key: str | None = None
    allows_loading: bool = True
    ignores_adapters: bool = False  # It loads them, and answers with the base.
    tempers: bool | None = None  # Whether drawn tokens are scored after the temperature. By default, only by SGLang.
    dies_after: int | None = None  # So many requests, as `routes` counts them. It then drops every connection.
    mishaps: list[object] = field(
        default_factory=list
    )  # For the next requests: a status, a URL to redirect to, or None to hang.

    def __post_init__(self) -> None:
        self.adapters: dict[str, torch.nn.Module] = {}
        self.loads: list[tuple[str, str]] = []  # Each name and folder that it was ever given.
        self.routes: list[str] = []
        self.closing = threading.Event()
        self._base = reference.load(self.model).to(self.dtype)
        self._random = torch.Generator()
        self._lock = threading.Lock()

    def load(self, name: str, folder: Path | str) -> None:
        assert name not in dict(self.loads), "a server would answer from prefixes that it cached under this name"
        self.loads.append((name, str(folder)))
        self.adapters[name] = reference.adapted(self.model, Path(folder)).to(self.dtype)

    def reply(self, route: str, body: dict) -> tuple[int, object]:
        prefix = "/v1" if self.kind == "vllm" else ""
        if route == "/v1/models":
            cards = [(BASE, None), *((name, BASE) for name in self.adapters)]
            return 200, {"data": [dict(id=name, parent=parent, owned_by=self.kind) for name, parent in cards]}
        if route == f"{prefix}/load_lora_adapter" and self.allows_loading:
            self.load(body["lora_name"], body["lora_path"])
            return 200, {"success": True}
        if route == f"{prefix}/unload_lora_adapter":
            del self.adapters[body["lora_name"]]
            return 200, {"success": True}
        if route == {"vllm": "/v1/completions", "sglang": "/generate"}[self.kind]:
            with self._lock, torch.no_grad():
                return 200, (self._complete if self.kind == "vllm" else self._generate)(**body)
        if route == "/detokenize":
            with self._lock:
                return 200, self._detokenize(**body)
        return 404, {"detail": "Not Found"}

    def _detokenize(self, model, tokens, skip_special_tokens=None):
        assert model == BASE and (self.kind == "sglang" or skip_special_tokens is None)
        skips = self.kind == "sglang" and skip_special_tokens is not False
        return {"prompt" if self.kind == "vllm" else "text": self._tokenizer.decode(tokens, skip_special_tokens=skips)}

    @cached_property
    def _tokenizer(self):
        return transformers.AutoTokenizer.from_pretrained(self.model)

    def _complete(self, model, prompt, max_tokens, logprobs=None, prompt_logprobs=None, return_token_ids=False, **rest):
        scores, ids, drawn = self._run(None if model == BASE else model, prompt, max_tokens, **rest)
        entries = [{str(token): {"logprob": score}} for token, score in zip(prompt[1:], scores, strict=True)]
        choice = {
            "token_ids": ids if return_token_ids else None,
            "logprobs": None if logprobs is None else {"token_logprobs": drawn},
            "prompt_logprobs": None if prompt_logprobs is None else [None, *entries],
        }
        return {"choices": [choice]}

    def _generate(self, input_ids, sampling_params, lora_path=None, return_logprob=False, logprob_start_len=-1):
        count = sampling_params.pop("max_new_tokens")
        seed = sampling_params.pop("sampling_seed", None)
        scores, ids, drawn = self._run(lora_path, input_ids, count, seed=seed, **sampling_params)
        given = [[score, token, None] for score, token in zip([None, *scores], input_ids, strict=True)]
        sampled = [[score, token, None] for score, token in zip(drawn, ids, strict=True)]
        found = {"input_token_logprobs": given[logprob_start_len:], "output_token_logprobs": sampled}
        return {"meta_info": found if return_logprob else {}}

    def _run(self, adapter, prompt, count, temperature=1, ignore_eos=False, stop_token_ids=(), seed=None, **neutral):
        """The prompt's log-probabilities, the tokens that follow it, and theirs."""
        assert count <= 1 or neutral == NEUTRAL
        model = self.adapters[adapter] if adapter else self._base
        model = self._base if self.ignores_adapters else model
        tempers = self.kind == "sglang" if self.tempers is None else self.tempers
        stops = self._stops(stop_token_ids, ignore_eos)
        self._random.manual_seed(sum(prompt) if seed is None else seed)
        _scale_factors(model, self.scales)
        out = model(input_ids=torch.tensor([prompt]), use_cache=True)
        scores = out.logits[0].float().log_softmax(-1)[range(len(prompt) - 1), prompt[1:]].tolist()
        _scale_factors(model, self.scales | self.decoding_scales)
        ids, drawn = [], []
        while len(ids) < count and stops.isdisjoint(ids):
            if ids:
                out = model(input_ids=torch.tensor([ids[-1:]]), cache=out.cache, use_cache=True)
            raw = out.logits[0, -1].float().log_softmax(-1)
            tempered = raw if temperature in (0, 1) else (raw / temperature).log_softmax(-1)
            token = tempered.exp().multinomial(1, generator=self._random) if temperature else raw.argmax()
            ids.append(token.item())
            drawn.append((tempered if tempers else raw)[ids[-1]].item())
        return scores, ids, drawn

    def _stops(self, stop_token_ids, ignore_eos) -> set[int]:
        if ignore_eos:
            return set(stop_token_ids if self.kind == "vllm" else ())
        own = tiny.text_config(self.model).get("eos_token_id")
        return {*stop_token_ids, *(own if isinstance(own, list) else [own])}


def _scale_factors(model: torch.nn.Module, scales: dict[str, float]) -> None:
    for name, module in model.named_modules():
        if isinstance(module, peft.tuners.lora.LoraLayer):
            module.set_scale("default", next((scale for part, scale in scales.items() if part in name), 1))


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self) -> None:
        stand_in = self.server.stand_in
        body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "{}")
        stand_in.routes.append(self.path)
        if stand_in.dies_after is not None and len(stand_in.routes) > stand_in.dies_after:
            self.close_connection = True
        elif stand_in.key and self.headers.get("Authorization") != f"Bearer {stand_in.key}":
            self._send(401, {"error": "Unauthorized"})
        elif not stand_in.mishaps:
            self._send(*stand_in.reply(self.path, body))
        elif (mishap := stand_in.mishaps.pop(0)) is None:
            stand_in.closing.wait()
        else:
            self._send(*((307, {}, mishap) if isinstance(mishap, str) else (mishap, {"error": "overloaded"})))

    do_GET = do_POST  # noqa: N815

    def _send(self, status: int, value: object, location: str | None = None) -> None:
        self.send_response(status)
        if location:
            self.send_header("Location", location)
        self.end_headers()
        self.wfile.write(json.dumps(value).encode())

    def log_message(self, *_: object) -> None:
        pass


class _Server(ThreadingHTTPServer):
    request_queue_size = 512  # A step's answers are all asked for at once.


@contextmanager
def serving(stand_in: StandIn) -> Iterator[str]:
    """Gives its URL."""
    with _Server(("127.0.0.1", 0), _Handler) as server:
        server.stand_in = stand_in
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            stand_in.closing.set()
            server.shutdown()
