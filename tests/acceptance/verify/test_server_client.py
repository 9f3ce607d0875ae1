"""The client for vLLM and SGLang: keys, retries, time-outs, and whom it contacts."""

import pytest

import launching
from gloam_worker import servers
from gloam_worker.errors import WorkerError
from stand_in import BASE, StandIn, serving


@pytest.fixture
def server(llama):
    return StandIn("vllm", llama)


def test_the_key_comes_from_the_environment_and_is_never_shown(monkeypatch, server):
    server.key = "right-secret"
    with serving(server) as url:
        monkeypatch.setenv(servers.KEY_VARIABLE, "wrong-secret")
        with pytest.raises(WorkerError, match=servers.KEY_VARIABLE) as raised:
            servers.connect(url, 60)
        assert "secret" not in str(raised.value)
        monkeypatch.setenv(servers.KEY_VARIABLE, "right-secret\n")
        assert servers.connect(f"{url}/v1/", 60).model == BASE


def test_a_busy_server_is_asked_again_a_few_times(server):
    with serving(server) as url:
        server.mishaps = [503, 429]
        client = servers.connect(url, 60)
        server.mishaps = [503] * 9
        with pytest.raises(WorkerError, match=r"503: .*overloaded"):
            client.score([5, 6], None)
    assert len(server.mishaps) == 5


def test_a_load_that_may_have_happened_is_not_sent_again(server):
    with serving(server) as url:
        client = servers.connect(url, 1)
        server.mishaps = [None]
        with pytest.raises(WorkerError, match="no reply within 1 seconds"):
            client.load_adapter("mine", "/folder")
    assert server.routes.count("/v1/load_lora_adapter") == 1


def test_neither_a_redirect_nor_a_proxy_leads_elsewhere(monkeypatch, llama, server):
    other = StandIn("vllm", llama)
    with serving(server) as url, serving(other) as elsewhere:
        for variable in ("http_proxy", "HTTP_PROXY", "all_proxy"):
            monkeypatch.setenv(variable, elsewhere)
        monkeypatch.delenv("no_proxy", raising=False)
        server.mishaps = [f"{elsewhere}/v1/models"]
        with pytest.raises(WorkerError, match="follows no redirect"):
            servers.connect(url, 60)
    assert other.routes == []


def test_what_is_no_such_server_is_named(server):
    server.kind = "other"
    with serving(server) as url, pytest.raises(WorkerError, match="does not answer as vLLM and SGLang do"):
        servers.connect(url, 60)
    with pytest.raises(WorkerError, match="check that the server is running"):
        servers.connect(f"http://127.0.0.1:{launching.free_port()}", 60)


@pytest.mark.parametrize("url", ["localhost:8000", "file:///tmp/models", "http://me:secret@127.0.0.1:1"])
def test_a_url_of_another_form_is_refused_unsent(url):
    with pytest.raises(WorkerError, match="the server's URL") as raised:
        servers.connect(url, 60)
    assert "secret" not in str(raised.value)
