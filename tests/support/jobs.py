"""`resay batch`, as its user runs it."""

import asyncio
import json
import os

from tests.support.bodies import ask
from tests.support.lab import RESAY


def line(name, text=None, **more):
    body = ask(text or name, **more)
    return {"custom_id": name, "method": "POST", "url": "/v1/chat/completions", "body": body}


def write(lab, lines):
    texts = [each if isinstance(each, str) else json.dumps(each) for each in lines]
    (lab.folder / "in.jsonl").write_text("\n".join(texts) + "\n")


def output(lab, name="out.jsonl"):
    """By id, none of which may be there twice."""
    lines = [json.loads(each) for each in (lab.folder / name).read_bytes().splitlines()]
    by_id = {each.get("custom_id") or each["id"]: each for each in lines}
    assert len(by_id) == len(lines)
    return by_id


def said(result):
    return result["response"]["body"]["choices"][0]["message"]["content"]


async def batch(lab, *options):
    ran = await lab.cli("batch", "in.jsonl", "-o", "out.jsonl", "--json", *options)
    assert "Traceback" not in ran.err
    return ran, json.loads(ran.out or "null")


async def start_batch(lab, *options):
    command = [*RESAY, "batch", "in.jsonl", "-o", "out.jsonl", *options]
    child = await asyncio.create_subprocess_exec(*command, env=os.environ | lab.env, cwd=lab.folder)

    async def end():
        if child.returncode is None:
            child.kill()
            await child.wait()

    lab.stack.push_async_callback(end)
    return child
