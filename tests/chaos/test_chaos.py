"""A seeded run under faults. CHAOS_SEED picks the requests and the order of the faults."""

import asyncio
import itertools
import json
import os
import random
import signal
import time
from collections import Counter
from contextlib import AsyncExitStack, suppress

import pytest

from resay.backends.broker.base import Outgoing
from resay.backends.broker.queues import Queues
from resay.backends.broker.rabbitmq.connection import AmqpConnection
from resay.backends.broker.rabbitmq.consumer import RabbitConsumer
from resay.backends.broker.rabbitmq.publisher import Publisher
from resay.backends.broker.rabbitmq.window import Window
from resay.cli.servers import RabbitMQ, find_programs
from resay.core.errors import BrokerDown
from resay.core.memory import unlimited
from resay.core.tasks import cancel_all
from resay.protocol.apis import APIS
from resay.testing import Drop, Http, Say
from tests.chaos.checker import Paid, Seen, Sent, judge
from tests.support import raw_amqp
from tests.support.bodies import CONVERSATIONAL, with_tool
from tests.support.lab import Lab, eventually, run_program, start_redis
from tests.support.waiting import quick

REQUESTS = int(os.environ.get("CHAOS_REQUESTS", 2000))
SEED = int(os.environ.get("CHAOS_SEED", 1))
IN_FLIGHT = 400
ODD = list(raw_amqp.ODD.values())

pytestmark = pytest.mark.timeout(2400)


def workload(rng):
    """Misses, hits on earlier prompts, bursts of twins, uncached and deferred requests.

    A fifth are streamed, one prompt in 400 comes with a request of 10 MB, and one request in 50
    has odd properties.
    """
    number = itertools.count()
    for fresh in itertools.count():
        kind = rng.choices(["miss", "hit", "twins", "off", "later"], [33, 52, 3, 7, 5])[0]
        subject = rng.randrange(min(fresh + 1, 300)) if kind == "hit" else fresh
        prompt = f"{kind if kind in ('off', 'later') else 'prompt'} {subject}"
        mode = "off" if kind == "off" else "use"
        api = CONVERSATIONAL[subject % 3]
        for _ in range({"twins": 8, "later": 2}.get(kind, 1)):
            id = f"request-{next(number)}"
            body = with_tool(prompt, api, stream=kind != "later" and rng.random() < 0.2)
            if subject % 400 == 399:
                body["padding"] = "x" * 10_000_000
            # Two requests share each attempt, as from a caller who forgets to count.
            run = {"id": f"run-{fresh // 2}", "turn": "t", "attempt": 1}
            cache = {"mode": mode, "sample": 0}  # so that twins in one run share an answer
            message = {"id": id, "api": api, "body": body, "run": run, "cache": cache}
            message |= {"within_s": 3600} if kind == "later" else {}
            yield (
                Sent(id, prompt, mode),
                json.dumps(message).encode(),
                (rng.choice(ODD) if rng.random() < 0.02 else None),
            )


async def put_odd(amqp, queue, message, odd):
    properties = odd | {"reply_to": raw_amqp.short(message.reply_to.encode())}

    async def accepted():
        with suppress(BrokerDown):
            async with amqp.own_channel() as channel, asyncio.timeout(30):
                await raw_amqp.publish(channel, queue.name.encode(), message.body, properties)
                return True
        return False

    await eventually(accepted, 300)


class Run:
    def __init__(self, lab, redis, nodes):
        self.lab, self.redis, self.nodes = lab, redis, nodes
        self.rng = random.Random(SEED)
        self.sent, self.seen, self.paid, self.faults = [], [], [], []
        self.killed, self.worker_names = set(), map("worker-{}".format, itertools.count())
        self.answered = set()
        self.workers = []
        self.outage = False
        self.began = time.monotonic()
        lab.provider.script, lab.provider.batches.delay_s = self.answer, 2
        lab.provider.make_id = lambda *_: self.rng.choice(["call_0", ""])

    def seconds(self):
        return round(time.monotonic() - self.began, 2)

    def story_of(self, prompts):
        """What is needed to tell why these were paid for twice."""
        calls = [call for call in self.paid if call.prompt in prompts]
        return "\n".join(map(str, (*calls, f"faults: {self.faults}", f"killed: {self.killed}")))

    async def queue_counts(self):
        """Whether requests with no result wait in a queue, are held by a worker, or are gone."""
        node = self.nodes[-1]
        columns = ("name", "messages_ready", "messages_unacknowledged", "consumers", "leader")
        return (await rabbitmqctl(node, "list_queues", *columns)).out

    async def answer(self, asked):
        await asyncio.sleep(self.rng.uniform(0, 0.2))
        luck = self.rng.random()
        if self.outage or luck < 0.02:
            return Http({"error": {"message": "busy"}}, 503)
        if luck < 0.025:
            return Drop() if luck < 0.0245 else Http({}, 429, {"retry-after-ms": "200"})
        worker = asked.headers.get("x-api-key") or asked.headers["authorization"].split()[1]
        call = Paid(asked.prompt, str(len(self.paid)), worker, asked.tier, self.seconds())
        self.paid.append(call)
        said = json.dumps([call.prompt, call.answer])
        return Say(said, [("get_tide", {"port": "Brest"})] * 2)

    def receive(self, delivery):
        result = json.loads(delivery.body)
        if result["status"] == "error":
            self.seen.append(Seen(result["id"], result["error"]["code"], None, None, ()))
        elif result["status"] == "ok":
            api = APIS[result["api"]]
            in_body = tuple(call.provider_id for call in api.calls(result["body"]))
            self.seen.append(
                Seen(result["id"], None, *json.loads(api.text(result["body"])), in_body)
            )
        if result["status"] != "chunk":
            self.answered.add(result["id"])
        delivery.ack()

    async def go(self, faults):
        self.workers = list(await asyncio.gather(*map(self.start_worker, range(3))))
        # The publisher and the consumer stay on the last node. The first is the one to be lost.
        url, queues = self.nodes[-1].url, Queues(self.lab.prefix)
        connections, replies = [AmqpConnection(url, "chaos") for _ in "12"], queues.new_replies()
        consumer = RabbitConsumer(connections[0], replies, Window(500, unlimited()), self.receive)
        consuming = asyncio.create_task(consumer.run())
        await consumer.attached.wait()
        try:
            # Each fault begins once a further share of the requests is out, and the rest wait
            # for their turn, so every fault meets traffic however fast the machine is.
            requests = itertools.islice(workload(random.Random(SEED)), REQUESTS)
            share = -(-REQUESTS // len(faults))
            for fault in faults:
                part = list(itertools.islice(requests, share))
                sending = self.send(part, Publisher(connections[1]), queues.requests, replies.name)
                await asyncio.gather(sending, self.strike(fault, len(self.sent) + len(part) // 2))
            await self.settle(30)
            if len(self.answered) < len(self.sent) and self.nodes[0].process.exit_code is not None:
                # Before 4.3, RabbitMQ keeps a cancelled consumer's messages until its node is back.
                print(f"\n{len(self.sent) - len(self.answered)} waited for the lost node")
                await self.nodes[0].start()
            await self.settle(120)
        finally:
            await cancel_all([consuming])
            for amqp in connections:
                await amqp.close()
        return judge(self.sent, self.seen, self.paid, self.killed)

    async def send(self, requests, publisher, queue, reply_to):
        async with asyncio.TaskGroup() as group:
            for request, message, odd in requests:
                await eventually(lambda: len(self.sent) - len(self.answered) < IN_FLIGHT, 300)
                self.sent.append(request)
                outgoing = Outgoing(message, request.id, reply_to)
                if odd:
                    group.create_task(put_odd(publisher.amqp, queue, outgoing, odd))
                else:
                    group.create_task(publisher.put(queue, outgoing))
                await asyncio.sleep(0.001)

    async def settle(self, silence_s):
        """Wait for the results, until none has come for that long."""
        count, since = 0, time.monotonic()
        while len(self.answered) < len(self.sent) and time.monotonic() - since < silence_s:
            if len(self.answered) > count:
                count, since = len(self.answered), time.monotonic()
            await asyncio.sleep(0.1)

    async def strike(self, fault, after):
        await eventually(lambda: len(self.sent) >= after, 600)
        self.faults.append((fault, self.seconds()))
        await getattr(self, fault)()

    async def start_worker(self, number):
        """Its API key is its name, so that the provider knows whose call it answers."""
        running = [node for node in self.nodes if node.process.exit_code is None]
        name = next(self.worker_names)
        keys = dict.fromkeys(("OPENAI_API_KEY", "ANTHROPIC_API_KEY"), name)
        worker = await self.lab.spawn(RESAY_AMQP_URL=running[number % len(running)].url, **keys)
        worker.name = name
        return worker

    async def kill_worker(self, grace_s=0, number=None):
        number = self.rng.randrange(3) if number is None else number
        worker = self.workers[number]
        if not grace_s:
            self.killed.add(worker.name)
        code = await worker.process.stop(grace_s)
        assert code == (0 if grace_s else -signal.SIGKILL), worker.logs()[-2000:]
        self.workers[number] = await self.start_worker(number)

    async def drain_worker(self):
        await self.kill_worker(grace_s=120)

    async def restart_broker(self):
        await self.nodes[0].process.stop(self.rng.choice([0, 60]))
        await self.nodes[0].start()

    async def lose_node(self):
        """It stays away. Its worker moves to another node, as behind a load balancer."""
        await self.nodes[0].process.stop(0)
        await self.kill_worker(number=0)

    async def freeze_redis(self):
        self.redis.process.signal(signal.SIGSTOP)
        await asyncio.sleep(4)
        self.redis.process.signal(signal.SIGCONT)

    async def restart_redis(self):
        await self.redis.stop()
        await asyncio.sleep(2)
        await self.redis.start()

    async def fail_provider(self):
        self.outage = True
        await asyncio.sleep(3)
        self.outage = False


async def rabbitmqctl(node, *arguments):
    program = (await find_programs()).rabbitmq.with_name("rabbitmqctl")
    ran = await run_program(program, *arguments, env=node.environment())
    assert ran.code == 0, ran
    return ran


async def start_nodes(stack, folder, count):
    programs, nodes = await find_programs(), []
    for number in range(count):
        epmd_port = nodes[0].epmd_port if nodes else None
        node = RabbitMQ(
            programs, folder / f"node{number}", name=f"node{number}", epmd_port=epmd_port
        )
        cookie = folder / f"node{number}/.erlang.cookie"
        cookie.write_text("chaos")
        cookie.chmod(0o600)
        stack.push_async_callback(node.stop, 0)
        await node.start()
        if nodes:
            await rabbitmqctl(node, "join_cluster", nodes[0].node)
        nodes.append(node)
    return nodes


@pytest.mark.parametrize(("node_count", "on_cache_down"), [(1, "wait"), (3, "wait"), (1, "call")])
async def test_nothing_is_lost_misdelivered_or_given_anothers_id(
    tmp_path, node_count, on_cache_down
):
    rounds = max(1, REQUESTS // 10_000)
    faults = [
        "kill_worker",
        "kill_worker",
        "drain_worker",
        "freeze_redis",
        "restart_redis",
        "fail_provider",
    ] * rounds
    faults += ["restart_broker"] * rounds if node_count == 1 else ["lose_node"]
    random.Random(SEED).shuffle(faults)
    async with AsyncExitStack() as stack:
        redis = await start_redis(stack, tmp_path, "appendonly yes")
        nodes = await start_nodes(stack, tmp_path, node_count)
        # A cluster that has lost a node takes five seconds to delete each queue.
        lab = Lab(nodes[-1].url, redis.url, tmp_path, tidies_up=False)
        await stack.enter_async_context(lab)
        lab.configure(quick(), on_cache_down=on_cache_down)
        run = Run(lab, redis, nodes)
        verdict = await run.go(faults)
        assert verdict.without_result == [], await run.queue_counts()
        assert [worker.process.exit_code for worker in run.workers] == [None] * 3
    print(
        f"\nseed {SEED}, {node_count} node(s), {on_cache_down}: {len(run.sent)} requests"
        f"\nfaults: {dict(Counter(faults))}"
        f"\ncalls by tier: {dict(lab.provider.calls_by_tier)}"
        f"\n{len(run.paid)} calls paid, {verdict.paid_twice} of them twice, "
        f"{len(verdict.unexcused)} of those not on a killed worker; "
        f"{verdict.duplicates} duplicate results; error results {dict(verdict.errors)}"
    )
    assert verdict.wrong_answers == []
    assert verdict.shared_ids == []
    assert len(run.sent) == REQUESTS
    assert lab.provider.calls_by_tier["batch"] > REQUESTS / 40
    assert not verdict.unexcused or on_cache_down == "call", run.story_of(verdict.unexcused)
    # Errors are results too, but only the provider's own failures may cause them.
    assert set(verdict.errors) <= {"provider_error", "provider_unreachable", "rate_limited"}
    assert verdict.errors.total() < REQUESTS / 100
