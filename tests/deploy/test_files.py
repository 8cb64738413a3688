"""The deployment files, as far as they can be checked with no container engine or cluster."""

import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from proxy.config.checks import check_exposure
from proxy.config.load import Source
from tests.support.proxies import program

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
    assert set(services) == {"seamline", "prometheus", "grafana", "simulator", "load"}
    mounts = [mount for service in services.values() for mount in service.get("volumes", ()) if mount["type"] == "bind"]
    assert mounts and all(Path(mount["source"]).exists() for mount in mounts)


def test_kubernetes():
    objects = {
        item["kind"]: item for item in yaml.safe_load_all(run("kubectl", "kustomize", DEPLOY / "kubernetes").stdout)
    }
    assert {"HorizontalPodAutoscaler", "PodDisruptionBudget", "Ingress", "ServiceMonitor"} < set(objects)
    pod = objects["Deployment"]["spec"]["template"]
    server = Source().load(objects["ConfigMap"]["data"]["seamline.toml"]).server
    assert objects["Service"]["spec"]["selector"] == pod["metadata"]["labels"]
    assert [port["containerPort"] for port in pod["spec"]["containers"][0]["ports"]] == [
        server.port,
        server.metrics_port,
    ]
    assert pod["spec"]["terminationGracePeriodSeconds"] > server.drain_seconds + 10


def test_systemd(tmp_path):
    unit = tmp_path / "seamline.service"
    unit.write_text((DEPLOY / unit.name).read_text().replace("/opt/seamline", sys.prefix))
    assert "seamline.service" not in run("systemd-analyze", "verify", unit).stderr
