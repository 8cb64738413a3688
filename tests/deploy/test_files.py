"""The deployment files, as far as they can be checked with no container engine or cluster."""

import asyncio
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from psycopg.conninfo import conninfo_to_dict

from proxy.config.checks import check_exposure
from proxy.config.load import Source
from tests.support.blocks import ask
from tests.support.proxies import eventually, program
from tests.support.upstream import streams

DEPLOY = Path(__file__).parents[2] / "deploy"


def run(name, *arguments):
    done = subprocess.run([program(name), *map(str, arguments)], capture_output=True, text=True, timeout=60)
    assert done.returncode == 0, done.stderr
    return done


@pytest.mark.parametrize("path", sorted(DEPLOY.rglob("*.toml")), ids=lambda path: path.name)
def test_each_config_is_valid_for_a_public_port(path):
    config = Source(path, dict.fromkeys(("ANTHROPIC_API_KEY", "OPENAI_API_KEY", "CI_KEY"), "x")).load()
    check_exposure(config, "0.0.0.0")
    assert config.default_provider == "anthropic"


def test_compose():
    resolved = run("docker-compose", "-f", DEPLOY / "compose.yaml", "--profile", "load", "config").stdout
    services = yaml.safe_load(resolved)["services"]
    assert set(services) == {"seamline", "postgres", "prometheus", "grafana", "simulator", "load"}
    mounts = [mount for service in services.values() for mount in service.get("volumes", ()) if mount["type"] == "bind"]
    assert mounts and all(Path(mount["source"]).exists() for mount in mounts)
    # PostgreSQL asks for no password, so nothing but the proxy may be able to reach it.
    assert services["postgres"]["network_mode"] == "none" and "ports" not in services["postgres"]
    sharing = {
        name: mount["target"]
        for name, service in services.items()
        for mount in service.get("volumes", ())
        if mount["source"] == "ledger-socket"
    }
    folder = conninfo_to_dict(Source(DEPLOY / "compose.seamline.toml").load().server.ledger)["host"]
    assert sharing == {"seamline": folder, "postgres": folder}


@pytest.fixture(scope="module")
def cluster():
    """Each object by its kind and name."""
    objects = yaml.safe_load_all(run("kubectl", "kustomize", DEPLOY / "kubernetes").stdout)
    return {(item["kind"], item["metadata"]["name"]): item for item in objects}


@pytest.fixture
def server(cluster):
    return Source().load(cluster["ConfigMap", "seamline"]["data"]["seamline.toml"]).server


def test_kubernetes_agrees_with_its_config(cluster, server):
    pod = cluster["Deployment", "seamline"]["spec"]["template"]["spec"]
    assert [port["containerPort"] for port in pod["containers"][0]["ports"]] == [server.port, server.metrics_port]
    assert pod["terminationGracePeriodSeconds"] > server.drain_seconds + 10
    (rule,) = cluster["HTTPRoute", "seamline"]["spec"]["rules"]
    assert rule["backendRefs"] == [{"name": "seamline", "port": server.port}] and rule["timeouts"] == {"request": "0s"}
    assert rule["matches"] == [{"path": {"type": "PathPrefix", "value": "/v1"}}]


def test_each_selector_finds_its_own_pods_alone(cluster):
    pods = {name: item["spec"]["template"] for (_, name), item in cluster.items() if "template" in item.get("spec", ())}
    for (kind, name), item in cluster.items():
        if kind in ("Deployment", "StatefulSet", "Service", "PodDisruptionBudget"):
            wanted = item["spec"]["selector"].get("matchLabels", item["spec"]["selector"]).items()
            assert [owner for owner, pod in pods.items() if wanted <= pod["metadata"]["labels"].items()] == [name]
    scraped = cluster["ServiceMonitor", "seamline"]["spec"]["selector"]["matchLabels"]
    assert cluster["Service", "seamline"]["metadata"]["labels"] == scraped


def test_the_ledgers_password_is_in_one_secret_and_nowhere_else(cluster, server):
    def environment(kind, name):
        return {
            entry["name"]: entry.get("value") or entry["valueFrom"]
            for entry in cluster[kind, name]["spec"]["template"]["spec"]["containers"][0]["env"]
        }

    ledger = conninfo_to_dict(server.ledger)
    proxy, database = environment("Deployment", "seamline"), environment("StatefulSet", ledger["host"])
    assert "password" not in ledger and ("Service", ledger["host"]) in cluster
    assert ledger["user"] == ledger["dbname"] == database["POSTGRES_USER"]
    assert proxy["PGPASSWORD"] == database["POSTGRES_PASSWORD"] and "secretKeyRef" in proxy["PGPASSWORD"]


def test_systemd(tmp_path):
    unit = tmp_path / "seamline.service"
    unit.write_text((DEPLOY / unit.name).read_text().replace("/opt/seamline", sys.prefix))
    assert "seamline.service" not in run("systemd-analyze", "verify", unit).stderr


async def test_the_units_stop_waits_for_the_drain(spawn, upstream):
    (line,) = re.findall(r"^ExecStop=(.*)", (DEPLOY / "seamline.service").read_text(), re.MULTILINE)
    proxy = await spawn("--upstream", upstream.url, environ={"SEAMLINE_DRAIN_SECONDS": "60"})
    go_on, steps = asyncio.Event(), streams("a")
    upstream.will([*steps[:4], go_on, *steps[4:]])
    posting = asyncio.create_task(proxy.post(ask(stream=True)))
    await eventually(lambda: upstream.seen)
    environ = {"MAINPID": str(proxy.process.pid), "PATH": os.defpath}
    stop = await asyncio.create_subprocess_exec(*shlex.split(line.replace("$$", "$")), env=environ)
    await eventually(lambda: "Draining" in proxy.log.read_text())
    assert stop.returncode is None
    go_on.set()
    assert (await posting).message and await stop.wait() == 0 and await proxy.process.wait() == 0
