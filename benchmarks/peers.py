"""Starts what resay is measured beside."""

import json
import os
import sys
from pathlib import Path
from urllib.parse import urlsplit

from benchmarks.load import GATEWAY_KEY
from resay.local import free_port
from resay.local.process import Process
from tests.support.lab import Lab, Service, eventually

_HERE = Path(__file__).parent


async def start_echo(lab: Lab) -> Process:
    await lab.declare("echo")
    command = [
        sys.executable,
        _HERE / "echo_worker.py",
        lab.env["RESAY_AMQP_URL"],
        lab.name("echo"),
    ]
    process = Process(command, lab.folder / "echo.log")
    lab.stack.push_async_callback(process.stop, 0)
    return process


async def start_litellm(lab: Lab) -> Service:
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
    program = _HERE.parent / ".venv-litellm/bin/litellm"
    command = [program, "--config", "litellm.yaml", "--host", "127.0.0.1", "--port", str(port)]
    offline = {
        "LITELLM_LOCAL_MODEL_COST_MAP": "True",
        "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True",
    }
    quiet = {"LITELLM_LOG": "ERROR", "LITELLM_MODE": "PRODUCTION", "DO_NOT_TRACK": "1"}
    process = Process(command, lab.folder / "litellm.log", os.environ | offline | quiet)
    lab.stack.push_async_callback(process.stop, 0)
    service = Service(lab.http, port, process)

    async def alive() -> bool:
        assert process.exit_code is None, service.logs()
        return await service.status("/health/liveliness") == 200

    await eventually(alive, 180)
    return service
