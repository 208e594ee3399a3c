"""Alarms, missing permissions, policies and an old version are named, and lose nothing."""

import asyncio
import json
import re
import shlex
from contextlib import asynccontextmanager
from pathlib import Path

import aio_pika
import aiormq
import pytest
from aio_pika import Message

import resay
from resay.backends.broker.base import Outgoing
from resay.backends.broker.queues import Queues
from resay.backends.broker.rabbitmq.consumer import RabbitConsumer
from resay.cli.servers import Programs, RabbitMQ, find_programs
from resay.cli.servers.install import install
from resay.testing import Http
from tests.support.bodies import ask, outcomes, with_tool
from tests.support.lab import Lab, eventually, run_program
from tests.support.waiting import defer, quick, tiers, until_lines

DEPLOYING = (Path(__file__).parents[2] / "docs/how-to/deploying.md").read_text()
ALARMS = {
    "memory": ("set_vm_memory_high_watermark", "0.000001", "0.9"),
    "disk": ("set_disk_free_limit", "100000GB", "50MB"),
}


@pytest.fixture(scope="module")
async def broker(tmp_path_factory):
    programs = await find_programs()
    server = RabbitMQ(programs, tmp_path_factory.mktemp("rabbitmq"))

    async def control(*words):
        command = programs.rabbitmq.with_name("rabbitmqctl")
        ran = await run_program(command, *words, env=server.environment())
        assert ran.code == 0, ran

    server.control = control
    await server.start()
    await control("add_user", "narrow", "secret")
    server.narrow_url = f"amqp://narrow:secret@127.0.0.1:{server.port}/"
    yield server
    await server.stop(0)


@pytest.fixture
async def lab(broker, servers, tmp_path):
    async with Lab(broker.url, servers.redis.url, tmp_path) as lab:
        yield lab


@pytest.mark.parametrize("kind", ALARMS)
async def test_an_alarm_is_named_and_makes_no_false_dead_letter(
    lab, broker, provider, monkeypatch, caplog, kind
):
    monkeypatch.setattr("resay.backends.broker.rabbitmq.publisher._CONFIRM_TIMEOUT_S", 1)
    monkeypatch.setattr("resay.backends.broker.rabbitmq.publisher._CHECK_EVERY_S", 0.1)
    command, raised, cleared = ALARMS[kind]
    worker, gateway, client = await lab.worker(), await lab.gateway(), await lab.client()
    await client.request(ask())
    provider.hold()
    under_way = asyncio.gather(*(client.request(ask(str(n))) for n in range(5)))
    await provider.wait_for_calls(1 + 5)
    await broker.control(command, raised)
    try:
        provider.release()
        for service in (worker, gateway):
            await service.until("resay_broker_problem", 1, cause="alarm")
            assert f"alarm (low on {kind})" in await service.readiness()
        assert await worker.status() == 503
        missed = await gateway.post(ask("new"))
        assert missed.status == 503
        assert f"low on {kind}" in missed.said
        assert (await gateway.post(ask())).headers["x-resay-cache"] == "hit"
        code, [failure] = await lab.doctor()
        assert code == 1
        assert re.search(f"low on {kind}.* Give it more memory or disk", failure)
        with pytest.raises(resay.ResultTimeout, match="alarm"):
            await client.request(ask("late"), timeout=1.5)  # longer than a confirm may take
    finally:
        await broker.control(command, cleared)
    assert outcomes(await under_way) == ["miss"] * 5
    await eventually(worker.ready)
    assert (await gateway.post(ask("after"))).status == 200
    assert await lab.depth("dead") == 0
    assert "broker alarm" in caplog.messages


async def test_a_miss_that_is_the_first_to_meet_an_alarm_gets_a_503(lab, broker, monkeypatch):
    monkeypatch.setattr("resay.backends.broker.base._WATCH_EVERY_S", 600)
    await lab.worker()
    gateway = await lab.gateway()
    assert (await gateway.post(ask())).status == 200
    command, raised, cleared = ALARMS["memory"]
    await broker.control(command, raised)
    try:
        missed = await gateway.post(ask("new"))
    finally:
        await broker.control(command, cleared)
    assert missed.status == 503
    assert "low on memory" in missed.said


async def test_a_user_who_may_not_publish_is_told_which_right_is_missing(lab, broker):
    ours = rf"^{lab.prefix}\."
    await broker.control("set_permissions", "narrow", ours, ours, ours)
    narrow, missing = (
        {"RESAY_AMQP_URL": broker.narrow_url},
        "write access to exchange 'amq.default'",
    )
    worker = await lab.spawn(wait=False, **narrow)
    await eventually(lambda: missing in worker.logs())
    assert missing in await worker.readiness()
    assert await worker.metric("resay_broker_problem", cause="permission") == 1
    assert "narrow" not in worker.logs()

    sound, gateway = await lab.worker(), await lab.gateway(**narrow)
    missed = await gateway.post(ask())
    assert missed.status == 503
    assert missing in missed.said
    code, [failure] = await lab.doctor(**narrow)
    assert code == 1
    assert missing in failure
    await broker.control("set_permissions", "narrow", ours, "^$", ours)
    async with resay.connect(broker.narrow_url, prefix=lab.prefix) as client:
        with pytest.raises(resay.BrokerDown, match=f"{missing}.* or the right to write to .*inbox"):
            await client.request(ask())

    await sound.stop()
    await broker.control("set_permissions", "narrow", ours, ".*", ours)
    await eventually(worker.ready)
    assert (await gateway.post(ask())).status == 200


async def test_a_user_who_may_not_consume_is_told_so(lab, broker):
    await broker.control("set_permissions", "narrow", ".*", ".*", "^$")
    narrow = {"RESAY_AMQP_URL": broker.narrow_url}
    worker = await lab.spawn(wait=False, **narrow)
    await eventually(lambda: "read access to queue" in worker.logs())
    assert "read access to queue" in await worker.readiness()
    missed = await (await lab.gateway(**narrow)).post(ask())
    assert missed.status == 503
    assert "read access to queue" in missed.said
    _, failures = await lab.doctor(**narrow)
    assert any(f"read access to queue '{lab.name('requests')}'" in each for each in failures)


async def test_a_tool_call_that_may_not_be_published_is_a_warning(lab, broker):
    await broker.control("set_permissions", "narrow", ".*", r"^amq\.default$", ".*")
    await lab.worker(RESAY_AMQP_URL=broker.narrow_url)
    result = await (await lab.client()).request(with_tool(), publish_tool_calls=True)
    assert f"write access to exchange '{lab.name('tool_calls')}'" in result.warnings[0]


async def test_the_documented_user_can_do_everything(lab, broker):
    rights = re.search(r"set_permissions resay '(.*)' '(.*)' '(.*)'", DEPLOYING).groups()
    await broker.control(
        "set_permissions", "narrow", *(r.replace("resay", lab.prefix) for r in rights)
    )
    lab.configure(amqp_url=broker.narrow_url)
    await lab.worker()
    gateway, client = await lab.gateway(), await lab.client()
    assert (await gateway.post(ask())).status == 200
    result = await client.request(with_tool(), publish_tool_calls=True)
    assert "No queue took the tool call" in result.warnings[0]
    await lab.publish({"id": "1", "body": ask()}, reply_to=lab.name("replies.gone"))
    await lab.until_depth("dead", 1)
    assert (await lab.cli("dead", "retry", "--all")).code == 0
    assert (await lab.result())["id"] == "1"
    assert (await lab.cli("stats")).code == 0
    assert await lab.doctor() == (0, [])


@pytest.mark.parametrize("policy", [{"max-length": 2}, {"message-ttl": 50}], ids=str)
async def test_the_policies_that_the_manual_warns_of_drop_requests(lab, broker, policy):
    await broker.control("set_policy", lab.prefix, f"^{lab.name('requests')}$", json.dumps(policy))
    await lab.declare("requests")
    for number in range(5):
        await lab.publish({"id": str(number), "body": ask()})
    await lab.until_depth("requests", policy.get("max-length", 0))
    assert f"`{next(iter(policy))}`" in DEPLOYING


async def test_a_worker_refuses_rabbitmq_3(lab):
    prefix = await install("rabbitmq-3", "rabbitmq-server 3.10.*")
    programs = Programs(prefix / "lib/rabbitmq/sbin/rabbitmq-server", prefix / "bin/epmd", None)
    old = RabbitMQ(programs, lab.folder / "old")
    lab.stack.push_async_callback(old.stop, 0)
    await old.start()
    ran = await asyncio.wait_for(
        lab.cli("worker", RESAY_AMQP_URL=old.url, RESAY_METRICS_PORT="0"), 30
    )
    assert ran.code == 2
    assert re.search(r"version 3\.10.*upgrade it to 4\.0", ran.err)


@pytest.fixture
async def guarded(lab, broker):
    """The namespace `search` lists the user `narrow`, who has the manual's rights."""
    teams = (Path(__file__).parents[2] / "docs/how-to/teams.md").read_text()
    rights = shlex.split(re.search("set_permissions search-service (.*)", teams)[1])
    await broker.control(
        "set_permissions", "narrow", *(r.replace("resay", lab.prefix) for r in rights)
    )
    lab.configure("""providers.openai.max_tries = 1
        namespaces.search.amqp_users = ["narrow"]
        namespaces.closed.amqp_users = []""")
    await lab.worker()
    return await lab.stack.enter_async_context(resay.connect(broker.narrow_url, prefix=lab.prefix))


async def test_a_user_who_is_not_listed_can_neither_read_nor_replace(lab, guarded, caplog):
    other, search = await lab.client(), {"namespace": "search"}
    first = await guarded.request(ask(), id="job", keep_result_s=60, **search)
    for mode in ("use", "only", "refresh"):
        tried = await other.request(
            ask(), id="job", keep_result_s=60, cache=mode, check=False, **search
        )
        assert (tried.error.code, tried.body) == ("forbidden", None)
    for attempt in (other.result("job", **search), other.cancel("next", **search)):
        with pytest.raises(resay.RequestFailed, match="'guest' is not among the `amqp_users`"):
            await attempt
    message = {"id": "job", "body": ask(), "cache": {"mode": "refresh"}, **search}
    for queue in ("requests", "dispatch.openai@search"):
        await lab.publish(message, queue, headers={"resay-for": "narrow"})
        assert "Set the AMQP property user_id" in (await lab.result())["error"]["message"]
    assert (await guarded.request(ask(), namespace="closed", check=False)).error.code == "forbidden"

    assert (await guarded.result("job", **search)).body == first.body
    assert (await guarded.request(ask(), **search)).body == first.body
    assert (await guarded.request(ask("more"), id="next", **search)).status == "ok"
    assert (lab.provider.calls, await lab.depth("dead")) == (2, 0)
    assert "broker refuses" not in caplog.text


async def test_a_gateway_and_a_retried_dead_letter_keep_their_right(lab, guarded):
    gateway = await lab.gateway()
    assert (await gateway.post(ask(), {"x-resay-namespace": "search"})).status == 200
    lab.provider.then(Http({}, 500))
    job = await guarded.submit(ask("later"), namespace="search")
    await lab.until_depth("dead", 1)
    assert (await lab.cli("dead", "retry", "--all")).code == 0
    assert (await lab.result())["status"] == "ok"
    assert (await guarded.result(job, namespace="search")).status == "ok"


async def test_a_publisher_with_the_inbox_cannot_reach_other_queues(lab, broker, guarded):
    async with await aio_pika.connect(broker.narrow_url) as connection:
        channel = await connection.channel(on_return_raises=True)
        inbox, message = await channel.get_exchange(lab.name("inbox"), ensure=False), Message(b"")
        with pytest.raises(aio_pika.exceptions.PublishError):
            await inbox.publish(message, lab.name("dispatch.openai"))
        with pytest.raises(aiormq.exceptions.ChannelAccessRefused):
            await channel.default_exchange.publish(message, lab.name("dispatch.openai"))


@pytest.mark.parametrize("late_s", [0, 2], ids=["refused at once", "refused late"])
async def test_a_worker_that_could_take_no_cancel_does_not_start(lab, broker, monkeypatch, late_s):
    run = RabbitConsumer.run

    async def control_is_late(consumer):
        await asyncio.sleep(late_s if consumer.queue.name == lab.name("control") else 0)
        await run(consumer)

    monkeypatch.setattr(RabbitConsumer, "run", control_is_late)
    others = rf"^(amq\.default|{lab.prefix}\.(requests|results|dead|tool_calls|dispatch\..*))$"
    await broker.control("set_permissions", "narrow", others, others, others)
    with pytest.raises(resay.ConfigError, match=f"may not declare the queue {lab.name('control')}"):
        await lab.worker(RESAY_AMQP_URL=broker.narrow_url)


async def test_a_user_whose_name_is_not_the_one_in_its_url_learns_it(lab):
    """As with a token or a certificate."""
    await lab.worker()
    client = await lab.client()
    client.channel._broker._publishing.user = "another"
    assert (await client.request(ask())).status == "ok"


async def test_a_delivery_limit_is_named_and_looking_at_dead_letters_loses_none(lab, broker):
    await lab.worker()
    assert await lab.doctor() == (0, [])
    policy = json.dumps({"delivery-limit": 5})
    await broker.control("set_policy", lab.prefix, f"^{lab.prefix}[.]", policy)
    for number in range(6):
        await lab.publish({"id": str(number)}, priority=9 * (number < 5))
    await lab.until_depth("dead", 6)
    for _ in range(8):
        rows = map(json.loads, (await lab.cli("dead", "list", "--json")).out.splitlines())
        assert sorted(row["id"] for row in rows) == list("012345")
    await lab.until_depth("dead", 6)
    _, [failure] = await lab.doctor()
    assert "delivery-limit 5" in failure


async def test_dead_letters_can_be_listed_by_a_user_who_may_not_publish(lab, broker):
    await lab.declare("dead")
    await lab.publish({"id": "1"}, "dead")
    await broker.control("set_permissions", "narrow", ".*", "^$", ".*")
    assert (await lab.cli("dead", "list", RESAY_AMQP_URL=broker.narrow_url)).code == 0
    await lab.until_depth("dead", 1)


@asynccontextmanager
async def without_leader(lab, broker, queue):
    """A queue that answers nothing, as one does that RabbitMQ was killed in making."""
    await lab.declare(queue)
    await broker.control("eval", f"sys:suspend('%2F_{lab.name(queue)}').")
    try:
        yield lab.name(queue)
    finally:
        await broker.control("eval", f"sys:resume('%2F_{lab.name(queue)}').")


async def test_a_reply_queue_with_no_leader_holds_up_no_other_result(lab, broker, provider):
    _, client = await lab.worker(), await lab.client()
    async with without_leader(lab, broker, "silent") as silent:
        for number in range(3):
            await lab.publish({"id": str(number), "body": ask(str(number))}, reply_to=silent)
        await provider.wait_for_calls(3)
        assert (await client.request(ask("another"), timeout=20)).status == "ok"
    await lab.until_depth("silent", 3)


async def test_no_request_is_parked_in_a_queue_with_no_leader(lab, broker):
    lab.configure(quick())
    async with without_leader(lab, broker, "deferred.openai.1"):
        _, client = await lab.worker(), await lab.client()
        assert tiers(await defer(client, 3)) == ["batch"] * 3


async def backlog_in_lane(lab, client, number):
    """Wait until some of 40 requests are in that lane, and give a future of their results."""
    lab.provider.then(*[Http({"error": {"message": "slow down"}}, 429, {"retry-after": "8"})] * 2)
    results = asyncio.gather(*(client.request(ask(str(n))) for n in range(40)))
    lane, broker = Queues(lab.prefix).lane("openai", number), lab.broker()

    async def has_some():
        return (state := await broker.depth(lane)) and state.messages

    await eventually(has_some, 30)
    return results


async def test_a_lane_with_no_leader_is_passed_over(lab, broker):
    lab.configure("providers.openai.concurrency = 2")
    async with without_leader(lab, broker, "waiting.openai.1"):
        _, client = await lab.worker(), await lab.client()
        results = await backlog_in_lane(lab, client, 2)
        assert await (await lab.worker()).ready()
        assert outcomes(await results) == ["miss"] * 40


async def test_a_team_whose_queue_has_no_leader_uses_the_shared_one(lab, broker):
    lab.configure("".join(f"namespaces.team{n}.share = 2\n" for n in range(20)))
    async with without_leader(lab, broker, "dispatch.openai@team1"):
        _, client = await lab.worker(), await lab.client()
        assert (await client.request(ask(), namespace="team1", timeout=30)).status == "ok"


async def test_flex_requests_whose_queue_has_no_leader_use_a_lane(lab, broker):
    async with without_leader(lab, broker, "flex.openai"):
        _, client = await lab.worker(), await lab.client()
        result = await client.request(ask(service_tier="flex"), timeout=30)
        assert result.status == "ok"


async def test_a_backlog_outlives_a_broker_that_is_killed_as_its_lane_is_made(lab, broker):
    lab.configure("providers.openai.concurrency = 2")
    _, client = await lab.worker(), await lab.client()
    results = await backlog_in_lane(lab, client, 1)
    await broker.process.stop(0)
    await broker.start()
    assert {result.status for result in await results} == {"ok"}


async def test_a_request_outlives_a_broker_that_is_killed_as_the_first_queue_is_made(lab, broker):
    await lab.broker().put(Queues(lab.prefix).requests, Outgoing(b"{}"))
    await broker.process.stop(0)
    await broker.start()
    await lab.until_depth("requests", 1)


async def test_a_request_outlives_a_broker_that_is_killed_as_it_is_parked(lab, broker, provider):
    lab.configure(quick())
    _, client, provider.batches.stall_after = await lab.worker(), await lab.client(), 0
    results = defer(client, 3)
    await until_lines(provider, 3)
    await broker.process.stop(0)
    await broker.start()
    provider.batches.finish()
    assert tiers(await results) == ["batch"] * 3
