import subprocess
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from pathlib import Path

import pytest
from daemons import BINARIES, TIMEOUT, Cluster

import kruh


@pytest.fixture(scope="session")
def shared_cluster(tmp_path_factory: pytest.TempPathFactory) -> Iterator[Cluster]:
    with closing(Cluster(tmp_path_factory.mktemp("shared"), 3)) as cluster:
        yield cluster


@pytest.fixture
def cluster(shared_cluster: Cluster) -> Cluster:
    """Three nodes without any table, which the test must leave running."""
    node = shared_cluster.nodes[0]
    for table in node.json("tables"):
        node.kruh("drop", table["table"], "--yes")
    return shared_cluster


@pytest.fixture
def start_cluster(tmp_path: Path) -> Iterator[Callable[..., Cluster]]:
    with ExitStack() as stack:
        yield lambda size, *flags: stack.enter_context(closing(Cluster(tmp_path, size, *flags)))


@pytest.fixture
def db(cluster: Cluster) -> Iterator[kruh.Client]:
    with kruh.Client([node.http for node in cluster.nodes], timeout=TIMEOUT) as client:
        yield client


@pytest.fixture
def secret_flag(tmp_path: Path) -> str:
    subprocess.run([BINARIES / "kruh", "secret", "create", tmp_path / "secret"], check=True)
    return f"--secret-file={tmp_path}/secret"


@pytest.fixture
def tls_flags(tmp_path: Path) -> list[str]:
    """The certificate is `tmp_path / "cert"`, and is for the name `localhost`."""
    request = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes"
    name = "-subj /CN=localhost -addext subjectAltName=DNS:localhost -keyout key -out cert"
    subprocess.run(f"{request} {name}".split(), cwd=tmp_path, check=True, capture_output=True)
    return [f"--tls-cert={tmp_path}/cert", f"--tls-key={tmp_path}/key"]
