"""The commands that talk to a running gateway."""

import json
from urllib.parse import quote

import pytest

from gateway.cli import show
from gateway.demo.fleet import Mode
from tests.admin.outcomes import with_broken_upstream
from tests.kit import OK, free_port
from tests.store.steps import learn_pace

EMPTY_JSON = b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\n{}"
HOSTILE = "[bold red]x[/] \x1b[2J\x1b]0;title\x07"


async def test_status_shows_what_works_what_does_not_and_why(world):
    down, good, site = await world.upstream(Mode.DOWN), await world.upstream(), await world.site()
    pools = {"default": {"price_per_gb": 1e6, "daily_limit_gb": 5}}
    gateway = await world.gateway([down, good], strategy="round_robin", pools=pools)
    await gateway.get(site.url())
    lease = (await gateway.api("/leases", "POST")).json
    await gateway.api(f"/leases/{lease['id']}", "DELETE")
    await gateway.get(site.url(), user="session-cart")
    await gateway.get(site.url("/status/429", host="other.test"))

    code, output, errors = await world.cli("status", "--admin", gateway.admin)
    assert (code, errors) == (0, "")
    [row] = [line for line in output.splitlines() if f":{down.port} " in line]
    assert row.split()[2:4] == ["cooling", "connect_refused"]
    for shown in ("1 eligible, 1 cooling", "1 session, 0 leases, 1 block", "cart", "other.test", "5.0 GB"):
        assert shown in output


async def test_status_shows_learned_paces(world):
    gateway, site = await world.gateway([await world.upstream()]), await world.site()
    await gateway.get(site.url(host="other.test"))
    pace = await learn_pace(gateway, site)
    _, output, _ = await world.cli("status", "--admin", gateway.admin)
    assert ["site.test", f"{1000 * pace:,.0f}", "ms"] in [line.split() for line in output.splitlines()]
    assert "other.test" not in output


async def test_status_shows_leases_and_problems(world):
    gone = {"list_url": f"http://127.0.0.1:{free_port()}/?key=secret"}
    gateway = await world.gateway([await world.upstream(), gone])
    await gateway.api("/leases", "POST", json={"holder": "[bold]crawler[/]"})
    _, output, _ = await world.cli("status", "--admin", gateway.admin)
    assert "[bold]crawler[/]" in output
    assert "list_url 127.0.0.1: cannot connect" in output
    assert "secret" not in output


async def test_status_of_a_large_pool_is_short_and_can_be_narrowed_or_paged(world):
    lists = ["127.3.0.1:20001-30100", {"url": "127.3.0.2:20001-20003", "pool": "spare"}]
    gateway = await world.gateway(lists, budget={"attempts": 20_000})  # None is screened.
    status = ("status", "--admin", gateway.admin)
    _, output, _ = await world.cli(*status)
    assert len(output.splitlines()) < 50
    assert "Showing 30 of 10,103" in output

    spare = json.loads((await world.cli(*status, "--json", "--pool", "spare", "--state", "eligible"))[1])
    assert spare.pop("summary")["upstreams"]["total"] == 10_103
    assert spare == (await gateway.api("/upstreams?pool=spare")).json
    everything = json.loads((await world.cli(*status, "--json", "--limit", 20_000))[1])
    assert len({upstream["id"] for upstream in everything["upstreams"]}) == 10_103


async def test_explain_lists_the_attempts_and_outside_text_stays_text(world):
    refusal = f"HTTP/1.1 502 No\r\nContent-Length: {len(HOSTILE)}\r\n\r\n{HOSTILE}".encode()
    gateway = await world.gateway([await world.replying(refusal)], budget={"attempts": 1})
    user = quote("session-[bold]x[/]", safe="")
    id = (await gateway.get("https://site.test/", user=user)).headers["Rotagate-Request"]
    code, output, _ = await world.cli("explain", id, "--admin", gateway.admin)
    assert code == 0
    for shown in ("CONNECT site.test:443", "tunnel_refused", "502 Bad Gateway", "[bold]x[/]"):
        assert shown in output
    assert "\x1b" not in output
    _, output, _ = await world.cli("explain", id, "--json", "--admin", gateway.admin)
    assert json.loads(output)["attempts"] == (await gateway.api(f"/requests/{id}")).json["attempts"]


def test_markup_and_terminal_escapes_are_printed_as_text(capsys):
    show.line(HOSTILE)
    show.facts([("Error", HOSTILE)])
    show.table(["Holder"], [[HOSTILE]])
    output = capsys.readouterr().out
    assert output.count("[bold red]x[/]") == 3
    assert "\x1b" not in output


async def test_import_labels_and_reports(world):
    gateway, text = await world.gateway(), b"127.3.0.1:1080:alice:secret\n127.3.0.1:99999:bob:secret\n"
    options = ("--admin", gateway.admin, "--scheme", "socks5", "--pool", "dc", "--country", "DE", "--tier", 2)
    code, output, errors = await world.cli("import", "-", *options, input=text)
    assert (code, output) == (0, "1 added, 0 unchanged, 1 skipped\n")
    assert errors.startswith("skipped line 2: ")
    assert "secret" not in errors
    [added] = await gateway.upstreams()
    assert [added[key] for key in ("scheme", "pool", "country", "tier")] == ["socks5", "dc", "de", 2]
    (world.folder / "list.txt").write_bytes(text)
    assert json.loads((await world.cli("import", "list.txt", *options, "--json"))[1])["unchanged"] == 1


async def test_disable_and_enable(world):
    gateway = await world.gateway([await world.upstream()])
    [id] = [upstream["id"] for upstream in await gateway.upstreams()]
    assert (await world.cli("disable", id, "--admin", gateway.admin))[1].endswith(" is disabled\n")
    assert await gateway.states() == ["disabled"]
    _, output, _ = await world.cli("enable", id, "--admin", gateway.admin, "--json")
    assert [json.loads(output)["state"]] == await gateway.states() == ["eligible"]


@pytest.mark.parametrize(
    ("command", "said"),
    [
        (("explain", "no/such?id"), "unknown request or upstream 'no/such?id'"),
        (("disable", "\x1b[2J"), r"unknown upstream '\x1b[2J'"),
        (("import", "missing.txt"), "missing.txt: cannot be read"),
        (("import", "-"), "no usable upstream"),
        (("import", "-", "--pool", "a b"), "pool: a pool's name"),
    ],
)
async def test_a_mistake_gets_one_plain_line(world, command, said):
    gateway = await world.gateway()
    code, output, errors = await world.cli(*command, "--admin", gateway.admin)
    assert (code, output, errors.count("\n")) == (1, "", 1)
    assert errors.startswith(f"rotagate: {said}")


@pytest.mark.parametrize("way", ["address", "variable", "listen", "config"])
async def test_ways_to_find_the_gateway_whatever_the_proxy_variables(world, way):
    trap, gateway = await world.upstream(), await world.gateway(admin_token="t0ken")
    port = gateway.ports[2]
    config = world.folder / "found.yaml"
    config.write_text(f"admin_listen: 127.0.0.1:{port}\nadmin_token: t0ken\nupstreams: ['${{UNSET}}']")
    options, env = {
        "address": (("--admin", f"127.0.0.1:{port}", "--token", "t0ken"), {"ROTAGATE_TOKEN": "stale"}),
        "variable": ((), {"ROTAGATE_ADMIN": f"{gateway.admin}/", "ROTAGATE_TOKEN": "t0ken"}),
        "listen": (("--listen", f"127.0.0.1:{port - 2}"), {"ROTAGATE_TOKEN": "t0ken"}),
        "config": (("--config", config), {"ROTAGATE_TOKEN": "stale"}),
    }[way]
    proxies = dict.fromkeys(("http_proxy", "HTTP_PROXY", "ALL_PROXY"), trap.url)
    code, output, errors = await world.cli("status", *options, env=env | proxies)
    assert (code, errors, trap.connections) == (0, "", 0)
    assert "No upstreams" in output


async def test_no_gateway_or_no_way_in(world):
    guarded, down = await world.gateway(admin_token="right"), await world.upstream(Mode.DOWN)
    for options, said in [
        ((down.url,), f"no gateway is running at {down.url}"),
        ((guarded.admin,), "needs its admin token"),
        ((guarded.admin, "--token", "wr\xf6ng"), "refused the admin token"),
        ((guarded.proxy,), "is not a gateway's admin port"),
        ((f"127.0.0.1:{await world.replying(OK)}",), "is not a gateway's admin port"),
        ((f"127.0.0.1:{await world.replying()}",), "is not a gateway's admin port"),
        ((f"127.0.0.1:{await world.replying(EMPTY_JSON)}",), "is not a gateway's admin port"),
        ((guarded.admin, "--token", "two\nlines"), "the admin token holds a line break"),
        (("127.0.0.1:port",), "must be a URL or HOST:PORT"),
    ]:
        code, output, errors = await world.cli("status", "--admin", *options)
        assert (code, output, errors.count("\n")) == (1, "", 1), errors
        assert said in errors


@pytest.mark.parametrize(("width", "shown"), [(80, "ID State Exit"), (24, "ID State")])
def test_optional_columns_are_left_out_on_a_narrow_terminal(monkeypatch, capsys, width, shown):
    monkeypatch.setattr(show, "_PIPE_WIDTH", width)
    show.table(
        ("ID", "State", "Reason", "Exit"), [("0123456789ab", "eligible", None, "127.0.0.1")], optional=1
    )
    assert capsys.readouterr().out.splitlines()[1].split() == shown.split()


async def test_status_and_explain_tell_of_a_broken_upstream(world):
    gateway, replies = await with_broken_upstream(world)
    bad, good, *_ = await gateway.upstreams()
    served = sum(reply.status == 200 for reply in replies)
    output = (await world.cli("status", "--admin", gateway.admin))[1]
    assert f"{served * 1000 // 40 / 10:g}% of 40 finished" in output
    assert " broken" in output

    request = [reply for reply in replies if reply.status == 502][-1].headers["Rotagate-Request"]
    for id, shown in (request, "broken"), (bad["id"], "bad_results"):
        code, output, _ = await world.cli("explain", id, "--admin", gateway.admin)
        assert code == 0
        assert f"Upstream {bad['id']} is distrusted because {bad['distrusted']}." in output
        assert shown in output
    output = (await world.cli("explain", good["id"], "--admin", gateway.admin))[1]
    assert "eligible" in output
    assert "distrusted" not in output
