"""`resay up` and `resay demo`, and the processes that they start."""

import os
import re
import signal
from contextlib import suppress

import psutil

from resay.cli.servers import free_port
from resay.cli.servers.process import Process
from tests.support.bodies import ask
from tests.support.lab import RESAY, eventually


def alive(process):
    with suppress(psutil.NoSuchProcess):  # it may end between the two questions
        return process.is_running() and process.status() != "zombie"
    return False


async def test_up_keeps_its_data_and_leaves_no_process_however_it_ends(lab):
    port, seen = free_port(), []
    options = [
        "--data-dir",
        "data",
        "--amqp-port",
        str(free_port()),
        "--redis-port",
        str(free_port()),
    ]
    env = os.environ | lab.env | {"RESAY_GATEWAY_PORT": str(port), "RESAY_METRICS_PORT": "0"}
    for ending, code in ((signal.SIGINT, 0), (signal.SIGKILL, -signal.SIGKILL)):
        up = Process([*RESAY, "up", *options], lab.folder / f"{ending.name}.log", env)
        lab.stack.push_async_callback(up.stop, 0)
        await eventually(lambda up=up: "Ctrl-C" in up.log.read_text() or up.exit_code, 120)
        [url] = re.findall(r"export OPENAI_BASE_URL=(\S+)", up.log.read_text())
        async with lab.http.post(f"{url}/chat/completions", json=ask()) as reply:
            seen.append(reply.headers["x-resay-cache"])
        children = psutil.Process(up.pid).children(recursive=True)
        assert {"epmd", "beam.smp"} <= {child.name() for child in children}
        os.kill(up.pid, ending)
        await eventually(lambda up=up, code=code: up.exit_code == code)
        await eventually(lambda children=children: not any(map(alive, children)))
    assert seen == ["miss", "hit"]


async def test_up_names_a_port_that_is_taken(lab, servers):
    port = servers.rabbitmq.port
    code, _, said = await lab.cli("up", "--amqp-port", str(port), "--data-dir", "data")
    assert (code, f"Port {port}, for RabbitMQ, is taken" in said) == (2, True)


async def test_the_demo_shows_hits_new_ids_and_twins(lab):
    code, out, err = await lab.cli("demo")
    assert code == 0, err
    assert "scripted" in out
    assert re.findall(r"^   (miss|hit) ", out, re.M) == ["miss", "miss", "hit", "hit", "miss"]
    assert re.findall(r"provider calls: (\d+)", out) == ["2", "0", "1", "1"]
    assert len(set(re.findall(r"rc-\w+", out))) == 3
    assert "100 tool calls with 100 different ids" in out
    paid, full = map(float, re.search(r"the bill is \$(\S+), not \$(\S+)", out).groups())
    assert paid < full / 10
    assert len(out.splitlines()) <= 26
