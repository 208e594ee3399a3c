"""Restarts, TLS, passwords, Redis Cluster, Sentinel and Valkey, each on real servers."""

import asyncio

import pytest
import trustme
from redis.asyncio import Redis as RedisClient

import resay
from resay.cli.servers import RabbitMQ, find_programs, free_port
from resay.cli.servers.install import install
from tests.support.bodies import EMBEDDINGS, all_ids, ask, outcomes, with_tool
from tests.support.lab import Lab, eventually, run_program


@pytest.fixture(scope="module")
def tls(tmp_path_factory):
    folder, authority = tmp_path_factory.mktemp("tls"), trustme.CA()
    issued = authority.issue_cert("127.0.0.1", "localhost")
    authority.cert_pem.write_to_path(folder / "ca.pem")
    issued.cert_chain_pems[0].write_to_path(folder / "cert.pem")
    issued.private_key_pem.write_to_path(folder / "key.pem")
    return folder


@pytest.fixture(scope="module")
async def broker(tmp_path_factory, tls):
    """A broker with a password, TLS and a small message limit, which the tests may restart."""
    tls_port = free_port()
    options = [
        *("default_user = app", "default_pass = p@ss/word", "max_message_size = 2000000"),
        f"listeners.ssl.1 = 127.0.0.1:{tls_port}",
        *(
            f"ssl_options.{name}file = {tls}/{file}.pem"
            for name, file in (("cacert", "ca"), ("cert", "cert"), ("key", "key"))
        ),
    ]
    server = RabbitMQ(await find_programs(), tmp_path_factory.mktemp("rabbitmq"), options=options)
    server.url = f"amqp://app:p%40ss%2Fword@127.0.0.1:{server.port}/"
    server.tls_url = f"amqps://app:p%40ss%2Fword@localhost:{tls_port}/?cafile={tls}/ca.pem"
    await server.start()
    yield server
    await server.stop(0)


@pytest.fixture
async def own_lab(broker, servers, tmp_path):
    async with Lab(broker.url, servers.redis.url, tmp_path) as lab:
        yield lab


async def works(lab):
    """Twins across two workers, a path id and a hit: every kind of Redis command that they use."""
    await lab.worker(), await lab.worker()
    client = await lab.client()
    lab.provider.make_id = lambda *_: None
    twins = await asyncio.gather(*(client.run().request(with_tool(str(n % 10))) for n in range(40)))
    assert (outcomes(twins).count("miss"), lab.provider.calls) == (10, 10)
    assert all("/attempt-1/" in made for made in all_ids(twins))
    assert outcomes([await client.request(with_tool("0"))]) == ["hit"]
    return client


async def test_amqp_over_tls_with_a_password(own_lab, broker):
    own_lab.configure(amqp_url=broker.tls_url)
    await works(own_lab)
    untrusted = broker.tls_url.partition("?")[0]
    with pytest.raises(resay.BrokerDown, match="Cert"):
        await own_lab.stack.enter_async_context(resay.connect(untrusted, connect_timeout=1))


async def test_a_wrong_amqp_password_stops_start_up(own_lab, broker):
    wrong = f"amqp://app:hunter2@127.0.0.1:{broker.port}/"
    for command in ("worker", "gateway"):
        ports = {"RESAY_METRICS_PORT": "0", "RESAY_GATEWAY_PORT": "0"}
        code, _, said = await own_lab.cli(command, RESAY_AMQP_URL=wrong, **ports)
        assert (code, "RESAY_AMQP_URL" in said, "hunter2" in said) == (2, True, False)


async def test_past_the_brokers_own_limit_there_is_an_error_and_no_closed_channel(own_lab):
    worker, client = await own_lab.worker(), await own_lab.client()
    with pytest.raises(resay.Refused, match="max_message_size"):
        await client.request(ask("x" * 3_000_000))
    large = await client.request(
        ask("a", EMBEDDINGS, dimensions=300_000), api=EMBEDDINGS, check=False
    )
    assert (large.error.code, "max_message_size" in large.error.message) == (
        "result_too_large",
        True,
    )
    assert await worker.ready()
    assert (await client.request(ask())).status == "ok"


async def test_a_result_that_is_too_large_for_the_broker_is_counted_as_that_error(own_lab):
    worker, client = await own_lab.worker(), await own_lab.client()
    for _ in ("a miss", "a hit"):
        await client.request(ask("a", EMBEDDINGS, dimensions=300_000), api=EMBEDDINGS, check=False)
    await worker.until("resay_errors_total", 2, code="result_too_large")
    assert await worker.metric("resay_requests_total") == 2
    assert await worker.metric("resay_tokens_spent_total") > 0
    assert await worker.metric("resay_tokens_saved_total") == 0


async def test_everything_waits_for_the_broker_and_recovers_from_its_restart(own_lab, broker):
    lab, provider = own_lab, own_lab.provider
    worker, client = await lab.spawn(), await lab.client()
    provider.hold()
    waiting = asyncio.gather(*(client.request(ask(str(n))) for n in range(10)))
    await provider.wait_for_calls(10)
    await broker.stop()
    provider.release()
    sent_meanwhile = asyncio.create_task(client.request(ask("meanwhile")))
    new_client = asyncio.create_task(lab.client(connect_timeout=120))
    new_worker, gateway = await lab.spawn(wait=False), await lab.spawn("gateway")
    assert await worker.status() == 503
    await worker.until("resay_queue_consumers", 0)
    await broker.start()
    assert {result.status for result in [*await waiting, await sent_meanwhile]} == {"ok"}
    assert outcomes([await (await new_client).request(ask("0"))]) == ["hit"]
    await eventually(new_worker.ready), await eventually(worker.ready)
    async with lab.http.post(gateway.url + "/v1/chat/completions", json=ask("after")) as reply:
        assert reply.headers["x-resay-cache"] == "miss"
    assert provider.calls == 12


def tls_options(tls, port):
    files = {"cert": "cert", "key": "key", "ca-cert": "ca"}
    named = [f"tls-{name}-file {tls}/{file}.pem" for name, file in files.items()]
    return [f"tls-port {port}", "tls-auth-clients no", *named]


async def test_redis_over_tls_with_a_password(lab, tls):
    port = free_port()
    plain = await lab.start_redis("requirepass p@ss", *tls_options(tls, port))
    lab.configure(redis_url=f"rediss://:p%40ss@127.0.0.1:{port}/0?ssl_ca_certs={tls}/ca.pem")
    await works(lab)
    with pytest.raises(resay.ConfigError, match="RESAY_REDIS_URL"):
        await lab.worker(RESAY_REDIS_URL=plain.url.replace("//", "//:wrong@"))


async def test_valkey(lab):
    program = await install("valkey", "valkey-server") / "bin/valkey-server"
    lab.configure(redis_url=(await lab.start_redis(program=program)).url)
    await works(lab)


async def test_redis_cluster_over_tls_with_a_password(lab, tls):
    ports = [free_port() for _ in range(3)]
    for port in ports:
        cluster = ["cluster-enabled yes", "tls-cluster yes", f"cluster-port {free_port()}"]
        await lab.start_redis("requirepass secret", *cluster, *tls_options(tls, port))
    nodes = [f"127.0.0.1:{port}" for port in ports]
    cli = [
        (await find_programs()).redis.with_name("redis-cli"),
        "-a",
        "secret",
        "--tls",
        "--cacert",
        tls / "ca.pem",
    ]
    assert (await run_program(*cli, "--cluster", "create", *nodes, "--cluster-yes")).code == 0
    for port in ports:

        async def formed(port=port):
            return (
                "cluster_state:ok" in (await run_program(*cli, "-p", port, "cluster", "info")).out
            )

        await eventually(formed)
    lab.configure(redis_url=f"rediss+cluster://:secret@{','.join(nodes)}?ssl_ca_certs={tls}/ca.pem")
    await works(lab)
    sizes = [int((await run_program(*cli, "-p", port, "dbsize")).out) for port in ports]
    assert min(sizes) > 0


async def test_sentinel_finds_the_new_master(lab):
    passwords = ["requirepass secret", "masterauth secret", "repl-diskless-sync-delay 0"]
    master = await lab.start_redis(*passwords)
    replica = await lab.start_redis(*passwords, f"replicaof 127.0.0.1 {master.port}")
    copy = RedisClient(host="127.0.0.1", port=replica.port, password="secret")
    lab.stack.push_async_callback(copy.aclose)

    async def linked():
        return (await copy.info())["master_link_status"] == "up"

    await eventually(linked)
    watch = [
        f"monitor cache 127.0.0.1 {master.port} 1",
        "auth-pass cache secret",
        "down-after-milliseconds cache 1000",
    ]
    program = lab.folder / "redis-sentinel"  # under this name the server runs as a Sentinel
    program.symlink_to((await find_programs()).redis)
    lines = ["requirepass watcher", *(f"sentinel {line}" for line in watch)]
    sentinel = await lab.start_redis(*lines, program=program)
    hosts = f"127.0.0.1:{free_port()},127.0.0.1:{sentinel.port}"  # the first is away
    options = "sentinel_password=watcher&health_check_interval=30"
    lab.configure(redis_url=f"redis+sentinel://:secret@{hosts}/cache/0?{options}")
    client = await works(lab)

    async def copied():
        return len(await copy.keys("*:answer:*")) == 10

    await eventually(copied)
    await master.stop(0)

    async def hits_again():
        return (await client.request(with_tool("0"), cache="only", check=False)).status == "ok"

    await eventually(hits_again, 60)
    assert (await copy.info())["role"] == "master"
