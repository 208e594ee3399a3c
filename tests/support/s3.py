"""A real S3 server on loopback."""

import os
import secrets
from contextlib import asynccontextmanager, suppress

import aiohttp

from resay.cli.servers import free_port
from resay.cli.servers.install import install
from resay.cli.servers.process import Process

USER, PASSWORD = "resay", "the-secret-of-the-bucket"


class S3:
    def __init__(self, port):
        self.port = port

    def url(self, path=None, *, port=None, bucket="team", password=PASSWORD):
        """With its credentials, so that the library looks for them nowhere else."""
        where = f"endpoint=http://127.0.0.1:{port or self.port}"
        who = f"access_key_id={USER}&secret_access_key={password}"
        return f"s3://{bucket}/{path or secrets.token_hex(4)}?{where}&{who}"

    async def is_ready(self):
        with suppress(aiohttp.ClientError):
            url = f"http://127.0.0.1:{self.port}/minio/health/cluster"
            async with aiohttp.request("GET", url) as reply:
                return reply.status == 200
        return False


@asynccontextmanager
async def run_s3(folder):
    program, server = await install("minio", "minio-server") / "bin/minio", S3(free_port())
    (folder / "data/team").mkdir(parents=True)
    env = {"MINIO_ROOT_USER": USER, "MINIO_ROOT_PASSWORD": PASSWORD, "HOME": str(folder)}
    env |= dict.fromkeys(("MINIO_UPDATE", "MINIO_BROWSER", "MINIO_CALLHOME_ENABLE"), "off")
    command = [program, "server", "--quiet", "--address", f"127.0.0.1:{server.port}", "data"]
    process = Process(command, folder / "minio.log", env | {"PATH": os.defpath})
    try:
        await process.wait_until("MinIO", server.is_ready)
        yield server
    finally:
        await process.stop(0)
