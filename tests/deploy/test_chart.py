"""The Helm chart on a real API server, and what it renders on real processes."""

import json
import re
import tomllib

import msgspec
import pytest
import yaml

from resay.backends.broker.queues import Queues
from resay.core.settings import BUILT_IN, endpoints_of, load_settings
from resay.core.settings.schema import (
    EndpointSettings,
    Fallback,
    GatewayKey,
    Namespace,
    Price,
    Provider,
    Settings,
)
from tests.deploy.collector import run_collector
from tests.deploy.containers import Container, assert_miss_then_hit, chat, start
from tests.deploy.programs import ROOT, output_of
from tests.support.bodies import ask

CHART = ROOT / "helm/resay"
EVERY_OPTION = ("-f", ROOT / "tests/deploy/every-option.yaml")
COMPONENTS = ("worker", "gateway")


class Release:
    def __init__(self, cluster, namespace):
        self.namespace = namespace
        self._cluster = cluster

    async def attempt(self, *options):
        return await self._cluster.helm(
            "upgrade", "--install", "a", CHART, "-n", self.namespace, *options
        )

    async def apply(self, *options):
        """Install or upgrade. Any warning, such as one of Pod Security, fails."""
        ran = await self.attempt(*options)
        assert (ran.code, ran.err) == (0, "")
        manifest = await self._cluster.helm("get", "manifest", "a", "-n", self.namespace)
        self.resources = [each for each in yaml.safe_load_all(manifest.out) if each]
        return ran.out

    def of_kind(self, kind):
        return [each for each in self.resources if each["kind"] == kind]

    async def deployment(self, component):
        path = f"/apis/apps/v1/namespaces/{self.namespace}/deployments/a-resay-{component}"
        return await self._cluster.get(path)

    async def pod(self, component):
        return (await self.deployment(component))["spec"]["template"]

    async def config_map(self, name="a-resay"):
        path = f"/api/v1/namespaces/{self.namespace}/configmaps/{name}"
        return (await self._cluster.get(path))["data"]

    async def container(self, component, secrets):
        """What a kubelet would start, from what the API server holds."""
        pod = (await self.pod(component))["spec"]
        (container,) = pod["containers"]
        volume, mount = pod["volumes"][0], container["volumeMounts"][0]
        assert volume["name"] == mount["name"]
        data = await self.config_map(volume["configMap"]["name"])
        files = {f"{mount['mountPath']}/{name}": text for name, text in data.items()}
        env = dict(resolve(container["env"], secrets))
        return Container(container["args"], env, files, container["ports"][0]["containerPort"])


def resolve(variables, secrets):
    for variable in variables:
        if "value" in variable:
            yield variable["name"], variable["value"]
            continue
        source = variable["valueFrom"]["secretKeyRef"]
        if source["key"] in secrets[source["name"]] or not source["optional"]:
            yield variable["name"], secrets[source["name"]][source["key"]]


def secrets_for(lab, **more):
    urls = {name: lab.env[name] for name in ("RESAY_AMQP_URL", "RESAY_REDIS_URL")}
    return {"resay": urls | more, "vllm": {"token": "local-key"}}


async def run_pods(lab, image, release, secrets, addresses):
    """Start both, ask each one's probes, and give the gateway."""
    for component in COMPONENTS:
        service = await start(lab, image, await release.container(component, secrets), addresses)
        (container,) = (await release.pod(component))["spec"]["containers"]
        for probe in ("startupProbe", "readinessProbe", "livenessProbe"):
            assert container[probe]["httpGet"]["port"] == container["ports"][0]["name"]
            assert await service.status(container[probe]["httpGet"]["path"]) == 200
    return service


@pytest.fixture
async def release(cluster):
    return Release(cluster, await cluster.restricted_namespace())


@pytest.fixture(scope="module")
async def full(cluster):
    release = Release(cluster, await cluster.restricted_namespace())
    await release.apply(*EVERY_OPTION)
    return release


async def test_the_chart_passes_lint(cluster):
    ran = await cluster.helm("lint", "--strict", CHART, *EVERY_OPTION)
    assert ran.code == 0, ran.out


async def test_default_values_start_a_worker_and_a_gateway_that_answer(lab, image, release):
    notes = await release.apply()
    assert "Secret resay, key RESAY_GATEWAY_KEY\n" in notes
    secrets = secrets_for(lab, RESAY_GATEWAY_KEY="door-key", OPENAI_API_KEY="paid-key")

    gateway = await run_pods(lab, image, release, secrets, {})

    await assert_miss_then_hit(lab, gateway, "gpt-4o-mini", "door-key")
    assert lab.provider.requests[0].headers["authorization"] == "Bearer paid-key"
    assert (await chat(lab, gateway, ask()))[0] == 401


async def test_every_option_starts_a_worker_and_a_gateway_that_answer(lab, image, full):
    collector = await lab.stack.enter_async_context(run_collector())
    addresses = {"http://vllm:8000": lab.provider.url, "http://collector:4318": collector.url}
    addresses["/etc/resay-keys"] = str(lab.folder)
    (lab.folder / "two").write_text("second-key")
    secrets = secrets_for(lab, EVALS_KEY="evals-key", LOCAL_TOKEN="token", SPARE_KEY="spare-key")

    gateway = await run_pods(lab, image, full, secrets, addresses)

    await assert_miss_then_hit(lab, gateway, "llama-3", "evals-key")
    sent = lab.provider.requests[0].headers
    assert (sent["api-key"], sent["x-token"]) == ("local-key", "token")
    assert await gateway.process.stop() == 0
    assert {span.service for span in collector.spans} >= {"resay-gateway"}


async def test_the_usual_values_reach_the_pod_that_they_are_for(full):
    worker, gateway = [await full.pod(component) for component in COMPONENTS]
    assert {"tier": "batch", "team": "platform"}.items() <= worker["metadata"]["labels"].items()
    assert worker["metadata"]["labels"]["app.kubernetes.io/name"] == "resay"
    assert worker["metadata"]["annotations"]["owner"] == "platform"
    assert worker["spec"]["priorityClassName"] == "high"
    context, [container] = worker["spec"]["securityContext"], worker["spec"]["containers"]
    assert (context["fsGroup"], context["runAsUser"], context["runAsNonRoot"]) == (2000, 1000, True)
    assert container["securityContext"]["readOnlyRootFilesystem"] is False
    assert container["securityContext"]["capabilities"] == {"drop": ["ALL"]}
    assert container["envFrom"] == [{"configMapRef": {"name": "proxies"}}]
    assert "/scratch" in [each["mountPath"] for each in container["volumeMounts"]]
    assert not re.search("scratch|proxies|tier|fsGroup", json.dumps(gateway))
    for kind in ("Deployment", "Service", "Ingress", "ConfigMap", "ScaledObject"):
        for metadata in (each["metadata"] for each in full.of_kind(kind)):
            assert metadata["labels"]["team"] == metadata["annotations"]["owner"] == "platform"


@pytest.mark.parametrize(
    ("value", "ending"), [("nameOverride", "-llm"), ("fullnameOverride", "llm")]
)
async def test_names_can_be_overridden(release, value, ending):
    await release.apply("--set", f"{value}=llm")
    names = [each["metadata"]["name"] for each in release.of_kind("Deployment")]
    assert all(name.endswith((f"{ending}-worker", f"{ending}-gateway")) for name in names)
    assert [name.startswith("llm") for name in names] == [value == "fullnameOverride"] * 2


async def test_only_workers_mount_the_key_files(full):
    for component in COMPONENTS:
        volumes = (await full.pod(component))["spec"]["volumes"]
        mounted = [each["secret"]["secretName"] for each in volumes if "secret" in each]
        assert mounted == (["provider-keys"] if component == "worker" else [])


async def test_it_upgrades_to_every_option_and_back(release):
    await release.apply()
    plain = release.resources
    await release.apply(*EVERY_OPTION)
    templates = "".join(path.read_text() for path in CHART.glob("templates/*.yaml"))
    all_kinds = set(re.findall(r"^kind: (\w+)", templates, re.M))
    assert {each["kind"] for each in release.resources} == all_kinds
    await release.apply(*EVERY_OPTION, "--set", "worker.keda.maxReplicas=3,image.digest=")
    await release.apply("--reset-values")
    assert release.resources == plain


async def test_pods_roll_when_settings_change_and_only_then(release):
    async def pods_after(*options):
        await release.apply(*options)
        return [await release.pod(component) for component in COMPONENTS]

    before = await pods_after()
    assert await pods_after("--set", "worker.replicas=5") == before
    after = await pods_after("--set", "settings.ttl_s=60")
    assert after[0] != before[0] and after[1] != before[1]


async def test_the_api_server_catches_what_these_checks_rely_on(release):
    volume = {"name": "host", "hostPath": {"path": "/data"}}
    ran = await release.attempt("--set-json", f"extraVolumes={json.dumps([volume])}")
    assert "would violate PodSecurity" in ran.err
    ran = await release.attempt("--reset-values", "--set", "worker.affinity.nodeAfinity.a=b")
    assert ran.code != 0 and "nodeAfinity" in ran.err


async def test_a_bucket_with_no_credentials_in_its_url_is_a_setting(cluster):
    url = "s3://team-cache/resay?region=eu-west-1"  # only rendered: no process is given it
    assert url in (await cluster.helm("template", CHART, "--set", f"settings.bucket_url={url}")).out


async def test_settings_arrive_as_they_were_written(full):
    written = yaml.safe_load(EVERY_OPTION[1].read_text())["settings"]
    assert tomllib.loads((await full.config_map())["resay.toml"]) == written


@pytest.mark.parametrize("component", COMPONENTS)
async def test_a_pod_has_time_to_drain_and_no_service_links(full, component):
    pod = (await full.pod(component))["spec"]
    drain_s = tomllib.loads((await full.config_map())["resay.toml"])["drain_s"]
    assert pod["terminationGracePeriodSeconds"] >= drain_s + 30
    assert pod["enableServiceLinks"] is False


async def test_each_pod_gets_only_its_own_credentials(full):
    async def from_secrets(component):
        (container,) = (await full.pod(component))["spec"]["containers"]
        return {each["name"] for each in container["env"] if "valueFrom" in each}

    worker, gateway = [await from_secrets(component) for component in COMPONENTS]
    assert worker - gateway == {
        "OPENAI_API_KEY",
        "ANTHROPIC_API_KEY",
        "GEMINI_API_KEY",
        "LOCAL_KEY",
        "LOCAL_TOKEN",
        "SPARE_KEY",
    }
    assert gateway - worker == {"RESAY_GATEWAY_KEY", "EVALS_KEY"}


def selected(labels, resources, where=lambda resource: resource):
    return [
        each["metadata"]["name"]
        for each in resources
        if labels.items() <= where(each)["metadata"]["labels"].items()
    ]


def test_each_selector_finds_what_it_is_named_after(full):
    selectors = {
        "Service": lambda spec: spec["selector"],
        "PodDisruptionBudget": lambda spec: spec["selector"]["matchLabels"],
        "NetworkPolicy": lambda spec: spec["podSelector"]["matchLabels"],
    }
    names, deployments = ["a-resay-worker", "a-resay-gateway"], full.of_kind("Deployment")
    for kind, selector in selectors.items():
        found = {
            each["metadata"]["name"]: selected(
                selector(each["spec"]), deployments, lambda it: it["spec"]["template"]
            )
            for each in full.of_kind(kind)
        }
        assert found == {name: [name] for name in names}, kind
    monitor = full.of_kind("ServiceMonitor")[0]["spec"]
    assert selected(monitor["selector"]["matchLabels"], full.of_kind("Service")) == names


async def test_keda_watches_every_queue_that_workers_consume(full, tmp_path):
    (tmp_path / "resay.toml").write_text((await full.config_map())["resay.toml"])
    settings = load_settings({"RESAY_CONFIG": str(tmp_path / "resay.toml")})
    queues = Queues(settings.prefix)
    wanted = {
        queues.dispatch(name, team).name: sum(
            each.settings.concurrency for each in endpoints_of(it)
        )
        for name, it in settings.providers.items()
        for team in settings.teams
    }

    triggers = [each["metadata"] for each in full.of_kind("ScaledObject")[0]["spec"]["triggers"]]

    targets = {each["queueName"]: int(each["value"]) for each in triggers}
    assert targets == wanted | {queues.requests.name: 500}
    counting = {(each["protocol"], each["excludeUnacknowledged"]) for each in triggers}
    assert counting == {("http", "false")}
    assert not any("replicas" in each["spec"] for each in full.of_kind("Deployment"))


async def test_keda_is_given_a_private_authority(full):
    _, ca, tls = full.of_kind("TriggerAuthentication")[0]["spec"]["secretTargetRef"]
    assert ca == {"parameter": "ca", "name": "broker", "key": "ca.crt"}
    [secret] = full.of_kind("Secret")
    assert (tls["parameter"], tls["name"]) == ("tls", secret["metadata"]["name"])
    assert secret["stringData"][tls["key"]] == "enable"


@pytest.mark.parametrize("count", [16, 17])
async def test_keda_names_only_the_queues_that_workers_make_at_their_start(release, count):
    teams = {f"team-{number}": {"share": 1} for number in range(count)}
    named = f"settings.namespaces={json.dumps(teams)}"
    await release.apply("--set", "worker.keda.enabled=true", "--set-json", named)
    triggers = [each["metadata"] for each in release.of_kind("ScaledObject")[0]["spec"]["triggers"]]
    queues = Queues("resay", ["*", *teams])
    exact = {each["queueName"] for each in triggers if "useRegex" not in each}
    patterns = [each["queueName"] for each in triggers if "useRegex" in each]
    assert exact <= {each.name for each in queues.consumed(BUILT_IN)}
    for name in (queues.dispatch("openai", team).name for team in ("*", *teams)):
        assert (name in exact) + sum(bool(re.search(each, name)) for each in patterns) == 1


async def test_the_other_side_of_each_switch_installs(release):
    switches = "gateway.enabled=false,worker.keda.protocol=amqp,user=null"
    nobody = "networkPolicy.metricsFrom=[]"
    await release.apply(*EVERY_OPTION, "--set", switches, "--set-json", nobody)
    assert not [each for each in release.resources if "gateway" in each["metadata"]["name"]]
    source, *_ = release.of_kind("TriggerAuthentication")[0]["spec"]["secretTargetRef"]
    assert source["key"] == "RESAY_AMQP_URL"
    assert "runAsGroup" not in (await release.pod("worker"))["spec"]["securityContext"]
    assert "ingress" not in release.of_kind("NetworkPolicy")[0]["spec"]


def test_the_ingress_does_not_expose_metrics(full):
    (rule,) = full.of_kind("Ingress")[0]["spec"]["rules"]
    paths = [each["path"] for each in rule["http"]["paths"]]
    apis = ["/v1", "/v1alpha", "/v1beta", "/v1beta1", "/v2", "/model", "/openai", "/upload"]
    assert paths == [*apis, "/ns", "/mode", "/fallbacks", "/run", "/sample", "/within"]


async def test_the_alerts_look_only_at_their_own_release(full, promtool, tmp_path):
    spec = full.of_kind("PrometheusRule")[0]["spec"]
    (tmp_path / "rules.yml").write_text(yaml.safe_dump(spec))
    await output_of(promtool, "check", "rules", tmp_path / "rules.yml")
    rules = spec["groups"][0]["rules"]
    written = yaml.safe_load((CHART / "files/alerts.yml").read_text())["groups"][0]["rules"]
    left_out = {rule["alert"] for rule in written} - {rule["alert"] for rule in rules}
    assert left_out == {"ResayAttemptConflicts"}
    here = rf'\{{namespace="{full.namespace}", job=~?"a-resay-'
    for rule in rules:
        assert not re.search(rf"resay_(?!namespace\b)\w+\b(?!{here})", rule["expr"]), rule["alert"]
        assert rule["labels"]["namespace"] == full.namespace


async def test_the_dashboard_arrives_whole(full):
    shipped = (await full.config_map("a-resay-dashboard"))["resay.json"]
    assert json.loads(shipped) == json.loads((CHART / "files/dashboard.json").read_text())


@pytest.mark.parametrize(
    ("value", "named"),
    [
        ("worker.replica=3", "replica"),
        ("settings.ttl=5", "ttl"),
        ("settings.on_cache_down=maybe", "on_cache_down"),
        ("settings.amqp_url=amqp://user:password@broker/", "amqp_url"),
        ("settings.providers.x.base_url=https://user:password@llm/v1", "base_url"),
        ("settings.providers.openai.api_key_env=sk-123", "api_key_env"),
        ("settings.providers.x.concurrency=4", "providers.x.base_url is missing"),
        ("worker.keda.minReplicas=0", "minReplicas"),
        ("worker.keda.minReplicas=11", "worker.keda.minReplicas is above"),
        ("gateway.autoscaling.minReplicas=11", "autoscaling.minReplicas is above"),
        ("gateway.ingress.host=", "gateway.ingress.host is missing"),
        ("prometheusRule.without={ResayBacklogs}", "ResayBacklogs"),
        ("user=0", "user"),
        ("settings.bucket_url=s3://a?secret_access_key=b", "bucket_url"),
    ],
)
async def test_a_bad_value_is_refused_by_name(cluster, value, named):
    ran = await cluster.helm("template", CHART, *EVERY_OPTION, "--set", value)
    assert ran.code != 0 and named in ran.err


def test_the_schema_knows_every_setting():
    schema = json.loads((CHART / "values.schema.json").read_text())
    left_out = {"amqp_url", "redis_url", "cache_file"}  # it always uses the servers
    left_out |= {f"{a}_{b}" for a in ("metrics", "gateway") for b in ("host", "port")}
    left_out.add("sessions_redis_url")  # only a user's own programs keep sessions
    tables = schema["definitions"] | {"Settings": schema["properties"]["settings"]}
    for kind in (Settings, Provider, EndpointSettings, Fallback, Price, GatewayKey, Namespace):
        names = {each.name for each in msgspec.structs.fields(kind)} - left_out
        assert tables[kind.__name__]["properties"].keys() == names, "update values.schema.json"


def test_the_chart_has_the_package_s_version():
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    assert yaml.safe_load((CHART / "Chart.yaml").read_text())["appVersion"] == version


async def test_only_the_workers_get_a_clouds_identity(release):
    role = {"eks.amazonaws.com/role-arn": "arn:aws:iam::123456789012:role/resay"}
    locked = {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}}
    worker = {"serviceAccount": {"create": True, "annotations": role}}
    worker["extraContainers"] = [{"name": "proxy", "image": "proxy:1", "securityContext": locked}]
    await release.apply(
        *(f"--set-json=worker.{name}={json.dumps(v)}" for name, v in worker.items())
    )
    [account] = release.of_kind("ServiceAccount")
    workers, gateways = [(await release.pod(each))["spec"] for each in COMPONENTS]
    assert role.items() <= account["metadata"]["annotations"].items()
    assert workers["serviceAccountName"] == account["metadata"]["name"]
    assert "serviceAccountName" not in gateways
    assert [each["name"] for each in workers["containers"]] == ["worker", "proxy"]


@pytest.mark.parametrize(
    ("page", "rendered"), [("deploying", "LOCAL_KEY"), ("clouds", "eks.amazonaws.com/role-arn")]
)
async def test_the_manual_s_values_install(release, tmp_path, page, rendered):
    text = (ROOT / f"docs/how-to/{page}.md").read_text()
    (tmp_path / "values.yaml").write_text(re.search("```yaml\n(.*?)```", text, re.S)[1])
    await release.apply("-f", tmp_path / "values.yaml")
    assert rendered in json.dumps(release.resources)
