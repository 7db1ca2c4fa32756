"""Runs the sh and python blocks of README.md and docs/, page by page, in a scratch directory.

A Python block continues the page's earlier unmarked ones. A comment on the line before a fence,
such as `<!-- test: daemon endless -->`, changes how it is run:

    daemon         a daemon publishes on the default endpoint meanwhile
    endless        it is stopped once it has printed something
    skip, REASON   it is not run, but its crossband commands and its Python must still parse
    file NAME      a block of any language is saved under that name
"""

import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from inspect import signature
from pathlib import Path
from types import SimpleNamespace

import pytest
import typer
from bags import write_rig_bag
from processes import ROOT, Daemon, find_free_endpoint, find_free_port, wait_until
from synthetic_video import (
    RIG,
    PushedRig,
    write_calibration,
    write_image,
    write_image_recording,
    write_video,
)

import crossband
from crossband.cli.app import app

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
FENCE = re.compile(r"^(?:<!-- test: ([^\n]*?) -->\n)?```(\w*)\n(.*?)^```$", re.M | re.S)
DEFAULT_PORTS = "5757", "5758", "5759", "8757", "9757"
SHELLS, FRAME_COUNT = ("sh", "bash", "shell"), 20
SILENCED_SCRIPT = """
import contextlib
with contextlib.redirect_stdout(None):
    exec({!r})
"""
# Loaded by every Python that a block starts, so that the default ports are swapped in code too.
PORT_SWAP = """
import socket, zmq

def swap(owner, name, change):
    original = getattr(owner, name)
    setattr(owner, name, lambda self, address: original(self, change(address)))

def endpoint(text):
    host, colon, port = text.rpartition(":")
    return host + colon + PORTS.get(port, port)

def address(given):
    is_default = isinstance(given, tuple) and str(given[1]) in PORTS
    return (given[0], int(PORTS[str(given[1])])) if is_default else given

for name in ("bind", "connect"):
    swap(zmq.Socket, name, endpoint)
    swap(socket.socket, name, address)
"""


@dataclass(frozen=True)
class Block:
    marker: str
    language: str
    text: str

    @property
    def flags(self):
        return self.marker.partition(",")[0].split()


def parse_blocks(page):
    return [Block(*found) for found in FENCE.findall(page.read_text())]


def extract_commands(block):
    """The arguments of each crossband command."""
    for line in block.text.replace("\\\n", " ").splitlines():
        lexer = shlex.shlex(line, posix=True, punctuation_chars=True)
        lexer.whitespace_split = True
        words = [*lexer, ";"]
        if Path(words[0]).name == "crossband":
            yield words[1 : next(n for n, word in enumerate(words) if word[:1] in tuple(";&|<>"))]


class BlockRunner:
    """Runs the blocks of one page in order."""

    def __init__(self, directory, stack):
        self.directory, self._stack = directory, stack
        self._python, self._daemon = "", None
        self._ports = {port: str(find_free_port()) for port in DEFAULT_PORTS}
        self._daemon_port = str(
            find_free_port()
        )  # for blocks that want a daemon; others start their own

    def run_block(self, block):
        """Returns whether the block was executed."""
        if block.flags[:1] == ["file"]:
            (self.directory / block.flags[1]).write_text(block.text)
        if "skip" in block.flags or block.language not in (*SHELLS, "python"):
            return False
        if block.language in SHELLS:
            self._run_command(["bash", "-e", "-o", "pipefail", "-c", block.text], block)
        else:
            script = SILENCED_SCRIPT.format(self._python) + block.text
            self._run_command([sys.executable, "-c", script], block)
            if not block.flags:
                self._python += block.text
        return True

    def _run_command(self, command, block):
        ports = self._ports | ({"5757": self._start_daemon()} if "daemon" in block.flags else {})
        (self.directory / ".site/sitecustomize.py").write_text(f"PORTS = {ports}\n{PORT_SWAP}")
        command[-1] = re.sub(
            r"(?<=:)\d{4}\b", lambda port: ports.get(port[0], port[0]), command[-1]
        )
        environment = os.environ | {
            "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
            "PYTHONPATH": str(self.directory / ".site"),
            "PYTHONUNBUFFERED": "1",
        }
        log = self.directory / ".log"
        with log.open("w") as file:
            options = {"cwd": self.directory, "env": environment, "stdout": file, "stderr": file}
            process = subprocess.Popen(command, start_new_session=True, **options)
        try:
            if "endless" in block.flags:
                wait_until(lambda: log.read_text() or process.poll() is not None)
                with suppress(subprocess.TimeoutExpired):
                    process.wait(1)
                assert process.poll() is None, f"it exited:\n{block.text}\n{log.read_text()}"
            else:
                process.wait(300)
            failed = process.poll() or re.search("^(error:|Traceback)", log.read_text(), re.M)
            assert not failed, f"{block.text}\n{log.read_text()}"
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()

    def _start_daemon(self):
        if not self._daemon:
            cameras = PushedRig(find_free_endpoint(), find_free_endpoint())
            endpoint = f"tcp://127.0.0.1:{self._daemon_port}"
            arguments = "run", *cameras.arguments, "--threads", 1
            self._daemon = self._stack.enter_context(Daemon(arguments, self.directory, endpoint))
            self._stack.enter_context(cameras)
            self._daemon.wait_for_matches()
        return self._daemon_port


@pytest.fixture(scope="module")
def samples(tmp_path_factory):
    """The files that the examples in docs/ name. Those in the README must need none."""
    directory, rig = tmp_path_factory.mktemp("samples"), replace(RIG, fps=25)
    for modality in ("visible", "thermal"):
        frames = [getattr(rig, f"render_{modality}")(number) for number in range(FRAME_COUNT)]
        write_video(directory / f"{modality}.mp4", frames, "libx264")
        write_image(directory / f"{modality}.png", frames[0])
    write_image_recording(directory / "recording", FRAME_COUNT, rig)
    write_calibration(directory / "rig.yaml", rig)
    write_rig_bag(directory / "drive", rig, FRAME_COUNT, "ros1")
    return directory


@pytest.fixture
def runner(tmp_path):
    (tmp_path / ".site").mkdir()
    for name in ("benchmarks", "deploy", "examples"):
        (tmp_path / name).symlink_to(ROOT / name)
    with ExitStack() as stack:
        yield BlockRunner(tmp_path, stack)


each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


@each_page
def test_every_block_parses(page):
    blocks = parse_blocks(page)
    assert page.read_text().count("```") == 2 * len(blocks), "a fence is indented or open"
    assert page.read_text().count("<!-- test") == sum(bool(block.marker) for block in blocks)
    for block in blocks:
        assert re.fullmatch(r"(daemon ?)?(endless)?|skip, .+|file \S+", block.marker)
        if block.language == "python":
            compile(block.text, page.name, "exec")
        for arguments in extract_commands(block) if block.language in SHELLS else ():
            parse_command(arguments)


def parse_command(arguments):
    if "--help" not in arguments:
        typer.main.get_command(app).commands[arguments[0]].make_context("test", arguments[1:])


def list_anchors(page):
    headings = re.findall(r"^#+ (.+)", FENCE.sub("", page.read_text()), re.M)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def find_broken_links(page):
    broken = []
    for link in re.findall(r"\]\((?!https?:)([^)]+)", FENCE.sub("", page.read_text())):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        if not target.exists() or (anchor and anchor not in list_anchors(target)):
            broken.append(link)
    return broken


@each_page
def test_links_resolve(page):
    assert find_broken_links(page) == []


def test_a_missing_file_or_heading_is_a_broken_link(tmp_path):
    page = tmp_path / "a.md"
    page.write_text("# The `top`\n[1](#the-top) [2](a.md) [3](b.md) [4](a.md#end)")
    assert find_broken_links(page) == ["b.md", "a.md#end"]


@each_page
def test_every_block_runs(page, runner, samples):
    if page.name != "README.md":
        shutil.copytree(samples, runner.directory, dirs_exist_ok=True)
    executed_count = sum(map(runner.run_block, parse_blocks(page)))
    if not executed_count:
        pytest.skip("the page has no block to run")


@pytest.mark.parametrize(
    "block",
    [
        Block("", "sh", "crossband listen --cuont 1 | cat\ntrue"),
        Block("endless", "sh", "crossband view --http nowhere"),
        Block("endless", "python", "from crossband import Subscribe"),
        Block("endless", "sh", "true"),
    ],
)
def test_a_failing_block_is_detected(block, runner):
    with pytest.raises(AssertionError, match=r"cuont|HOST:PORT|ImportError|it exited"):
        runner.run_block(block)


def test_the_api_reference_has_every_public_name_and_only_real_parameters():
    text = " ".join(FENCE.sub("", (ROOT / "docs/api.md").read_text()).split())
    assert [name for name in crossband.__all__ if not re.search(rf"`{name}\b", text)] == []
    public = {name: getattr(crossband, name) for name in crossband.__all__}
    owners = [SimpleNamespace(**public), *public.values()]
    calls = re.findall(r"`(?:\w+\.)?(\w+)\(([^`]*)\)`", text)
    assert len(calls) > 20
    for name, arguments in (call for call in calls if call[0] != "help"):
        documented = re.findall(r"(?:^|, )(\w+)", arguments)
        functions = [getattr(owner, name) for owner in owners if hasattr(owner, name)]
        actual = [[p for p in signature(f).parameters if p != "self"] for f in functions]
        assert documented in [parameters[: len(documented)] for parameters in actual], name
