"""Each field of a long-lived record is written in one file, and each cooldown starts in one."""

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


def test_only_attribution_starts_a_cooldown_a_block_or_a_pause():
    starters, sets_cooling = defaultdict(set), set()
    for path in Path(gateway.__file__).parent.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Call):
                called = ast.unparse(node.func)
                if called.endswith((".trip", "blocks.add", "accounts.pause")):
                    starters[path.name].add(called)
                arguments = map(ast.unparse, [*node.args, *(each.value for each in node.keywords)])
                if "policy" in path.parts[-3:] and "State.COOLING" in arguments:
                    sets_cooling.add(path.name)
    assert starters.pop("attribution.py")
    assert starters == {"blocks.py": {"self.trip"}, "accounts.py": {"self.trip"}}  # in `add` and `pause`
    assert sets_cooling == {"breakers.py"}
