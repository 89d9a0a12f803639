"""The settings file, with the command line and the environment."""

import re
from collections.abc import Callable
from pathlib import Path
from urllib.parse import parse_qs, unquote, urlsplit

import pytest

from gateway.config.errors import ConfigError
from gateway.config.lists.reader import read_file
from gateway.config.schema import SECTIONS, SettingsFile
from gateway.config.settings import Address, Settings, load_settings
from gateway.config.upstreams import ListSource
from gateway.policy.model.rules import Budget, Cooldown, PoolRule, Rules, SiteRule
from gateway.policy.model.spec import Spec

ROOT = Path(__file__).parents[2]
SECRET = "p@ss:w/rd #1 %41?&=+"
Load = Callable[..., Settings]


@pytest.fixture
def load(tmp_path: Path) -> Load:
    def load(text: str, listen: str | None = None, **env: str) -> Settings:
        path = tmp_path / "gateway.yaml"
        path.write_text(text if "upstreams" in text else f"{text}\nupstreams: []", encoding="utf-8")
        return load_settings(path, listen=listen, env=env)

    return load


def test_a_list_alone_is_enough() -> None:
    settings = load_settings(None, [Path("proxies.txt")], env={})
    assert [*map(str, settings.listeners.values())] == ["127.0.0.1:8899", "127.0.0.1:8900", "127.0.0.1:8901"]
    assert settings.rules == Rules()
    assert (settings.password, settings.admin_token, settings.drain) == (None, None, 8)
    assert (settings.log.format, settings.log.level, settings.log.access) == ("text", "info", False)
    assert Path(settings.state).name == "state.db"


def test_sites_inherit_from_the_flags_and_the_default_entry_unless_they_say_otherwise(tmp_path: Path) -> None:
    path = tmp_path / "gateway.yaml"
    own = "{intercept: false, retry_blocked: false, block_body: []}"
    path.write_text(f'upstreams: []\nsites: {{"*": {{block_body: robot}}, a.test: {{}}, b.test: {own}}}')
    rules = load_settings(path, env={}, intercept=True, retry_blocked=True).rules
    inherited = rules.other_sites
    assert (inherited.intercept, inherited.retry_blocked, len(inherited.block_body)) == (True, True, 1)
    assert rules.sites == {"a.test": inherited, "b.test": SiteRule()}


def test_a_guest_takes_free_loopback_ports_and_the_state_of_its_configuration(tmp_path: Path) -> None:
    path = tmp_path / "gateway.yaml"
    path.write_text("listen: 0.0.0.0:7000\nupstreams: []")
    settings = load_settings(path, env={}, guest=True)
    assert set(settings.listeners.values()) == {Address("127.0.0.1", 0)}
    assert Path(settings.state).name == "state-7000.db"


def test_the_command_line_overrides_the_file(tmp_path: Path) -> None:
    path = tmp_path / "gateway.yaml"
    path.write_text("listen: 7000\nupstreams: [192.0.2.1:80]")
    settings = load_settings(path, [Path("a.txt")], "[::1]:9000", env={})
    assert [*map(str, settings.listeners.values())] == ["[::1]:9000", "[::1]:9001", "127.0.0.1:9002"]
    assert settings.upstreams == [ListSource.of_file(Path("a.txt"))]
    assert Path(settings.state).name == "state-9000.db"


def test_any_free_port_carries_over(load: Load) -> None:
    assert set(load("", listen="127.0.0.1:0").listeners.values()) == {Address("127.0.0.1", 0)}


def test_rules(load: Load) -> None:
    rules = load(
        """
strategy: random
standby: no
budget: {attempts: "${N}", deadline: 1.5m, connect: 500ms, response: 3, total: null}
cooldown: {max: 2s, site_base: 2h}
health:
pools: {paid: {price_per_gb: 4.5}}
sites:
  "*.Bücher.example": &slow {pool: later, min_interval: 0, block_statuses: [403]}
  .shop.example: {<<: *slow, pool: paid}
""",
        N="2",
    ).rules
    assert rules == Rules(
        strategy="random",
        standby=False,
        budget=Budget(attempts=2, deadline=90, connect=0.5, response=3),
        cooldown=Cooldown(base=2, max=2, site_base=7200, site_max=7200),
        pools={"paid": PoolRule(4.5)},
        sites={
            "xn--bcher-kva.example": SiteRule("later", block_statuses=frozenset({403})),
            "shop.example": SiteRule("paid", block_statuses=frozenset({403})),
        },
    )


def test_an_upstreams_options(load: Load) -> None:
    settings = load("""
upstreams:
  - {url: "gw.example:7000", scheme: socks5, username: no, password: 012345, country: US,
     pool: paid, tier: 2, rotating: true, max_connections: 9}
""")
    assert settings.upstreams == [
        Spec("socks5", "gw.example", 7000, "no", "012345", "us", "paid", 2, True, 9)
    ]


def test_the_file_wins_over_the_environment(load: Load, tmp_path: Path) -> None:
    env = {
        "ROTAGATE_PASSWORD": "hunter2",
        "ROTAGATE_TOKEN": "",
        "ROTAGATE_STATE": "postgres://u:hunter2@db/x",
    }
    settings = load("upstreams: [u:hunter2@192.0.2.1:80]", **env)
    assert (settings.password, settings.admin_token, settings.state) == (
        "hunter2",
        None,
        env["ROTAGATE_STATE"],
    )
    assert "hunter2" not in repr(settings)
    settings = load("password: $${mine}\nstate: kept/s.db", **env)
    assert (settings.password, settings.state) == ("${mine}", tmp_path / "kept/s.db")


@pytest.mark.parametrize(
    "entry",
    [
        "http://alice:${PW}@gw.example:7000",
        "http://${USER}:${PW}@${WHERE}",
        "http://${LOGIN}@gw.example:7000",
        "gw.example:7000:alice:${PW}",
        "alice:${PW}@${WHERE}",
        "url: http://alice:${PW}@gw.example:7000",
        '{url: "http://alice@gw.example:7000", password: "${PW}"}',
        "${URL}",
    ],
)
def test_a_secret_from_the_environment_arrives_intact(load: Load, entry: str) -> None:
    spec = Spec("http", "gw.example", 7000, "alice", SECRET)
    env = {
        "PW": SECRET,
        "USER": "alice",
        "WHERE": "gw.example:7000",
        "LOGIN": f"alice:{SECRET}",
        "URL": spec.url,
    }
    assert load(f"upstreams:\n  - {entry}", **env).upstreams == [spec]


def test_a_secret_is_escaped_for_its_part_of_a_url(load: Load) -> None:
    settings = load(
        "state: postgresql://u:${PW}@db/x\nupstreams:\n  - list_url: ${BASE}/list?key=${PW}&n=1",
        PW=SECRET,
        BASE="https://vendor.example",
    )
    assert unquote(urlsplit(settings.state).password) == SECRET
    url = urlsplit(settings.upstreams[0].origin.location)
    assert (url.hostname, parse_qs(url.query)) == ("vendor.example", {"key": [SECRET], "n": ["1"]})


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("budget:\n  atempts: 3", "line 2: budget.atempts: unknown key; did you mean 'attempts'?"),
        ("retry_blocked: true", "line 1: retry_blocked: unknown key here; it belongs under sites"),
        (
            "upstreams:\n- file: a\n- file: b\n  poll: x",
            "line 4: upstreams[1].poll: unknown key; did you mean",
        ),
        ("drain: 1s\ndrain: 2s", "line 2: the key 'drain' is given twice"),
        ("drain: 0", "drain: must be greater than 0"),
        ("drain: inf", "drain: expected a duration"),
        ("drain: -1s", "drain: expected a duration"),
        ("budget: {attempts: hunter2}", "budget.attempts: expected a whole number"),
        ("cooldown: {base: 1m, max: 1s}", "cooldown: base must not be longer than max"),
        ("strategy: hunter2", "strategy: must be 'adaptive'"),
        ("pools: {a: {price_per_gb: nan}}", "pools.a.price_per_gb: must be a finite number"),
        ("pools: {'a,b': {}}", "use only letters"),
        ("sites: {'https://a.example': {}}", "expected a host name"),
        ("sites: {a.example: {}, '*.A.example': {}}", "two entries name the same site"),
        ("health: {url: 'ftp://u:hunter2@a.example'}", "health.url: expected an http"),
        ("state: mysql://u:hunter2@db", "state: the state must be"),
        ("listen: hunter2", "listen: expected HOST:PORT"),
        ("listen: 65535", "leaves no room for session_listen"),
        ("admin_listen: 8900", "session_listen and admin_listen are both"),
        ("listen: 0.0.0.0:8899", "set `password` in the configuration, or ROTAGATE_PASSWORD"),
        ("session_listen: 192.0.2.1:1", "ROTAGATE_PASSWORD"),
        ("password: hunter2\nadmin_listen: '[::]:1'", "ROTAGATE_TOKEN"),
        ("password: ${NOPE}", "line 1: password: the environment variable NOPE is not set"),
        ("upstreams:\n- u:${NOPE}@a.example:1", "line 2: upstreams[0]: the environment variable NOPE"),
        ("password: [hunter2]", "password: expected text"),
        ("password: 'hunter2", "not valid YAML"),
        ("password: *hunter2", "put quotes"),
        ("password: &hunter2", "put quotes"),
        ("password: !hunter2", "put quotes"),
        ("password: hunter2\0", "control character"),
        ("log: {format: ${F}}", "put quotes around a ${VARIABLE}"),
        ("upstreams:", "no upstreams"),
        ("upstreams: a.txt", "upstreams: expected a list"),
        ("upstreams:\n-", "upstreams[0]: expected an upstream"),
        ("upstreams: [hunter2]", "upstreams[0]: expected an upstream"),
        ("upstreams: ['http://u:hunter2@a.example:0']", "out of range"),
        ("upstreams: [{file: a, url: b}]", "exactly one of"),
        ("upstreams: [{file: a, refresh: 1m}]", "only for a list_url"),
        ("upstreams: [{file: a, password: hunter2}]", "no username"),
        ("upstreams: [{file: a, username: u, password: x,hunter2}]", "holds a comma"),
        ("upstreams: [{file: a, password:hunter2}]", "unknown key"),
        ("upstreams: [{url: 'u:a@a.example:1', password: hunter2}]", "both in url and beside it"),
        ("upstreams: [{list_url: 'http://a.example:hunter2/'}]", "expected an http"),
        ("upstreams: []\nsites:\n  *: {intercept: true}", 'as in "*"'),
        ("upstreams: []\nca: hunter2.pem", "use `target_ca`"),
        ("- upstreams", "expected settings"),
    ],
)
def test_a_mistake_is_placed_and_explained_without_its_value(load: Load, text: str, message: str) -> None:
    with pytest.raises(ConfigError) as caught:
        load(text)
    assert "gateway.yaml: " in str(caught.value)
    assert message in str(caught.value)
    assert "hunter2" not in str(caught.value)


@pytest.mark.parametrize("name", ["gateway.yaml", "tiers.yaml", "server.yaml"])
def test_the_examples_load(name: str) -> None:
    env = dict.fromkeys(("LIST_KEY", "GATE_PASSWORD", "ROTAGATE_PASSWORD", "ROTAGATE_TOKEN"), "x")
    settings = load_settings(ROOT / "config" / name, env=env)
    origins = [source.origin.location for source in settings.upstreams if isinstance(source, ListSource)]
    assert settings.listen.port == 8899
    assert all(not read_file(path).skipped for path in origins if isinstance(path, Path))


def test_every_key_is_documented() -> None:
    documented = set(re.findall(r"`(\w+)`", (ROOT / "docs/configuration.md").read_text(encoding="utf-8")))
    assert {key for model in (SettingsFile, *SECTIONS.values()) for key in model.model_fields} <= documented


def test_choices_take_any_letter_case_and_statuses_need_no_brackets(load: Load) -> None:
    site = "sites:\n  a.example:\n    rotate: Connection\n    pace_statuses: 429, 503"
    settings = load(f"strategy: Round_Robin\nlog: {{level: DEBUG, format: JSON}}\n{site}")
    rule = settings.rules.sites["a.example"]
    assert (settings.rules.strategy, settings.log.level, settings.log.format) == (
        "round_robin",
        "debug",
        "json",
    )
    assert (rule.rotate, rule.pace_statuses) == ("connection", {429, 503})


def test_intercept_may_be_forced_and_the_flag_leaves_it_so(load: Load, tmp_path: Path) -> None:
    load("intercept: Force\nsites: {a.test: {}, b.test: {intercept: 'true'}, c.test: {intercept: false}}")
    rules = load_settings(tmp_path / "gateway.yaml", env={}, intercept=True).rules
    assert [rule.intercept for rule in rules.sites.values()] == ["force", True, False]
    assert load("sites: {a.test: {intercept: force}}").intercepts
    with pytest.raises(ConfigError, match="intercept: expected true, false or force"):
        load("intercept: always")
