"""The gateway as a process: starting, reloading, logging and stopping."""

import asyncio
import errno
import json
import signal
import socket

import pytest

from gateway.demo.fleet import Mode
from gateway.upstream import dialer
from tests.kit import ROTAGATE, free_port, login, require, until


async def test_a_list_alone_is_enough(world):
    upstream, site = await world.upstream(login=("al", "pw")), await world.site()
    (world.folder / "proxies.txt").write_text(f"127.0.0.1:{upstream.port}:al:pw\n")
    process = await asyncio.create_subprocess_exec(
        *ROTAGATE, "serve", "proxies.txt", "--listen", "127.0.0.1:0",
        stdout=asyncio.subprocess.PIPE, cwd=world.folder, env=world.env(),
    )  # fmt: skip
    world.push_async_callback(process.wait)
    world.callback(process.terminate)
    banner = (await process.stdout.readuntil(b"NO_PROXY=")).decode()
    exports = next(line for line in banner.splitlines() if "export http_proxy" in line)
    _, page, _ = await world.run("sh", "-c", f"{exports}; {require('curl')} -s {site.url()}")
    assert json.loads(page) == {"ip": upstream.exit}


async def test_scheme_is_for_the_lines_of_a_list_that_name_none(world):
    socks, plain, site = await world.upstream(scheme="socks5"), await world.upstream(), await world.site()
    path = world.folder / "proxies.txt"
    path.write_text(f"127.0.0.1:{socks.port}\n{plain.url}\n")
    gateway = await world.process(args=[path, "--scheme", "socks5"], strategy="round_robin")
    assert [upstream["scheme"] for upstream in await gateway.upstreams()] == ["socks5", "http"]
    assert socks.exit in {await gateway.exit_for(site.url(host="127.0.0.1")) for _ in range(2)}

    code, _, errors = await world.cli("serve", path, "--scheme", "sock5")
    assert (code, errors) == (
        1,
        "rotagate: --scheme: expected one of http, https, socks4, socks4a, socks5, socks5h\n",
    )


async def test_a_reload_keeps_tunnels_and_what_was_learned(world):
    (old, new), down, site = await world.upstreams(2), await world.upstream(Mode.DOWN), await world.site()
    gateway = await world.process([down, old], strategy="round_robin")
    reader, writer = await gateway.tunnel(site.port)
    world.write_config([down, new], gateway.config, password="sesame")
    await until(lambda: "reloaded" in gateway.log)
    assert (await gateway.get(site.url())).status == 407
    assert await gateway.exit_for(site.url(), user="user", password="sesame") == new.exit
    assert await gateway.state(down) == ("cooling", "connect_refused")
    writer.write(b"GET / HTTP/1.0\r\n\r\n")
    assert old.exit.encode() in await reader.read()

    gateway.process.send_signal(signal.SIGHUP)
    await until(lambda: gateway.log.count("reloaded") == 2)


async def test_sigterm_lets_requests_finish_and_bounds_the_wait(world):
    site = await world.site()
    gateway = await world.process([await world.upstream()], drain="2s")
    idle, _ = await gateway.tunnel(site.port)
    slow = asyncio.ensure_future(gateway.get(site.url("/sleep/0.5")))
    await until(lambda: site.hits)
    assert await gateway.stop() == 0
    assert ((await slow).status, await idle.read()) == (200, b"")


async def test_a_second_signal_exits_at_once(world):
    silent = await world.upstream(Mode.SILENT)
    gateway = await world.process([silent], drain="1h")
    await gateway.open(b"GET http://site.test/ HTTP/1.0\r\n\r\n")
    await until(lambda: silent.asked)
    gateway.process.send_signal(signal.SIGTERM)
    await until(lambda: "signal again" in gateway.log)
    assert await asyncio.wait_for(gateway.stop(signal.SIGINT), 5) == 130


async def test_ctrl_c_does_not_wait_for_silent_upstreams(world):
    silent = await world.upstreams(3, Mode.SILENT)
    gateway = await world.process(silent, drain="1h", budget={"connect": "1h", "deadline": "1h"})
    await gateway.open(b"CONNECT site.test:443 HTTP/1.0\r\n\r\n")
    reader, _ = await gateway.open(b"GET http://site.test/ HTTP/1.0\r\n\r\n")
    await until(lambda: sum(len(upstream.asked) for upstream in silent) >= 2)
    assert await asyncio.wait_for(gateway.stop(signal.SIGINT), 8) == 0
    assert (await reader.read()).startswith(b"HTTP/1.1 503 ")


@pytest.mark.parametrize("key", ["listen", "admin_listen"])
async def test_a_port_in_use_is_a_plain_error(world, key):
    port = world.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1]
    listeners = dict.fromkeys(["listen", "session_listen", "admin_listen"], "127.0.0.1:0")
    config = world.write_config([], **listeners | {key: f"127.0.0.1:{port}"})
    code, _, errors = await world.cli("serve", "--config", config)
    assert (code, errors) == (
        1,
        f"rotagate: cannot listen on 127.0.0.1:{port} ({key}): address already in use\n",
    )


async def test_it_will_not_listen_beyond_loopback_without_a_password(world):
    config = world.write_config([])
    code, _, errors = await world.cli("serve", "--config", config, "--listen", f"0.0.0.0:{free_port()}")
    assert (code, "ROTAGATE_PASSWORD" in errors) == (1, True)


async def test_the_log_has_a_line_for_each_transition_and_failure_and_is_bounded(world):
    gateway = await world.process([await world.upstream(Mode.DOWN)])
    first = await gateway.get("http://site.test/?key=private")
    for _ in range(200):
        await gateway.get("http://site.test/")
    lines = gateway.log.split("NO_PROXY")[1].splitlines()[2:]
    assert "eligible -> cooling for" in lines[0]
    assert "connect_refused at connect" in lines[0]
    assert (
        f"request {first.json['request']} GET site.test:80 502: 1 attempt failed (connect_refused)"
        in lines[1]
    )
    assert len(lines) < 110
    assert "private" not in gateway.log


async def test_the_json_access_log_has_every_request(world):
    site, gateway = (
        await world.site(),
        await world.process([await world.upstream()], args=["--log-json", "--access-log"]),
    )
    replies = [await gateway.get(site.url()) for _ in range(60)]
    await gateway.stop()
    lines = [json.loads(line) for line in gateway.log.splitlines() if line.startswith("{")]
    assert [(line["request"], line["upstream"], line["status"]) for line in lines] == [
        (reply.headers["Rotagate-Request"], reply.upstream, 200) for reply in replies
    ]


async def test_no_password_is_in_any_output_with_debug_logging_on(world):
    secret, site = "s3cr3t/Pa55", await world.site()
    token = login("al", secret).split()[1]
    telltale = f"HTTP/1.1 407 bad {secret}\x1b[2J\r\nX-Squid-Error: {token}\r\n\r\n{secret}".encode()
    entries = [
        (await world.replying(telltale), {"username": "al", "password": secret}),
        (await world.replying(secret.encode()), {"username": "al", "password": secret}),
        await world.upstream(Mode.DOWN, login=("al", secret)),
        await world.upstream(Mode.REJECTING, scheme="socks5", login=("al", secret)),
    ]
    gateway = await world.process(entries, args=["--debug"], password="cl13nt-pw", health={"url": site.url()})
    output = ""
    for tls in (False, True):
        output += repr(await gateway.get(site.url(tls=tls), user="user", password="cl13nt-pw"))
    output += repr(
        await gateway.raw(f"GET http://a/ HTTP/1.1\r\nProxy-Authorization\x01: {token}\r\n\r\n".encode())
    )
    for path in ("/status", "/requests", "/transitions", "/sites", "/../../metrics", "/upstreams"):
        output += (await gateway.api(path)).body.decode()
    await gateway.stop()
    output += gateway.log + "".join(path.read_text("latin-1") for path in world.folder.glob("*.db*"))
    assert "407 Proxy Authentication Required" in output
    assert not [word for word in (secret, "s3cr3t", token, "cl13nt-pw") if word in output]
    assert "\x1b" not in gateway.log


def limited(soft, hard):
    return [require("prlimit"), f"--nofile={soft}:{hard}"]


async def test_the_descriptor_limit_is_raised_at_start(world):
    site = await world.site()
    gateway = await world.process([await world.upstream()], prefix=limited(64, 1024))
    assert len([await gateway.tunnel(site.port) for _ in range(100)]) == 100


async def test_out_of_descriptors_it_refuses_clearly_blames_no_one_and_recovers(world):
    site, upstreams = await world.site(), await world.upstreams(2)
    gateway = await world.process(upstreams, prefix=limited(200, 200))
    heads, writers = [], []
    for _ in range(150):
        reader, writer = await gateway.open(b"CONNECT site.test:%d HTTP/1.0\r\n\r\n" % site.port)
        heads.append(await reader.readline())
        writers.append(writer)
        if b" 503 " in heads[-1]:
            writer.close()
    assert {head[9:12] for head in heads} == {b"200", b"503"}
    assert b"descriptors" in heads[-1]
    assert [(u["state"], u["failures"]) for u in await gateway.upstreams()] == [("eligible", 0)] * 2
    for writer in writers:
        writer.close()

    async def serves():
        return (await gateway.get(site.url())).status == 200

    await until(serves)


async def test_out_of_ports_blames_no_one(world, monkeypatch):
    gateway = await world.gateway(await world.upstreams(3))

    async def no_port(*args):
        raise OSError(errno.EADDRNOTAVAIL, "Cannot assign requested address")

    # Using up the machine's ports would break other tests.
    monkeypatch.setattr(dialer.Dialer, "_dial", no_port)
    reply = await gateway.get("http://site.test/")
    assert (reply.status, reply.failures) == (503, ["local_resource"])
    assert await gateway.states() == ["eligible"] * 3


@pytest.mark.parametrize("opening", [b"", b"GET http://si", b"\5"])
async def test_more_silent_clients_than_descriptors_do_not_starve_the_rest(world, opening):
    site = await world.site()
    gateway = await world.process([await world.upstream()], prefix=limited(256, 256))
    for _ in range(4):
        for _ in range(150):
            await gateway.open(opening)
        assert (await gateway.get(site.url(tls=True))).status == 200


async def test_the_demo_shows_rotation_failover_recovery_and_opened_https(world):
    code, shown, log = await world.cli("demo", "--once", "--listen", "127.0.0.1:0")
    _, *plain, https = shown.split("\n== ")
    acts = [{line.split()[-1] for line in act.splitlines()[1:] if line} for act in plain]
    assert (code, [len(exits) for exits in acts]) == (0, [3, 2, 3])
    assert shown.count(" via ") == shown.count("200 via ")
    assert "probe -> eligible" in log
    tunnelled, opened = https.splitlines()[1:]
    assert tunnelled.count("127.0.0.") == 1
    assert opened.endswith("30 of 30 pages, from 127.0.0.11, 127.0.0.12, 127.0.0.13")
