"""How `resay run` reads a URL, a host and a recording."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from yarl import URL

from resay.core.errors import ConfigError
from resay.core.network import Network
from resay.gateway.run import calls, recording
from resay.gateway.run.hosts import MODEL_PATH, Hosts, check_host
from resay.protocol.apis import APIS

SEGMENTS = st.lists(st.sampled_from(["api", "openai", "llm", "a%2Fb", "deployments"]), max_size=4)


@given(SEGMENTS, st.sampled_from(list(APIS.values())), st.booleans())
def test_each_url_that_resay_calls_is_read_back(segments, api, streams):
    base = "/".join(["https://llm.test:8443", *segments])
    url = URL(api.url(base, {"model": "m", "stream": streams}), encoded=True)
    route = calls.cached_route(url)
    assert (route.api, route.base_url) == (api, base)
    assert MODEL_PATH.search(url.raw_path)


@pytest.mark.parametrize(
    "path",
    ["/v1/fim/completions", "/v1/threads/t/messages", "/v1/chat/completions/id", "/v1/files", "/"],
)
def test_a_route_that_only_looks_like_an_api_s_is_not_cached(path):
    assert calls.cached_route(URL(f"https://api.mistral.ai{path}")) is None


HEADERS = st.dictionaries(st.sampled_from(["x-a", "x.a", "x_a", "x-b"]), st.text(max_size=2))


@given(HEADERS, HEADERS)
def test_other_headers_give_other_digests(one, other):
    assert (calls.digests_of(one, "") == calls.digests_of(other, "")) == (one == other)


@pytest.mark.parametrize(
    ("place", "watched"),
    [
        *(("llm.test:443", True), ("a.llm.test:443", False), ("llmxtest:443", False)),
        *(("a.corp.test:8443", True), ("a.corp.test:443", False), ("::1:8000", True)),
        *(("mine.openai.azure.com:443", True), ("api.openai.com.example:443", False)),
    ],
)
def test_a_host_is_watched_only_as_it_is_named(place, watched):
    hosts = Hosts(["LLM.test", "*.corp.test:8443", "[::1]:8000"])
    assert bool(hosts.watched.fullmatch(place)) == watched


@pytest.mark.parametrize(
    "host", ["", "*", "a b", "a/b", "a:0", "a:x", "u@a", "a..b", "a,b", "[::1"]
)
def test_what_is_no_host_is_refused(host):
    with pytest.raises(ConfigError, match="not a host"):
        check_host("--host", host)


@pytest.mark.parametrize(
    ("url", "direct"),
    [
        *(("https://a.corp.test", True), ("https://acorp.test", False), ("http://10.1.2.3", True)),
        *(("http://11.1.2.3", False), ("https://gpu:8000", True), ("http://localhost:1", True)),
    ],
)
def test_no_proxy_takes_names_and_ranges(url, direct):
    network = Network(
        {"ALL_PROXY": "proxy.test:3128", "no_proxy": ".corp.test, 10.0.0.0/8,gpu:8000"}
    )
    assert network.proxy_for(url) == (None if direct else "http://proxy.test:3128")


TURNS = st.lists(st.sampled_from([{"text": "a"}, {"text": "b\nc"}, "d"]), max_size=4)
BODIES = st.fixed_dictionaries({"n": st.integers(1, 2)}, optional={"input": TURNS | st.text()})


@given(bodies=st.lists(BODIES, max_size=8))
def test_a_recording_gives_back_each_request_with_its_answer(tmp_path, bodies):
    made = recording.Recording()
    for number, body in enumerate(bodies):
        step = recording.RecordedStep(api="openai.responses", answer={"number": number})
        made.steps.append(recording.Step(step, made.hold(step.api, body)))
    (file := tmp_path / "run.json").write_bytes(made.encode())
    read = {each.recorded.answer["number"]: each.body() for each in recording.read(file).steps}
    assert read == dict(enumerate(bodies))
