"""Runs crossband and third-party programs as subprocesses."""

import http.client
import json
import shutil
import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path
from uuid import uuid4

import pytest
from prometheus_client.parser import text_string_to_metric_families

from crossband import Subscriber

ROOT = Path(__file__).parents[2]
CROSSBAND = [sys.executable, "-m", "crossband"]
TIMEOUT_SECONDS = 60  # only a failing test waits this long


def run_crossband(*arguments, **options):
    command = [*CROSSBAND, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=180, **options)


def get_error_line(*arguments, **options):
    """Runs a crossband command that must fail, and returns its single error line."""
    result = run_crossband(*arguments, **options)
    errors = [line for line in result.stderr.splitlines() if line.startswith("error: ")]
    assert result.returncode != 0 and "Traceback" not in result.stderr, result.stderr
    assert errors == result.stderr.splitlines()[-1:], result.stderr
    return errors[0]


def find_program(name):
    return shutil.which(name) or pytest.skip(f"needs {name}: run `make system-packages`")


def run_checked(*command, **options):
    """Runs a command that must succeed, and returns its standard output and error."""
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "timeout": 180} | options
    result = subprocess.run(list(map(str, command)), text=True, **options)
    assert result.returncode == 0, result.stdout
    return result.stdout


@contextmanager
def start_process(*command, **options):
    with subprocess.Popen(list(map(str, command)), text=True, **options) as process:
        try:
            yield process
        finally:
            process.kill()


def read_json_lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def find_free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def find_free_endpoint():
    return f"tcp://127.0.0.1:{find_free_port()}"


def wait_until(condition, timeout=TIMEOUT_SECONDS):
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, f"the condition is still false after {timeout} s"
        time.sleep(0.02)
    return result


class Daemon:
    """A `run` or `replay` process, with a subscriber that is connected from its start."""

    def __init__(self, arguments, directory, endpoint=None, keys=(), **options):
        self.endpoint, self.port = endpoint or find_free_endpoint(), find_free_port()
        self.subscriber = Subscriber(self.endpoint, None, *keys)
        self._log_path = directory / f"{uuid4().hex}.log"
        command = [*CROSSBAND, *map(str, arguments), "--publish", self.endpoint]
        command += ["--metrics", f"127.0.0.1:{self.port}"]
        with self._log_path.open("w") as log:
            self.process = subprocess.Popen(command, stderr=log, **options)

    @property
    def log(self):
        return self._log_path.read_text()

    def wait_for_message(self, predicate, timeout=TIMEOUT_SECONDS):
        deadline = time.monotonic() + timeout
        while time.monotonic() < deadline:
            message = self.subscriber.recv_any(0.2)
            if message and predicate(message):
                return message
            assert message or self.process.poll() is None, self.log
        raise AssertionError(f"timed out after {timeout} s; {self.subscriber.status}\n{self.log}")

    def wait_for_status(self, state=None):
        """Returns the next status, or the next one in `state`."""
        return self.wait_for_message(lambda m: m.kind == "status" and state in (None, m.state))

    def wait_for_matches(self, after_ns=0):
        """Returns the next pair with matches that was captured after the Unix time `after_ns`."""
        return self.wait_for_message(
            lambda m: m.kind == "matches" and len(m.score) and m.visible_time_ns >= after_ns
        )

    def http_get(self, path):
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=TIMEOUT_SECONDS)
        connection.request("GET", path)
        with connection.getresponse() as response:
            return response.status, response.read().decode()

    def get_metric(self, name, **labels):
        families = text_string_to_metric_families(self.http_get("/metrics")[1])
        samples = [s for family in families for s in family.samples if s.name == name]
        (value,) = [s.value for s in samples if labels.items() <= s.labels.items()]
        return value

    def stop(self):
        """Sends SIGTERM, requires exit code 0, and returns the final status."""
        self.process.terminate()
        status = self.wait_for_status("finished")
        assert self.process.wait(TIMEOUT_SECONDS) == 0, self.log
        return status

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.process.kill()
        self.process.wait()
        self.subscriber.close()


def count_unaccounted_frames(status):
    """For each camera, frames read minus frames matched and frames dropped with a reason."""
    pair_count = 0 if status.last_seq is None else status.last_seq + 1
    return [
        camera["frames"] - pair_count - sum(camera["dropped"].values())
        for camera in status.cameras.values()
    ]
