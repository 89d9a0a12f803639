"""Switches off each rule of `gateway/policy/` in turn, and lists those without which the tests still pass.

A rule is a condition, one operand of an `and` or an `or`, or a statement that has an effect. Each is switched
off in a forked copy of one pytest process, which runs the tests that reach its line. Run `make mutate`, with
`ARGS=balancer/` for a part.
"""

import ast
import copy
import gc
import inspect
import os
import signal
import sys
import time
from collections import defaultdict
from contextlib import contextmanager
from importlib import import_module
from itertools import zip_longest
from pathlib import Path
from types import CodeType

import pytest
from _pytest.runner import runtestprotocol

HERE = Path(__file__).parent
ROOT = HERE.parents[1]
POLICY = ROOT / "gateway/policy"
SLOW = 0.03  # A test that takes more seconds than this is a simulation. These go last.


def without_each_rule(node):
    """Yields what has been switched off, with `node` changed to match until the next step."""
    if isinstance(node, ast.BoolOp):
        values = node.values
        for operand in [value for value in values if not isinstance(value, ast.Constant)]:
            node.values = [ast.Constant(isinstance(node.op, ast.And)), *values]
            node.values.remove(operand)
            yield operand, f"operand `{ast.unparse(operand)}`"
        node.values = values
    if isinstance(node, ast.If | ast.IfExp):
        test = node.test
        for word, op, constant in ("always", ast.Or(), True), ("never", ast.And(), False):
            node.test = ast.BoolOp(op, [test, ast.Constant(constant)])  # The test may bind a name.
            yield test, f"{word} `{ast.unparse(test)}`"
        node.test = test
    if isinstance(node, ast.comprehension) and (ifs := node.ifs):
        node.ifs = []
        yield ifs[0], f"filter `{ast.unparse(ifs[0])}`"
        node.ifs = ifs
    for body in (getattr(node, name, None) for name in ("body", "orelse")):
        for place, statement in enumerate(body if isinstance(body, list) else ()):
            if has_effect(statement):
                body[place] = ast.copy_location(ast.Pass(), statement)
                yield statement, f"statement `{ast.unparse(statement)}`"
                body[place] = statement


def has_effect(statement):
    if isinstance(statement, ast.Assign):
        return any(isinstance(node, ast.Attribute | ast.Subscript) for node in ast.walk(statement.targets[0]))
    is_call = isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Call)
    return is_call or isinstance(statement, ast.AugAssign | ast.Delete)


def mutants(path):
    """Yields a label, its lines, the live function, and its code with one rule switched off."""
    module = import_module(".".join(path.relative_to(ROOT).with_suffix("").parts))
    for top in ast.parse(path.read_text()).body:
        in_class = isinstance(top, ast.ClassDef)
        for function in top.body if in_class else [top]:
            if not isinstance(function, ast.FunctionDef) or function.name in ("__init__", "__new__"):
                continue
            live = inspect.getattr_static(getattr(module, top.name) if in_class else module, function.name)
            live = getattr(live, "fget", live)
            holder = copy.copy(top)
            holder.body = [function] if in_class else top.body
            for node in list(ast.walk(function)):
                for place, change in without_each_rule(node):
                    tree = ast.fix_missing_locations(ast.Module([holder], []))
                    code = find_code(compile(tree, str(path), "exec"), live.__code__.co_qualname)
                    lines = range(place.lineno, place.end_lineno + 1)
                    yield f"{path.stem}.{function.name}: {change}", lines, live, code


def find_code(code, qualified_name):
    if code.co_qualname == qualified_name:
        return code
    inner = (find_code(each, qualified_name) for each in code.co_consts if isinstance(each, CodeType))
    return next(filter(None, inner), None)


def passes(item, following=None):
    return all(report.passed for report in runtestprotocol(item, log=False, nextitem=following))


@contextmanager
def lines_reached():
    lines, monitoring, tool = set(), sys.monitoring, sys.monitoring.COVERAGE_ID

    def note(code, line):
        lines.add((code.co_filename, line))
        return monitoring.DISABLE

    monitoring.use_tool_id(tool, "mutate")
    monitoring.register_callback(tool, monitoring.events.LINE, note)
    monitoring.set_events(tool, monitoring.events.LINE)
    monitoring.restart_events()
    yield lines
    monitoring.free_tool_id(tool)


class Tests:
    def __init__(self, items):
        self.seconds, self.by_line = {}, defaultdict(set)
        self.failed_at = defaultdict(float)
        for item in items:
            item._repr_failure_py = lambda *args, **options: ""  # Formatting a traceback is slow.
            gc.collect()
            gc.freeze()  # A full collection would make a quick test look slow, and copy a child's memory.
            began = time.process_time()
            if not passes(item):
                pytest.exit(f"{item.nodeid} fails with no rule switched off", 2)
            self.seconds[item] = time.process_time() - began
            with lines_reached() as lines:
                if not passes(item):  # It would seem to notice every rule that it reaches.
                    pytest.exit(f"{item.nodeid} fails when it is run again", 2)
            for line in lines:
                self.by_line[line].add(item)

    def reaching(self, path, lines):
        return set().union(*(self.by_line[str(path), line] for line in lines))

    def likeliest_first(self, items, path):
        """A test that failed for one of this file's rules is likely to fail for the next."""
        return sorted(
            items,
            key=lambda item: (-self.failed_at[path, item], path.stem not in item.nodeid, self.seconds[item]),
        )

    def any_fails(self, items, path, function, code):
        items = self.likeliest_first(items, path)
        reader, writer = os.pipe()
        if (child := os.fork()) == 0:
            function.__code__ = code
            for item, following in zip_longest(items, items[1:]):
                os.write(writer, b".")
                # Without some rules, a test never ends.
                signal.setitimer(signal.ITIMER_PROF, 0.5 + 10 * self.seconds[item])
                if not passes(item, following):
                    os._exit(1)
            os._exit(0)
        os.close(writer)
        with os.fdopen(reader, "rb") as progress:
            begun = len(progress.read())
        if status := os.waitpid(child, 0)[1]:
            self.failed_at[path, items[begun - 1]] = time.monotonic()
        return status != 0


class Mutation:
    def __init__(self, paths, excused):
        self.paths, self.excused = paths, excused
        self.count, self.untested, self.equivalent = 0, 0, set()

    def pytest_runtestloop(self, session):
        tests = Tests(session.items)
        for path in self.paths:
            for label, lines, function, code in mutants(path):
                self.count += 1
                reaching = tests.reaching(path, lines)
                slow = {item for item in reaching if tests.seconds[item] > SLOW}
                if tests.any_fails(reaching - slow, path, function, code):
                    continue
                if label in self.excused:
                    self.equivalent.add(label)
                elif not tests.any_fails(slow, path, function, code):
                    self.untested += 1
                    print(f"{path.relative_to(ROOT)}:{lines[0]} {label}", flush=True)
        return True


def main(parts):
    paths = [path for path in sorted(POLICY.rglob("*.py")) if any(part in str(path) for part in parts)]
    left_out = tuple(f"{path.stem}." for path in POLICY.rglob("*.py") if path not in paths)
    lines = (HERE / "equivalent.txt").read_text().splitlines()
    mutation = Mutation(paths, {line for line in lines if line and not line.startswith("#")})
    # The random days take most of the time, and a rule should have a test of its own.
    chosen = "not test_days and not any_history and not test_writers"
    options = ["-qs", "--noconftest", "--timeout=0", "-k", chosen, str(HERE)]
    if pytest.main(options, plugins=[mutation]) != pytest.ExitCode.OK:
        return 2
    stale = [label for label in mutation.excused - mutation.equivalent if not label.startswith(left_out)]
    for label in sorted(stale):
        print(f"equivalent.txt names a rule that is gone, or that has a test: {label}")
    excuses = len(mutation.equivalent)
    print(f"{mutation.count} rules: {mutation.untested} without a test, and {excuses} in equivalent.txt")
    return 1 if mutation.untested or stale else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:] or [""]))
