"""What is no model call passes `resay run` untouched, and trouble on the way gets one line."""

import asyncio
import ssl
import sys

import pytest
from aiohttp import web

from resay.cli.servers import free_port
from resay.core.network import TRUST_VARIABLES
from resay.gateway.run.authority import Authority
from resay.gateway.run.hosts import Hosts
from tests.support.project import ASK

CONNECT = """
import base64, socket, ssl
from urllib.parse import urlsplit

proxy = urlsplit(os.environ["HTTPS_PROXY"])

def connect(target, password=proxy.password, agent="test"):
    made = socket.create_connection((proxy.hostname, proxy.port))
    login = base64.b64encode(f"{proxy.username}:{password}".encode()).decode()
    head = f"CONNECT {target} HTTP/1.1\\r\\nHost: {target}\\r\\nUser-Agent: {agent}\\r\\n"
    made.sendall(f"{head}Proxy-Authorization: Basic {login}\\r\\n\\r\\n".encode())
    return made, made.recv(1000).split()[1].decode()

def issuer(host, context=None, **options):
    context = context or ssl.create_default_context()
    with context.wrap_socket(connect(f"{host}:443", **options)[0], server_hostname=host) as tls:
        return tls.getpeercert()["issuer"][0][0][1].split()[0]
"""


async def test_only_the_command_can_use_the_proxy(project):
    code = """
own = os.environ["OPENAI_BASE_URL"]
provider = own.split("/")[5]
print(connect(provider, "wrong")[1])
print(say("ping", at={"base": own.replace(proxy.password, "0" * 32)}))
plain = socket.create_connection((proxy.hostname, proxy.port))
plain.sendall(f"GET http://{provider}/ HTTP/1.1\\r\\nHost: {provider}\\r\\n\\r\\n".encode())
print(plain.recv(1000).split()[1].decode())
"""
    ran = await project.run(CONNECT + code)
    assert ran.out == "407\nThis port is for one program's own use\n407\n", ran.err
    assert project.provider.calls == 0


async def test_only_providers_connections_are_opened_and_the_unread_ones_are_named(
    project, internet
):
    code = """
print(issuer("example.test"), issuer("api.openai.com"))
print(issuer("bedrock-agent-runtime.us-east-1.amazonaws.com"))
print(issuer("generativelanguage.googleapis.com", agent="grpc-httpcli/0.0"))
pinned = ssl.create_default_context(cafile=os.environ["ROOTS"])
try:
    issuer("api.x.ai", pinned)
except ssl.SSLError:
    say("by now resay has heard of it", at={"base": "https://api.groq.com/openai/v1"})
    print(issuer("api.x.ai", pinned))
"""
    ran = await project.run(CONNECT + code, ROOTS=str(internet.roots))
    assert ran.out.split() == ["trustme", "resay", "trustme", "trustme", "trustme"], ran.err
    named = [line.split()[2] for line in ran.err.splitlines() if "went by uncached" in line]
    assert named == [
        *("bedrock-agent-runtime.us-east-1.amazonaws.com", "generativelanguage.googleapis.com"),
        "api.x.ai",
    ]


@pytest.mark.parametrize("host", ["bank.test", "openai.com", "127.0.0.1"])
async def test_the_authority_is_valid_for_no_other_host(host):
    authority = Authority(Hosts().names)
    trusting = ssl.create_default_context(cadata=authority.certificate.decode())
    server = await asyncio.start_server(
        lambda *_: None, "127.0.0.1", ssl=authority.context_for(host)
    )
    with pytest.raises(ssl.SSLCertVerificationError, match="subtree violation"):
        await asyncio.open_connection(
            *server.sockets[0].getsockname(), ssl=trusting, server_hostname=host
        )
    server.close()


async def test_a_program_s_own_server_gets_each_request_as_it_was_sent(project, internet):
    async def own_server(request, _number):
        reply = web.Response(
            status=201, body=b"\x1f\x8b not really", headers={"content-encoding": "gzip"}
        )
        reply.headers.extend([("set-cookie", "a=1"), ("set-cookie", "b=2")])
        return reply

    internet.other = own_server
    code = """
for path, data in [("/api/chat", b'{"text": "hi"}'), ("/a%2Fb?c=%20", os.urandom(3_000_000))] * 2:
    headers = {"Host": "named", "X-Mine": "x" * 8000}
    reply = urllib.request.urlopen(urllib.request.Request("http://app.test" + path, data, headers))
    print(reply.status, reply.headers.get_all("set-cookie"), reply.read())
"""
    ran = await project.run(code)
    assert ran.out == "201 ['a=1', 'b=2'] b'\\x1f\\x8b not really'\n" * 4, ran.err
    assert internet.urls == ["named/api/chat", "named/a%2Fb?c=%20"] * 2
    assert [len(each.body) for each in internet.seen] == [14, 3_000_000] * 2
    sent = {"accept-encoding", "content-length", "content-type", "host", "user-agent", "x-mine"}
    assert internet.seen[0].headers.keys() == sent
    assert "uncached" not in ran.err


LIVE = """
import aiohttp, asyncio

async def main(url):
    async with aiohttp.ClientSession(trust_env=True) as session:
        events = await session.get(url + "/events")
        async with events, session.ws_connect(url + "/realtime") as socket:
            print(await events.content.readline())
            await socket.send_str("ping")
            print(await socket.receive_str())
            print(await events.content.readline())
asyncio.run(main(os.environ["URL"]))
"""


@pytest.mark.parametrize(
    "url", ["https://api.openai.com/v1", "https://app.test", "http://app.test"]
)
async def test_streams_and_websockets_stay_live(project, internet, url):
    heard = asyncio.Event()

    async def live(request, _number):
        if request.path.endswith("/events"):
            await (stream := web.StreamResponse()).prepare(request)
            await stream.write(b"first\n")
            await heard.wait()
            await stream.write(b"second\n")
            return stream
        await (socket := web.WebSocketResponse()).prepare(request)
        async for message in socket:
            await socket.send_str(message.data.upper())
            heard.set()
        return socket

    internet.other = live
    if url.startswith("http:"):  # the tests' proxy joins only TLS
        url = internet.plain_url
    ran = await project.resay("run", sys.executable, "-I", "-c", ASK + LIVE, URL=url)
    assert ran.out == "b'first\\n'\nPING\nb'second\\n'\n", ran.err


async def test_a_server_that_is_not_up_yet_refuses_as_it_would(project):
    code = f"""
import httpx2
errors = {{httpx2.get: httpx2.ConnectError, urllib.request.urlopen: urllib.error.URLError}}
for get, error in errors.items():
    try:
        get("http://127.0.0.1:{free_port()}/health")
    except error:
        print("refused")
"""
    ran = await project.run(code)
    assert ran.out == "refused\n" * 2, ran.err
    assert "cannot be reached" not in ran.err


SIX_AT_ONCE = """
from concurrent.futures import ThreadPoolExecutor
print(*set(ThreadPoolExecutor(6).map(say, "abcdef")))
"""


@pytest.mark.parametrize("trouble", ["certificate", "proxy", "host"])
async def test_a_provider_that_cannot_be_reached_gets_one_line(project, internet, trouble):
    nowhere = f"http://user:hunter2@127.0.0.1:{free_port()}"
    env, words = {
        "certificate": (
            dict.fromkeys(TRUST_VARIABLES, "/dev/null"),
            "certificate was refused",
        ),
        "proxy": ({"https_proxy": nowhere}, "took no connection. Check HTTPS_PROXY"),
        "host": (
            {"OPENAI_BASE_URL": nowhere.replace("user:hunter2@", "")},
            "it took no connection",
        ),
    }[trouble]
    ran = await project.run(SIX_AT_ONCE, **env, timeout=60)
    assert words in ran.out
    assert ran.err.count(words) == 1
    assert len(ran.err.splitlines()) == 2
    assert "hunter2" not in ran.out + ran.err
    assert internet.seen == []


async def test_a_tunnel_that_cannot_be_made_gets_one_line(project):
    nowhere = {"https_proxy": f"http://127.0.0.1:{free_port()}"}
    ran = await project.run("fetch('https://example.test/')", **nowhere)
    assert "\nexample.test cannot be reached: the proxy http://127.0.0.1:" in ran.err


async def test_a_socks_proxy_is_refused_and_not_bypassed(project):
    ran = await project.run(
        "say('ping')", all_proxy="socks5://127.0.0.1:1", https_proxy=None, HTTPS_PROXY=None
    )
    assert (ran.code, project.provider.calls) == (2, 0)
    assert "ALL_PROXY is a SOCKS proxy" in ran.err
