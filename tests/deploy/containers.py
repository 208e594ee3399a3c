"""Runs a container's command, environment and files as a process on loopback."""

import secrets
from typing import NamedTuple

from resay.cli.servers import free_port
from resay.cli.servers.process import Process
from resay.core.settings import load_settings
from resay.gateway.access import Access
from tests.support.bodies import ask
from tests.support.lab import Service, eventually


class Container(NamedTuple):
    args: list[str]
    env: dict[str, str]
    files: dict[str, str]  # by the path that each is mounted at
    port: int  # where the deployment expects it to listen


def mapped(text, addresses):
    for theirs, ours in addresses.items():
        text = text.replace(theirs, ours)
    return text


def run_image(lab, image, args, env):
    log = lab.folder / f"{args[0]}-{secrets.token_hex(3)}.log"
    process = Process([*image.entrypoint, *args], log, image.env | env)
    lab.stack.push_async_callback(process.stop, 0)
    return process


async def start(lab, image, container, addresses):
    """`addresses` maps each `host:port` of the deployment to one of the test's own."""
    env = {name: mapped(value, addresses) for name, value in (image.env | container.env).items()}
    if path := env.get("RESAY_CONFIG"):
        env["RESAY_CONFIG"] = str(file := lab.folder / f"{container.args[0]}.toml")
        file.write_text(mapped(container.files[path], addresses))
    if container.args == ["gateway"]:
        Access(load_settings(env), env)  # raises if it would refuse the container's own address
    listener = "RESAY_GATEWAY" if container.args == ["gateway"] else "RESAY_METRICS"
    assert (env[f"{listener}_HOST"], env[f"{listener}_PORT"]) == ("0.0.0.0", str(container.port))
    port = free_port()
    env |= {f"{listener}_HOST": "127.0.0.1", f"{listener}_PORT": str(port)}
    env |= {name: url for name, url in lab.env.items() if name.endswith("_BASE_URL")}
    service = Service(lab.http, port, run_image(lab, image, container.args, env))
    await eventually(service.ready, 60)
    return service


async def chat(lab, gateway, body, key=None):
    """Gives the status, the cache's outcome and the answer."""
    headers = {"authorization": f"Bearer {key}"} if key else {}
    url = f"{gateway.url}/v1/chat/completions"
    async with lab.http.post(url, json=body, headers=headers) as response:
        return response.status, response.headers.get("x-resay-cache"), await response.json()


async def assert_miss_then_hit(lab, gateway, model, key=None):
    prompt = secrets.token_hex(8)
    for expected in ("miss", "hit"):
        status, outcome, answer = await chat(lab, gateway, ask(prompt, model=model), key)
        assert (status, outcome) == (200, expected), answer
        assert answer["choices"][0]["message"]["content"] == f"You said: {prompt}"
