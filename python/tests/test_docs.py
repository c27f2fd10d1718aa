"""The manual's examples in Python run, and what they assert holds."""

import re

import pytest
from daemons import ROOT, Cluster


@pytest.mark.parametrize("page", ["python.md", "redis.md"])
def test_the_examples_run(page: str, cluster: Cluster) -> None:
    blocks = re.findall(r"(?s)```python\n(.*?)```", (ROOT / "docs/using" / page).read_text())
    program = "\n".join(blocks)
    assert "assert " in program
    for number, node in enumerate(cluster.nodes):
        program = program.replace(f"127.0.0.1:748{number}", node.http)
    exec(program.replace("127.0.0.1:6379", cluster.nodes[0].redis_address), {})
