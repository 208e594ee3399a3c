"""The official SDKs on the httpx2 transports, with no gateway."""

import asyncio
import functools
import gc
import os
import sys
import threading

import aio_pika
import anthropic
import httpx2
import openai
import pytest

from resay.cli.servers import free_port
from resay.client.transport import AsyncTransport, Transport
from resay.testing import Events, Http
from tests.support.bodies import EMBEDDINGS, MESSAGES, RESPONSES, ask
from tests.support.lab import eventually, run_program

SECRET = "sk-must-stay-here"
BEGUN = {"choices": [{"index": 0, "delta": {"role": "assistant", "content": "Half"}}]}
# Nothing listens there, so an answer can only have come through the transport.
NOWHERE = f"http://127.0.0.1:{free_port()}"


@pytest.fixture
def sdk(lab):
    """Makes an SDK client of the given class, on a transport of its own."""

    def make(kind, url=lab.env["RESAY_AMQP_URL"], **options):
        if kind.__name__.startswith("Async"):
            http = httpx2.AsyncClient(transport=AsyncTransport(url, prefix=lab.prefix, **options))
        else:
            http = httpx2.Client(transport=Transport(url, prefix=lab.prefix, **options))
        base_url = NOWHERE + ("/v1" if "OpenAI" in kind.__name__ else "")
        return kind(base_url=base_url, api_key=SECRET, http_client=http, max_retries=0)

    return make


def threads():
    return [thread for thread in threading.enumerate() if thread.name == "resay"]


async def test_sync_sdks_get_answers_plain_and_streamed(worker, provider, sdk):
    def use():
        with sdk(openai.OpenAI) as gpt, sdk(anthropic.Anthropic) as claude:
            with gpt.chat.completions.stream(**ask("a")) as stream:
                yield stream.get_final_completion().choices[0].message.content
            yield gpt.chat.completions.create(**ask("a")).choices[0].message.content
            yield gpt.responses.create(**ask("b", RESPONSES)).output_text
            with gpt.responses.stream(**ask("b", RESPONSES)) as stream:
                yield stream.get_final_response().output_text
            with claude.messages.stream(**ask("c", MESSAGES)) as stream:
                yield "".join(stream.text_stream)
            yield claude.messages.create(**ask("c", MESSAGES)).content[0].text
            assert len(gpt.embeddings.create(**ask("d", EMBEDDINGS)).data[0].embedding) == 8

    assert await asyncio.to_thread(list, use()) == [f"You said: {each}" for each in "aabbcc"]
    assert provider.calls == 4
    await eventually(lambda: not threads())


async def test_async_sdks_get_answers_plain_and_streamed(worker, provider, sdk):
    async def use():
        async with sdk(openai.AsyncOpenAI) as gpt, sdk(anthropic.AsyncAnthropic) as claude:
            yield (await gpt.chat.completions.create(**ask("a"))).choices[0].message.content
            async with gpt.chat.completions.stream(**ask("a")) as stream:
                yield (await stream.get_final_completion()).choices[0].message.content
            async with gpt.responses.stream(**ask("b", RESPONSES)) as stream:
                yield (await stream.get_final_response()).output_text
            yield (await gpt.responses.create(**ask("b", RESPONSES))).output_text
            async with claude.messages.stream(**ask("c", MESSAGES)) as stream:
                yield await stream.get_final_text()
            yield (await claude.messages.create(**ask("c", MESSAGES))).content[0].text

    assert [text async for text in use()] == [f"You said: {each}" for each in "aabbcc"]
    assert provider.calls == 3


async def test_one_transport_serves_several_threads_and_loops(worker, provider, sdk):
    async with sdk(openai.AsyncOpenAI) as gpt:
        asking = [gpt.chat.completions.create(**ask(str(number))) for number in range(4)]
        answers = await asyncio.gather(*(asyncio.to_thread(asyncio.run, each) for each in asking))
    said = [answer.choices[0].message.content for answer in answers]
    assert said == [f"You said: {number}" for number in range(4)]


async def test_headers_win_over_the_transports_namespace_and_mode(worker, sdk):
    async with sdk(openai.AsyncOpenAI, namespace="a", mode="only") as gpt:
        create = functools.partial(gpt.chat.completions.with_raw_response.create, **ask())
        miss = await create(extra_headers={"x-resay-cache": "use"})
        hit = await create()
        with pytest.raises(openai.APIStatusError, match="No stored answer"):
            await create(extra_headers={"x-resay-namespace": "b"})
    assert [each.headers["x-resay-cache"] for each in (miss, hit)] == ["miss", "hit"]


async def test_errors_come_in_each_sdks_own_types(worker, provider, sdk):
    refusal = Http({"error": {"message": "too salty"}}, 400)
    provider.then(refusal, refusal, Events([BEGUN]))
    async with sdk(openai.AsyncOpenAI) as gpt, sdk(anthropic.AsyncAnthropic) as claude:
        with pytest.raises(openai.BadRequestError, match="too salty"):
            await gpt.chat.completions.create(**ask())
        with pytest.raises(anthropic.BadRequestError, match="too salty"):
            await claude.messages.create(**ask(api=MESSAGES), stream=True)
        with pytest.raises(openai.APIError, match="before the last event"):
            [chunk async for chunk in await gpt.chat.completions.create(**ask(), stream=True)]
        with pytest.raises(openai.NotFoundError, match="does not support GET"):
            await gpt.files.list()
        with pytest.raises(openai.BadRequestError, match="x-resay-ttl"):
            await gpt.chat.completions.create(**ask(), extra_headers={"x-resay-ttl": "soon"})
        provider.hold()
        with pytest.raises(openai.InternalServerError, match="No result within"):
            await gpt.chat.completions.create(**ask(), timeout=0.2)


async def test_no_worker_and_a_refused_login_are_named(lab, sdk):
    wrong = lab.env["RESAY_AMQP_URL"].replace("@", "wrong@")
    for options, cause in [({}, "No worker"), ({"url": wrong}, "RabbitMQ")]:
        async with sdk(openai.AsyncOpenAI, **options) as gpt:
            with pytest.raises(openai.InternalServerError, match=cause):
                await gpt.chat.completions.create(**ask())


async def test_no_credential_reaches_the_queue_and_closing_ends_a_wait(lab, sdk):
    published = asyncio.Queue()
    await (await lab.declare("requests")).consume(published.put, no_ack=True)
    async with sdk(openai.AsyncOpenAI) as gpt, sdk(anthropic.AsyncAnthropic) as claude:
        headers = {"x-api-key": SECRET, "cookie": SECRET}
        waiting = asyncio.gather(
            gpt.chat.completions.create(**ask(), extra_headers=headers),
            claude.messages.create(**ask(api=MESSAGES), extra_query={"key": SECRET}),
            return_exceptions=True,
        )
        messages = [await published.get() for _ in range(2)]
    for message in messages:
        assert b"ping" in message.body
        assert SECRET not in f"{message.body} {message.info()}"
        assert await exists(lab, message.reply_to)  # so that a late result is no dead letter
    errors = [type(error) for error in await waiting]
    assert errors == [openai.APIConnectionError, anthropic.APIConnectionError]
    await eventually(lambda: not threads())


async def test_closing_with_nothing_outstanding_deletes_the_reply_queue(lab, sdk):
    published = asyncio.Queue()
    await (await lab.declare("requests")).consume(published.put, no_ack=True)
    async with sdk(openai.AsyncOpenAI) as gpt:
        asking = asyncio.ensure_future(gpt.chat.completions.create(**ask()))
        message = await published.get()
        result = aio_pika.Message(
            b'{"id":"1","status":"ok","body":{}}', correlation_id=message.correlation_id
        )
        await (await lab.channel()).default_exchange.publish(result, message.reply_to)
        await asking
    assert not await exists(lab, message.reply_to)


async def exists(lab, queue):
    try:
        await (await lab.channel()).declare_queue(queue, passive=True)
    except aio_pika.exceptions.ChannelNotFoundEntity:
        return False
    return True


async def test_a_transport_that_is_dropped_closes_itself(lab, worker):
    http = httpx2.AsyncClient(
        transport=AsyncTransport(lab.env["RESAY_AMQP_URL"], prefix=lab.prefix)
    )
    assert (await http.post(f"{NOWHERE}/v1/chat/completions", json=ask())).is_success
    assert threads()
    del http
    await eventually(lambda: gc.collect() >= 0 and not threads())


PROGRAM = f"""
import os, sys, warnings, httpx2
from resay.client.transport import Transport

http = httpx2.Client(transport=Transport(), timeout=60)
def request(**more):
    return http.build_request("POST", "{NOWHERE}/v1/chat/completions", json={ask()} | more)

print(http.send(request()).headers["x-resay-cache"], flush=True)
warnings.filterwarnings("ignore", ".*multi-threaded")
if not os.fork():
    print(http.send(request()).headers["x-resay-cache"], flush=True)
    http.close()
    os._exit(0)
os.wait()
unread = http.send(request(stream=True, seed=1), stream=True)
print(unread.headers["x-resay-cache"])
"""


async def test_a_program_that_forks_and_never_closes_exits_quietly(lab, worker):
    ran = await run_program(sys.executable, "-Wdefault", "-c", PROGRAM, env=os.environ | lab.env)
    assert ran == (0, "miss\nhit\nmiss\n", "")
