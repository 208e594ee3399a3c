"""The manual's user for KEDA can ask a real management plugin what KEDA asks."""

import re
import shlex

import aiohttp

from resay.cli.servers import RabbitMQ, find_programs, free_port
from tests.deploy.programs import ROOT
from tests.support.lab import Lab, eventually, run_program


async def test_the_manual_s_user_reads_the_depth_of_queues(servers, tmp_path):
    programs, port = await find_programs(), free_port()
    options = [f"management.tcp.port = {port}", "management.tcp.ip = 127.0.0.1"]
    broker = RabbitMQ(programs, tmp_path / "rabbitmq", options=options)
    (tmp_path / "rabbitmq/enabled_plugins").write_text("[rabbitmq_management].\n")
    manual = (ROOT / "docs/how-to/deploying.md").read_text()
    await broker.start()
    try:
        for line in re.findall(r"^rabbitmqctl (\w+ keda .*)", manual, re.M):
            command = programs.rabbitmq.with_name("rabbitmqctl")
            ran = await run_program(command, *shlex.split(line), env=broker.environment())
            assert ran.code == 0, ran.err
        [(user, password)] = re.findall(r"http://(\w+):(\w+)@rabbitmq.messaging:15672/", manual)
        async with Lab(broker.url, servers.redis.url, tmp_path) as lab:
            await lab.declare("requests")
            await lab.publish(b"waiting")
            url = f"http://127.0.0.1:{port}/api/queues/%2F/{lab.name('requests')}"
            headers = {"authorization": aiohttp.encode_basic_auth(user, password)}

            async def counted():
                async with lab.http.get(url, headers=headers) as reply:
                    assert reply.status == 200
                    return (await reply.json()).get("messages") == 1

            await eventually(counted)
    finally:
        await broker.stop(0)
