"""Starts and ends daemons on loopback. Each takes free ports, and says which in its log."""

import json
import os
import random
import re
import signal
import subprocess
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

ROOT = Path(__file__).parents[2]
BINARIES = Path(os.environ.get("KRUH_BIN", ROOT / "target/debug"))
# Only a test that has failed waits this long.
TIMEOUT = 90

T = TypeVar("T")


def eventually(what: str, probe: Callable[[], T | None]) -> T:
    deadline = time.monotonic() + TIMEOUT
    while not (found := probe()):
        assert time.monotonic() < deadline, f"not within {TIMEOUT} s: {what}"
        time.sleep(0.02)
    return found


def own_loopback() -> str:
    """An address that no other test uses, so that none takes the port of a node that is down."""
    return ".".join(["127", *(str(random.randrange(1, 255)) for _ in range(3))])


class Daemon:
    def __init__(self, folder: Path, flags: list[str]) -> None:
        self.folder = folder
        self.flags = flags
        self.address = self.http = self.redis_address = f"{own_loopback()}:0"

    def start(self) -> None:
        log = self.folder.with_suffix(".log")
        doors = ["--listen", self.address, "--http", self.http, "--redis", self.redis_address]
        with log.open("w") as file:
            command = [BINARIES / "kruhd", "--data-dir", self.folder, *doors, *self.flags]
            timeout = {"KRUH_REDIS_TIMEOUT": f"{TIMEOUT}s"}
            self.process = subprocess.Popen(command, stderr=file, env=timeout)
        ports = r"(?s)listening at (\S+), HTTP (\S+)\n.*Redis at (\S+)\n"
        found = eventually("the daemon listens", lambda: re.search(ports, log.read_text()))
        self.address, self.http, self.redis_address = found.groups()

    def kill(self) -> None:
        self.process.kill()
        self.process.wait()

    def freeze(self) -> None:
        self.process.send_signal(signal.SIGSTOP)

    def kruh(self, *arguments: str) -> str:
        secret = [flag for flag in self.flags if flag.startswith("--secret-file=")]
        command = [BINARIES / "kruh", "--node", self.address, f"--timeout={TIMEOUT}", *secret]
        return subprocess.check_output([*command, *arguments], text=True, env={})

    def json(self, *arguments: str) -> list[Any]:
        return [json.loads(line) for line in self.kruh(*arguments, "-o", "json").splitlines()]

    def redis(self, **options: Any) -> redis.Redis:
        """A client that sends nothing twice, so that a broken connection fails its test."""
        host, port = self.redis_address.split(":")
        retry = Retry(NoBackoff(), 0)
        return redis.Redis(host, int(port), socket_timeout=TIMEOUT, retry=retry, **options)


class Cluster:
    def __init__(self, folder: Path, size: int, *flags: str) -> None:
        self.nodes: list[Daemon] = []
        try:
            for number in range(size):
                join = [f"--join={node.address}" for node in self.nodes[:1]]
                node = Daemon(folder / f"node{number}", [*flags, *join])
                node.start()
                self.nodes.append(node)
            self.settle()
        except BaseException:
            self.close()
            raise

    def settle(self) -> None:
        for node in self.nodes:
            node.kruh("wait", "--nodes", str(len(self.nodes)))

    def close(self) -> None:
        for node in self.nodes:
            node.kill()
