"""Each field of a long-lived record is written in one file, so that its changes can be read in one place."""

import ast
from collections import defaultdict
from pathlib import Path

import gateway

# Records are known by the names that the code gives to them.
RECORDS = {
    "account": "Account",
    "block": "Breaker",
    "breaker": "Breaker",
    "failover": "Failover",
    "load": "Load",
    "meter": "Meter",
    "exit": "ExitPace",
    "pace": "Pace",
    "score": "Score",
    "session": "Session",
    "site": "Site",
    "trust": "Trust",
    "upstream": "Upstream",
    "vendor": "Vendor",
    "baseline": "Baseline",
}


def test_each_field_has_one_writer():
    writers = defaultdict(set)
    for path in Path(gateway.__file__).parent.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())) if "client" not in path.parts[-2] else ():
            if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
                name = ast.unparse(node.value).rpartition(".")[2]
                if name in RECORDS:
                    writers[RECORDS[name], node.attr].add(f"{path.parent.name}/{path.name}")
    assert writers["Breaker", "health"] == {"health/breakers.py"}
    assert {field: files for field, files in writers.items() if len(files) > 1} == {}
