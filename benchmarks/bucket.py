"""What a bucket adds to a hit in Redis, and what a hit in the bucket costs."""

import itertools
import tempfile
from pathlib import Path

import certifi

from benchmarks import workload
from benchmarks.load import Bench, Http, Round, drive, encoded, median
from benchmarks.table import Row, described
from tests.support.lab import Service
from tests.support.s3 import run_s3

DISTINCT = 1000


async def bucket(lab: Bench) -> list[Row]:
    bodies = [encoded(workload.request(number)) for number in range(DISTINCT)]

    async def ask(gateway: Service, asked, seconds: float) -> Round:
        async with Http(gateway.port, "/v1/chat/completions") as send:
            return await drive([send], asked, [gateway.process.pid], seconds, b"tool_calls")

    async def from_bucket(gateway: Service) -> Round:
        await lab.redis.delete(*await lab.keys("answer"))
        return await ask(gateway, bodies, 300)

    with tempfile.TemporaryDirectory() as folder:
        async with run_s3(Path(folder)) as s3:
            setting = {"RESAY_BUCKET_URL": s3.url(), "SSL_CERT_FILE": certifi.where()}
            await lab.spawn(**setting)
            sides = [await lab.spawn("gateway", **setting), await lab.spawn("gateway")]
            await ask(sides[0], bodies, 300)
            rounds = [
                [
                    await from_bucket(sides[0]),
                    *[await ask(side, itertools.cycle(bodies), 1) for side in sides],
                ]
                for _ in range(lab.rounds)
            ]
    assert lab.provider.calls == DISTINCT, "a hit called the provider"
    far, near, plain = map(median, zip(*rounds, strict=True))
    beside, ratio = f"no bucket: {described(plain)}", near.cpu_us / plain.cpu_us
    return [
        Row(
            "Gateway hit in Redis, one at a time, with a bucket",
            *(described(near), beside, f"{ratio:.2f} times its CPU", "at most 1.1", ratio <= 1.1),
        ),
        Row(
            "Gateway hit in the bucket, one at a time, on a local MinIO",
            *(
                described(far),
                "",
                f"{far.cpu_us / plain.cpu_us:.1f} times a hit in Redis",
                "",
                None,
            ),
        ),
    ]
