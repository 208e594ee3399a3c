"""Workers are stopped, killed and cut off. Every request gets a result, and is paid once."""

import asyncio
import json
import signal

import pytest

import resay
from resay.backends.broker.rabbitmq.publisher import Publisher
from resay.testing import default_script
from tests.support.bodies import all_ids, ask, outcomes, with_tool
from tests.support.lab import eventually
from tests.support.proxy import Proxy

ACK = b"\x00\x3c\x00\x50"  # the class and method of basic.ack
PUBLISH = b"\x00\x3c\x00\x28"


@pytest.fixture
async def proxy(servers):
    async with Proxy(servers.rabbitmq.port) as proxy:
        proxy.url = f"amqp://guest:guest@127.0.0.1:{proxy.port}/"
        yield proxy


async def test_sigterm_finishes_what_has_begun_and_hands_back_the_rest(lab, provider):
    lab.configure("providers.openai.concurrency = 8")
    first, client = await lab.spawn(), await lab.client()
    provider.hold()
    requests = asyncio.gather(*(client.request(ask(str(n))) for n in range(20)))
    await provider.wait_for_calls(8)
    stopping = asyncio.create_task(first.process.stop(60))
    await lab.until_depth("dispatch.openai", 12)
    assert await first.status() == 503
    provider.release()
    assert (await stopping, provider.calls) == (0, 8)
    await lab.spawn()
    assert (outcomes(await requests), provider.calls) == (["miss"] * 20, 20)


async def test_a_call_outlives_the_loss_of_its_connection(lab, provider, proxy):
    worker = await lab.spawn(RESAY_AMQP_URL=proxy.url)
    provider.hold()
    await lab.publish({"id": "1", "body": with_tool()})
    await provider.wait_for_calls(1)
    proxy.cut()
    await eventually(lambda: _is(worker.status(), 503))
    await eventually(worker.ready)
    await lab.until_depth("dispatch.openai", 0)
    provider.release()
    one, other = await lab.result(), await lab.result()
    assert one["tool_calls"] == other["tool_calls"] != {}
    assert (provider.calls, worker.process.exit_code) == (1, None)


async def _is(awaitable, value):
    return await awaitable == value


async def test_a_worker_killed_between_publish_and_ack_pays_once_in_mode_off(lab, provider, proxy):
    worker = await lab.spawn(RESAY_AMQP_URL=proxy.url)
    provider.hold()
    await lab.publish({"id": "1", "body": with_tool(), "cache": {"mode": "off"}})
    await provider.wait_for_calls(1)
    proxy.loses = lambda data: ACK in data
    provider.release()
    first = await lab.result()
    await worker.process.stop(0)
    await lab.worker()
    assert (await lab.result())["tool_calls"] == first["tool_calls"]
    assert provider.calls == 1


async def test_a_deleted_request_queue_is_consumed_again(lab):
    worker, client = await lab.spawn(), await lab.client()
    await (await lab.channel()).queue_delete(lab.name("requests"))
    await eventually(lambda: _is(worker.status(), 503))
    await eventually(worker.ready)
    assert (await client.request(ask())).status == "ok"


async def test_a_result_whose_reply_queue_is_gone_is_kept_once(lab, provider):
    worker = await lab.spawn()
    await lab.publish({"id": "1", "body": ask()}, reply_to="no-such-queue")
    letter = await lab.take("dead")
    assert (json.loads(letter.body)["status"], letter.headers["resay-kind"]) == ("ok", "result")
    assert await worker.process.stop() == 0
    assert [await lab.depth(queue) for queue in ("dead", "requests", "dispatch.openai")] == [
        0,
        0,
        0,
    ]
    assert provider.calls == 1


async def test_twins_of_a_killed_caller_take_over(lab, provider):
    lab.configure(lease_s=1)
    workers = await asyncio.gather(*(lab.spawn() for _ in range(4)))
    client = await lab.client()
    provider.hold()
    twins = asyncio.gather(*(client.request(with_tool()) for _ in range(100)))
    await provider.wait_for_calls(1)
    await asyncio.sleep(1.5)  # longer than the lease, which must be renewed
    assert provider.calls == 1
    [caller] = [each for each in workers if await each.metric("resay_provider_calls_in_flight")]
    await caller.process.stop(0)
    await provider.wait_for_calls(2)
    provider.release()
    assert (len(set(all_ids(await twins))), provider.calls) == (100, 2)


async def deliver_and_return(lab, queue, count, times):
    """Do to messages what that many crashes of their worker would."""
    source = await lab.declare(queue)
    for _ in range(times):
        held = [await eventually(lambda: source.get(fail=False)) for _ in range(count)]
        for message in held:
            await message.reject(requeue=True)


async def test_a_message_that_kills_its_worker_does_not_take_its_neighbours(lab, provider):
    lab.configure(lease_s=0.5)
    await lab.declare("dispatch.openai")
    names = ["before", "poison", "after", "later"]
    for name in names:
        await lab.publish({"id": name, "body": ask(name)}, "dispatch.openai")
    await deliver_and_return(lab, "dispatch.openai", len(names), times=22)

    def script(asked):
        if asked.prompt == "poison":
            worker.process.signal(signal.SIGKILL)
        return default_script(asked)

    provider.script = script
    for _ in range(3):
        worker = await lab.spawn(wait=False)
        await eventually(lambda: worker.process.exit_code == -signal.SIGKILL)  # noqa: B023
    worker = await lab.spawn()
    results = {}
    while len(results) < len(names):
        result = await lab.result()
        results.setdefault(result["id"], result["error"] and result["error"]["code"])
    assert results == dict.fromkeys(names) | {"poison": "worker_crashed"}
    assert json.loads((await lab.take("dead")).body)["id"] == "poison"
    assert await lab.depth("dead") == 0


async def test_no_good_message_vanishes_however_often_its_worker_is_killed(lab, provider):
    lab.configure(lease_s=0.5)
    client = await lab.client()
    provider.hold()
    requests = asyncio.gather(*(client.request(ask(str(n))) for n in range(10)))
    for kills in range(1, 4):
        worker = await lab.spawn()
        await provider.wait_for_calls(10 * kills)
        await worker.process.stop(0)
    await deliver_and_return(lab, "dispatch.openai", 10, times=25)  # past RabbitMQ's own limit
    provider.release()
    await lab.spawn()
    assert outcomes(await requests) == ["miss"] * 10


async def test_two_workers_on_one_machine_need_no_port_settings(lab):
    workers = [await lab.spawn(wait=False, RESAY_METRICS_PORT="") for _ in range(2)]
    await eventually(lambda: all("metrics_port" in worker.logs() for worker in workers))
    ports = {json.loads(worker.logs().splitlines()[0])["metrics_port"] for worker in workers}
    assert len(ports) == 2


async def test_a_client_whose_reply_queue_stops_answering_moves_and_asks_again(
    lab, worker, provider, proxy, monkeypatch
):
    client = await lab.stack.enter_async_context(resay.connect(proxy.url, prefix=lab.prefix))
    monkeypatch.setattr("resay.backends.broker.rabbitmq.consumer._STUCK_AFTER_S", 2)
    provider.hold()
    waiting = asyncio.create_task(client.request(ask(), cache="off", timeout=60))
    await provider.wait_for_calls(1)
    stuck = client.channel._consumer.queue.name.encode()
    proxy.loses = lambda data: stuck in data
    proxy.cut()
    provider.release()
    assert ((await waiting).status, provider.calls) == ("ok", 1)


async def test_when_drain_s_runs_out_the_unfinished_go_back_to_their_queue(lab, provider):
    worker, client = await lab.spawn(RESAY_DRAIN_S="0.2"), await lab.client()
    provider.hold()
    unfinished = asyncio.create_task(client.request(ask()))
    await provider.wait_for_calls(1)
    assert await worker.process.stop(60) == 0
    assert "drain_s is over" in worker.logs()
    await lab.until_depth("dispatch.openai", 1)
    provider.release()
    await lab.worker()
    assert (await unfinished).status == "ok"


async def test_a_result_that_is_never_confirmed_becomes_a_dead_letter(lab, proxy, monkeypatch):
    monkeypatch.setattr("resay.backends.broker.rabbitmq.publisher._CONFIRM_TIMEOUT_S", 1)
    monkeypatch.setattr("resay.backends.broker.rabbitmq.publisher._CHECK_EVERY_S", 0.1)
    silent = lab.name("silent")
    send_once = Publisher.send_once

    async def on_its_own_channel(publisher, routing_key, message, exchange=""):
        # A publish that the proxy loses would shift the numbers of its channel's later confirms.
        sender = Publisher(publisher.amqp) if routing_key == silent else publisher
        await send_once(sender, routing_key, message, exchange)

    monkeypatch.setattr(Publisher, "send_once", on_its_own_channel)
    await lab.worker(RESAY_AMQP_URL=proxy.url)
    await lab.declare("dead")
    proxy.loses = lambda data: PUBLISH + b"\0\0\0%c%b" % (len(silent), silent.encode()) in data
    await lab.declare("silent")
    await lab.publish({"id": "1", "body": ask()}, reply_to=silent)
    letter = await lab.take("dead")
    await (await lab.channel()).queue_delete(silent)
    assert letter.headers["resay-reason"] == "no_reply_queue"
    assert json.loads(letter.body)["status"] == "ok"


async def test_a_bug_costs_one_request_and_no_prompt_reaches_the_caller(lab, client, monkeypatch):
    def broken(_api, body):
        if body["messages"][0]["content"] == "SECRET":
            raise KeyError("SECRET")

    monkeypatch.setattr("resay.protocol.apis.chat.Chat.bypass", broken)
    failed = await client.request(ask("SECRET"), check=False)
    assert failed.error.code == "internal"
    assert "KeyError" in failed.error.message
    assert "SECRET" not in failed.error.message
    assert (await lab.take("dead")).headers["resay-reason"] == "internal"
    assert (await client.request(ask())).status == "ok"
    assert (await (await lab.gateway()).post(ask("SECRET"))).status == 500
