"""Starts resay, and what it is measured beside."""

import json
import os
import re
import shutil
import sys
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlsplit

from benchmarks.load import GATEWAY_KEY, encoded
from resay.cli.servers import free_port
from resay.cli.servers.process import Process
from tests.support.lab import RESAY, Lab, Service, eventually

_HERE = Path(__file__).parent
LITELLM_BIN = _HERE.parent / ".venv-litellm/bin"
LITELLM_QUIET = {
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True",
    "LITELLM_LOG": "ERROR",
    "LITELLM_MODE": "PRODUCTION",
    "DO_NOT_TRACK": "1",
}
_WITHOUT_SHORTCUT = """
from resay.cli import main
from resay.engine.channel.shortcuts import Shortcuts
assert Shortcuts.note
Shortcuts.note = lambda *_: None
main()
"""
_TENSORZERO = """
import signal, sys
from tensorzero.tensorzero import _start_http_gateway
gateway = _start_http_gateway(
    config_file="tensorzero.toml",
    clickhouse_url=None,
    postgres_url=None,
    valkey_url=sys.argv[1],
    async_setup=False,
)
print(gateway.base_url, flush=True)
signal.pause()
"""
_TENSORZERO_CONFIG = """
[gateway]
disable_pseudonymous_usage_analytics = true
observability.enabled = false
cache = {{ enabled = true, backend = "valkey" }}

[models.gpt-4o-mini]
routing = ["scripted"]

[models.gpt-4o-mini.providers.scripted]
type = "openai"
model_name = "gpt-4o-mini"
api_base = "{url}"
api_key_location = "none"
"""
_NGINX_CONFIG = """
daemon off; master_process off; pid nginx.pid; error_log stderr;
events {{}}
http {{
  access_log off; keepalive_requests 1000000;
  client_body_temp_path tmp; proxy_temp_path tmp;
  fastcgi_temp_path tmp; uwsgi_temp_path tmp; scgi_temp_path tmp;
  proxy_cache_path nginx-cache keys_zone=answers:10m;
  server {{
    listen 127.0.0.1:{port};
    location / {{
      proxy_pass {url};
      proxy_cache answers; proxy_cache_methods POST; proxy_cache_key $request_body;
      proxy_cache_valid 200 1h; proxy_buffer_size 16k; proxy_buffers 8 16k;
    }}
  }}
}}
"""


class Side(NamedTuple):
    """A gateway under measurement."""

    name: str
    port: int
    pids: list[int]
    route: str = "/v1/chat/completions"
    members: dict = {}  # noqa: RUF012  # that it needs in a body

    def written(self, body: dict) -> bytes:
        return encoded(body | self.members)


async def start_resay(lab: Lab, cache_file: Path | None = None) -> Side:
    env = {"RESAY_CACHE_FILE": str(cache_file)} if cache_file else {}
    services = [await lab.spawn("gateway", RESAY_GATEWAY_KEY=GATEWAY_KEY, **env)]
    services += [] if cache_file else [await lab.spawn()]
    return Side("resay", services[0].port, [each.process.pid for each in services])


async def start_without_shortcut(lab: Lab) -> Side:
    """Every miss goes through the workers' intake, as it does in light traffic."""
    program = [sys.executable, "-c", _WITHOUT_SHORTCUT]
    gateway = await lab.spawn("gateway", program=program, RESAY_GATEWAY_KEY=GATEWAY_KEY)
    return Side("resay", gateway.port, [gateway.process.pid, (await lab.spawn()).process.pid])


async def start_run(lab: Lab) -> Side:
    """`resay run`, with its journal. Its command tells the base URL that it is given, and waits."""
    command = [*RESAY, "run", "--", "sh", "-c", "echo $OPENAI_BASE_URL; exec sleep 3600"]
    env = {
        "OPENAI_BASE_URL": lab.provider.openai_url,
        "RESAY_CACHE_FILE": str(lab.folder / f"{lab.prefix}.db"),
    }
    process = _start(lab, "run", command, env)
    url = urlsplit((await eventually(lambda: re.search("http.*", process.log.read_text())))[0])
    return Side("resay", url.port, [process.pid], f"{url.path}/chat/completions")


async def start_tensorzero(lab: Lab) -> Side:
    """With its cache in the same Redis, and with no observability."""
    config = _TENSORZERO_CONFIG.format(url=lab.provider.openai_url)
    (lab.folder / "tensorzero.toml").write_text(config)
    await lab.redis.flushdb()  # its keys have no prefix, and an earlier benchmark has left some
    python = _HERE.parent / ".venv-tensorzero/bin/python"
    command = [python, "-c", _TENSORZERO, lab.env["RESAY_REDIS_URL"]]
    process = _start(lab, "tensorzero", command, {"RUST_LOG": "error"})

    def listening() -> re.Match | None:
        assert process.exit_code is None, process.log.read_text()
        return re.search(r"http://[\w.]+:(\d+)", process.log.read_text())

    members = {
        "model": "tensorzero::model_name::gpt-4o-mini",
        "tensorzero::cache_options": {"enabled": "on"},
    }
    port = int((await eventually(listening))[1])
    return Side("TensorZero", port, [process.pid], "/openai/v1/chat/completions", members)


async def start_nginx(lab: Lab) -> Side | None:
    """The floor of a hit: it keys a small body's bytes as they are, and understands none."""
    if not (program := shutil.which("nginx", path=f"{os.environ['PATH']}:/usr/sbin")):
        return None
    config, port = lab.folder / "nginx.conf", free_port()
    config.write_text(_NGINX_CONFIG.format(port=port, url=lab.provider.url))
    process = _start(lab, "nginx", [program, "-e", "stderr", "-p", lab.folder, "-c", config], {})
    await eventually(Service(lab.http, port).status)
    return Side("nginx", port, [process.pid])


def _start(lab: Lab, name: str, command: list, env: dict[str, str]) -> Process:
    process = Process(command, lab.folder / f"{name}-{lab.prefix}.log", os.environ | env)
    lab.stack.push_async_callback(process.stop, 0)
    return process


async def start_echo(lab: Lab) -> Process:
    await lab.declare("echo")
    command = [
        sys.executable,
        _HERE / "echo_worker.py",
        lab.env["RESAY_AMQP_URL"],
        lab.name("echo"),
    ]
    return _start(lab, "echo", command, {})


async def start_litellm(lab: Lab) -> Side:
    """One process, as resay's gateway is, with its Redis cache and a master key."""
    redis, port = urlsplit(lab.env["RESAY_REDIS_URL"]), free_port()
    model = {"model": "openai/gpt-4o-mini", "api_base": lab.provider.openai_url, "api_key": "none"}
    # Without max_messages it does not cache a conversation of more than four messages.
    cache = {
        "type": "redis",
        "host": redis.hostname,
        "port": redis.port,
        "ttl": 3600,
        "max_messages": None,
    }
    config = {
        "model_list": [{"model_name": "gpt-4o-mini", "litellm_params": model}],
        "litellm_settings": {"cache": True, "cache_params": cache, "telemetry": False},
        "general_settings": {"master_key": GATEWAY_KEY},
    }
    (lab.folder / "litellm.yaml").write_text(json.dumps(config))
    program = LITELLM_BIN / "litellm"
    command = [program, "--config", "litellm.yaml", "--host", "127.0.0.1", "--port", str(port)]
    process = _start(lab, "litellm", command, LITELLM_QUIET)
    service = Service(lab.http, port, process)

    async def alive() -> bool:
        assert process.exit_code is None, service.logs()
        return await service.status("/health/liveliness") == 200

    await eventually(alive, 180)
    return Side("LiteLLM", port, [process.pid])
