import json
import re
import shlex
import sys
from contextlib import suppress
from pathlib import Path
from urllib.parse import urlencode
from urllib.request import ProxyHandler, build_opener

import pytest
import yaml
from processes import (
    ROOT,
    find_free_endpoint,
    find_free_port,
    find_program,
    run_checked,
    start_process,
    wait_until,
)
from synthetic_video import PushedRig

from crossband.wire import State

DEPLOY = ROOT / "deploy"
UNIT = (DEPLOY / "crossband@.service").read_text()
GUIDE = (ROOT / "docs/deployment.md").read_text()
COMPOSE = yaml.safe_load((DEPLOY / "compose.yaml").read_text())
(GROUP,) = yaml.safe_load((DEPLOY / "prometheus/alerts.yaml").read_text())["groups"]
ALERTS = {rule["alert"]: rule["expr"] for rule in GROUP["rules"]}
PANELS = json.loads((DEPLOY / "grafana/dashboard.json").read_text())["panels"]
SELECTOR = re.compile(r"\b(?:crossband_\w+|up)\b(?:\{[^}]*\})?")


class Prometheus:
    def __init__(self, directory, target_port):
        config = yaml.safe_load((DEPLOY / "prometheus/prometheus.yml").read_text())
        config["global"] = {"scrape_interval": "500ms", "evaluation_interval": "500ms"}
        config["rule_files"] = [str(DEPLOY / "prometheus" / name) for name in config["rule_files"]]
        config["scrape_configs"][0]["static_configs"] = [{"targets": [f"127.0.0.1:{target_port}"]}]
        (directory / "prometheus.yml").write_text(yaml.safe_dump(config))
        self._address = f"127.0.0.1:{find_free_port()}"
        self.command = find_program("prometheus"), f"--web.listen-address={self._address}"
        self.command += "--config.file=prometheus.yml", "--storage.tsdb.path=data"

    def call_api(self, endpoint, **arguments):
        url = f"http://{self._address}/api/v1/{endpoint}?{urlencode(arguments)}"
        with build_opener(ProxyHandler({})).open(url, timeout=30) as response:
            return json.load(response)["data"]

    def query_values(self, query):
        """Those that are numbers; none while it starts, or for a query that it refuses."""
        with suppress(OSError):
            found = [sample["value"][1] for sample in self.call_api("query", query=query)["result"]]
            return [float(value) for value in found if value != "NaN"]
        return []

    def get_rules(self):
        return {rule["name"]: rule for rule in self.call_api("rules")["groups"][0]["rules"]}


def test_prometheus_scrapes_the_daemon_and_evaluates_every_query(start_daemon, tmp_path):
    find_program("prometheus")
    # The unit's own command line, on the shipped settings, with pushed cameras.
    command = re.search(r"ExecStart=\S+ (.*)", UNIT)[1].replace("/etc/crossband", str(DEPLOY))
    cameras = PushedRig(find_free_endpoint(), find_free_endpoint())
    daemon = start_daemon(*shlex.split(command.replace("%i", "rig")), *cameras.arguments)
    prometheus = Prometheus(tmp_path, daemon.port)
    queries = [target["expr"] for panel in PANELS for target in panel["targets"]]
    queries = [q.replace("$rig", "rig").replace("$__rate_interval", "1m") for q in queries]
    # An alert on a misspelt metric or label would be valid, and silent for ever.
    queries += [selector for query in ALERTS.values() for selector in SELECTOR.findall(query)]
    with cameras, start_process(*prometheus.command, cwd=tmp_path):
        daemon.wait_for_matches()
        with suppress(AssertionError):
            wait_until(lambda: not remove_answered(prometheus, queries))
        assert not remove_answered(prometheus, queries)
        wait_until(lambda: {rule["health"] for rule in prometheus.get_rules().values()} == {"ok"})
        assert set(prometheus.get_rules()) == set(ALERTS)

        def list_disconnected():
            alerts = prometheus.get_rules()["CrossbandCameraDisconnected"]["alerts"]
            return [alert["labels"]["camera"] for alert in alerts]

        wait_until(lambda: list_disconnected() == [])
        cameras.cameras["thermal"] = None
        wait_until(lambda: list_disconnected() == ["thermal"])


def remove_answered(prometheus, queries):
    """Drops from the list those that give a value, and returns the rest."""
    queries[:] = [query for query in queries if not prometheus.query_values(query)]
    return queries


def test_every_alert_passes_its_unit_test():
    directory = DEPLOY / "prometheus"
    run_checked(find_program("promtool"), "check", "config", "prometheus.yml", cwd=directory)
    run_checked(find_program("promtool"), "test", "rules", "alerts_test.yaml", cwd=directory)
    tested = re.findall(r"alertname: (\w+)", (directory / "alerts_test.yaml").read_text())
    assert set(tested) == set(ALERTS)


def test_alerts_name_only_real_states():
    named = re.findall(r'state=~?"([^"]+)"', " ".join(ALERTS.values()))
    assert named and set("|".join(named).split("|")) <= set(State.__args__)


@pytest.fixture
def unit(tmp_path):
    path = tmp_path / "crossband@mast.service"
    path.write_text(UNIT.replace("/opt/crossband/bin", str(Path(sys.executable).parent)))
    return path


def test_systemd_finds_nothing_wrong_with_the_unit(unit):
    report = run_checked(find_program("systemd-analyze"), "verify", unit)
    assert "crossband" not in report  # an unknown key is only a warning


def test_systemd_rates_the_unit_as_hardened(unit):
    run_checked(
        find_program("systemd-analyze"), "security", "--offline=true", "--threshold=25", unit
    )


def test_the_unit_keeps_the_gpu_and_suits_ubuntu_22_04():
    settings = dict(re.findall(r"^(\w+)=(.*)", UNIT, re.MULTILINE))
    assert not settings.keys() & {"DevicePolicy", "DeviceAllow", "PrivateDevices", "ProtectClock"}
    assert "nvidia_uvm" in settings["After"] and settings["ExecStartPre"].startswith("-+")
    assert "%d" not in UNIT + GUIDE  # the specifier needs systemd 251


def test_the_guide_installs_settings_for_root_and_the_daemon_alone():
    groups = re.search(r"SupplementaryGroups=(.*)", UNIT)[1].split()
    commands = re.findall(r"install .*/etc/crossband.*", GUIDE)
    assert len(commands) == 2
    for command in commands:
        mode, group = re.search(r"-m (\d+) -g (\S+)", command).groups()
        assert mode.endswith("0") and group in groups


def test_compose_mounts_files_that_exist_and_listens_on_loopback_alone():
    services = COMPOSE["services"].values()
    mounts = [volume.split(":")[0] for service in services for volume in service["volumes"]]
    assert all(name in COMPOSE["volumes"] or (DEPLOY / name).exists() for name in mounts)
    assert all(port.startswith("127.0.0.1:") for service in services for port in service["ports"])


def test_the_image_s_build_context_holds_every_package():
    lines = (DEPLOY / "Dockerfile.dockerignore").read_text().splitlines()
    linked = {f"!{path.name}" for path in (ROOT / "crossband").iterdir() if path.is_symlink()}
    assert linked and linked | {"!crossband", "!pyproject.toml", "!README.md"} <= set(lines)
