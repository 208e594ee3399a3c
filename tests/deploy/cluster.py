"""A real Kubernetes API server on loopback. It has no nodes, so no pod runs."""

import functools
import os
import secrets
import ssl
from contextlib import AsyncExitStack, asynccontextmanager, suppress

import aiohttp
import trustme
import yaml

from resay.cli.servers import free_port
from resay.cli.servers.process import Process
from tests.deploy.crds import CRDS
from tests.deploy.programs import program
from tests.support.lab import eventually, run_program


class Cluster:
    def __init__(self, http, folder):
        self._http = http
        self._env = {"HOME": str(folder), "KUBECONFIG": str(folder / "kubeconfig")}

    async def helm(self, *arguments):
        return await run_program(
            await program("helm"), *arguments, env=self._env | {"PATH": os.defpath}
        )

    async def get(self, path):
        async with self._http.get(path, raise_for_status=True) as response:
            return await response.json()

    async def has(self, path):
        with suppress(aiohttp.ClientError):
            async with self._http.get(path) as response:
                return response.status == 200
        return False

    async def create(self, path, resource):
        async with self._http.post(path, json=resource) as response:
            assert response.status == 201, await response.text()

    async def restricted_namespace(self):
        name = f"n{secrets.token_hex(4)}"
        labels = {
            f"pod-security.kubernetes.io/{mode}": "restricted" for mode in ("enforce", "warn")
        }
        await self.create("/api/v1/namespaces", {"metadata": {"name": name, "labels": labels}})
        return name


@asynccontextmanager
async def run_cluster(folder):
    port, token, authority = free_port(), secrets.token_hex(16), trustme.CA()
    url = f"https://127.0.0.1:{port}"
    _write_credentials(folder, url, token, authority)
    authority.configure_trust(trust := ssl.create_default_context())
    async with AsyncExitStack() as stack:
        etcd, etcd_url = await _start_etcd(folder)
        stack.push_async_callback(etcd.stop, 0)
        server = await _start_api_server(folder, port, etcd_url)
        stack.push_async_callback(server.stop, 0)
        headers = {"authorization": f"Bearer {token}"}
        http = aiohttp.ClientSession(
            url, connector=aiohttp.TCPConnector(ssl=trust), headers=headers
        )
        cluster = Cluster(await stack.enter_async_context(http), folder)
        await server.wait_until("kube-apiserver", functools.partial(cluster.has, "/readyz"))
        for crd in CRDS:
            await _define(cluster, crd)
        yield cluster


async def _define(cluster, crd):
    await cluster.create("/apis/apiextensions.k8s.io/v1/customresourcedefinitions", crd)
    spec = crd["spec"]
    path = f"/apis/{spec['group']}/{spec['versions'][0]['name']}/{spec['names']['plural']}"
    await eventually(lambda: cluster.has(path))


def _write_credentials(folder, url, token, authority):
    authority.cert_pem.write_to_path(folder / "ca.pem")
    certificate = authority.issue_cert("127.0.0.1")
    certificate.cert_chain_pems[0].write_to_path(folder / "cert.pem")
    certificate.private_key_pem.write_to_path(folder / "key.pem")
    (folder / "tokens.csv").write_text(f"{token},admin,1,system:masters\n")
    config = {
        "clusters": [{"name": "it", "cluster": {"server": url, "certificate-authority": "ca.pem"}}],
        "users": [{"name": "it", "user": {"token": token}}],
        "contexts": [{"name": "it", "context": {"cluster": "it", "user": "it"}}],
        "current-context": "it",
    }
    (folder / "kubeconfig").touch(0o600)
    (folder / "kubeconfig").write_text(yaml.safe_dump(config))


async def _start_etcd(folder):
    clients, peers = (f"http://127.0.0.1:{free_port()}" for _ in range(2))
    options = [
        *(f"--{name}-client-urls={clients}" for name in ("listen", "advertise")),
        *(f"--{name}-peer-urls={peers}" for name in ("listen", "initial-advertise")),
        f"--initial-cluster=default={peers}",
    ]
    return Process([await program("etcd"), *options], folder / "etcd.log"), clients


async def _start_api_server(folder, port, etcd_url):
    options = [
        f"--etcd-servers={etcd_url}",
        f"--secure-port={port}",
        "--bind-address=127.0.0.1",
        "--advertise-address=127.0.0.1",
        "--endpoint-reconciler-type=none",
        "--tls-cert-file=cert.pem",
        "--tls-private-key-file=key.pem",
        "--token-auth-file=tokens.csv",
        "--authorization-mode=RBAC",
        "--service-account-key-file=key.pem",
        "--service-account-signing-key-file=key.pem",
        "--service-account-issuer=resay-tests",
        "--service-cluster-ip-range=10.96.0.0/24",
    ]
    return Process([await program("kube-apiserver"), *options], folder / "apiserver.log")
