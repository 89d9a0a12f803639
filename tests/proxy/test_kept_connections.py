"""Which decrypted requests share a connection to the target, and which share an exit."""

import asyncio
from collections import defaultdict

import pytest
from aiohttp import web

from gateway.demo.fleet import ConnectionCap
from tests.kit import OK, server_tls, until
from tests.proxy.decrypted import Scraper, ask, intercepting, secured


async def site_of_connections(world):
    """`site.connections` has the paths that each connection asked for."""
    site = await world.site()
    site.connections = defaultdict(list)

    async def handler(request):
        site.connections[request.transport].append(request.path)
        assert not request.transport.get_extra_info("ssl_object").session_reused
        response = web.json_response({"ip": request.remote})
        for name, value in request.query.items():
            response.set_cookie(name, value)
        return response

    site.handler = handler
    return site


async def test_no_connection_passes_between_sessions_leases_and_the_rest(world):
    site, gateway = await site_of_connections(world), await intercepting(world, await world.upstreams(2))
    await Scraper(world, gateway).exits(site.url("/nobody", tls=True), 8)
    lease = (await gateway.api("/leases", "POST", json={"holder": "me"})).json["id"]
    users = [f"lease-{lease}", "session-a", "session-b", "session-c"]
    for user in users * 2:
        await Scraper(world, gateway, user).exits(site.url(f"/{user}", tls=True), 2)
    by_connection = sorted(path for paths in site.connections.values() for path in set(paths))
    assert by_connection == sorted(["/nobody", "/nobody", *(f"/{user}" for user in users)])


@pytest.mark.parametrize("options", [{}, {"rotating": True}])
async def test_an_endpoint_gives_each_request_a_new_connection_opened_ahead(world, options):
    endpoint, site = await world.upstream(round_trip=0.02), await site_of_connections(world)
    gateway = await intercepting(world, [(endpoint, options)])
    await Scraper(world, gateway).exits(site.url(tls=True), 30)
    assert list(site.connections.values()) == [["/"]] * 30
    assert gateway.engine.standby.used > 20
    await Scraper(world, gateway, "session-a").exits(site.url("/a", tls=True), 3)
    assert ["/a"] * 3 in site.connections.values()


async def test_nothing_is_opened_ahead_through_a_priced_endpoint(world):
    endpoint, site = await world.upstream(), await world.site()
    gateway = await intercepting(world, [endpoint], pools={"default": {"price_per_gb": 5}})
    await Scraper(world, gateway).exits(site.url(tls=True), 20)
    assert len(endpoint.asked) == 20
    assert (await gateway.view(endpoint))["bytes"] > 20 * 5000  # Handshakes are billed too.


async def test_idle_connections_give_way_under_a_limit(world):
    caps, site = [ConnectionCap(2), ConnectionCap(2)], await world.site()
    upstreams = [(await world.upstream(cap=cap, round_trip=0.01), {"max_connections": 2}) for cap in caps]
    scraper = Scraper(world, await intercepting(world, upstreams, strategy="round_robin"))
    for number in range(6):
        await scraper.exits(site.url(host=f"{number}.site.test", tls=True), 4)
    assert [(len(upstream.asked), upstream.cap.refused) for upstream, _ in upstreams] == [(6, 0), (6, 0)]


async def closing_target(world, heard, *, answers):
    """Each connection answers so many requests, and closes on reading the next."""

    async def target(reader, writer):
        await writer.start_tls(server_tls())
        for _ in range(answers):
            heard.append(await reader.readuntil(b"\r\n\r\n"))
            writer.write(OK)
        heard.append(await reader.readuntil(b"\r\n\r\n"))

    return await world.script(target)


@pytest.mark.parametrize(("method", "status", "times"), [("POST", b"502", 1), ("GET", b"200", 2)])
async def test_only_a_safe_request_is_sent_again_when_a_kept_connection_closes(world, method, status, times):
    heard, gateway = [], await intercepting(world, await world.upstreams(2))
    connection = await secured(gateway, await closing_target(world, heard, answers=2), user="session-a")
    for _ in range(2):
        await ask(connection, "GET / HTTP/1.1\r\nHost: site.test")
    assert (await ask(connection, f"{method} /it HTTP/1.1\r\nHost: site.test")).split()[1] == status
    assert sum(b"/it" in head for head in heard) == times
    assert [upstream["failures"] for upstream in await gateway.upstreams()] == [0, 0]


async def test_a_post_takes_a_kept_connection_only_while_that_is_unlikely_to_close(world):
    site, gateway = await site_of_connections(world), await intercepting(world, await world.upstreams(2))
    scraper = Scraper(world, gateway, "session-a")
    for path, pause in ("/new", 0.1), ("/fresh", 0), ("/busy", 1.2), ("/stale", 1.2), ("/outlived", 0):
        await scraper.request("POST", site.url(path, tls=True), data=b"x")
        await asyncio.sleep(pause)
    assert list(site.connections.values()) == [["/new", "/fresh", "/busy"], ["/stale", "/outlived"]]


async def test_posts_do_not_fail_on_a_target_that_closes_after_each_without_saying_so(world):
    async def target(reader, writer):
        await writer.start_tls(server_tls())
        await reader.readuntil(b"\r\n\r\n")
        writer.write(OK)
        await asyncio.sleep(0.01)

    gateway = await intercepting(world, await world.upstreams(2))
    connection = await secured(gateway, await world.script(target), user="session-a")
    for _ in range(10):
        assert (await ask(connection, "POST / HTTP/1.1\r\nHost: site.test")).startswith(b"HTTP/1.1 200")


async def test_a_script_that_logs_in_stays_on_the_exit_of_its_login(world):
    site, gateway = await site_of_connections(world), await intercepting(world, await world.upstreams(5))
    for account in ("alice", "bobby"):
        scraper = Scraper(world, gateway)
        login = await scraper.request("POST", site.url(f"/?in=1&sid={account}", tls=True))
        exits = await scraper.exits(site.url(tls=True), 5)
        exits += await scraper.exits(site.url(f"/?sid={account}-renewed", tls=True), 1)
        exits += await Scraper(world, gateway).exits(
            site.url(host="www.site.test", tls=True), 5, headers={"Cookie": f"sid={account}-renewed"}
        )
        assert set(exits) == {login.json["ip"]}
    assert len((await gateway.api("/sessions")).json["sessions"]) == 2
    await gateway.stop()
    again = await world.gateway(config=gateway.config)
    assert (await again.api("/sessions")).json["sessions"] == []


async def test_a_script_that_only_collects_cookies_rotates(world):
    site = await site_of_connections(world)
    gateway = await intercepting(world, await world.upstreams(4), strategy="round_robin")
    await Scraper(world, gateway).request("POST", site.url("/?sid=secret&track=1", tls=True))
    assert len(set(await Scraper(world, gateway).exits(site.url("/?track=1", tls=True), 8))) == 4


async def test_a_login_through_an_endpoint_keeps_the_exit_that_its_post_had(world):
    endpoint, site = await world.upstream(), await site_of_connections(world)
    entry = {"url": endpoint.url, "username": "me[-session-{session}]", "password": "p", "rotating": True}
    gateway = await intercepting(world, [entry], standby=False)
    scraper = Scraper(world, gateway)
    await scraper.request("POST", site.url("/search", tls=True))
    await scraper.request("POST", site.url("/login?sid=1", tls=True))
    await scraper.get(site.url("/a", tls=True))
    await scraper.get(site.url("/b", host="www.site.test", tls=True), headers={"Cookie": "sid=1"})
    search, login, later = (asked.login[0] for asked in endpoint.asked)
    assert search != login == later
    assert list(site.connections.values()) == [["/search"], ["/login", "/a"], ["/b"]]
    await until(lambda: len(endpoint.open) == 2)


@pytest.mark.parametrize("header", ["Bearer {who}", 'Digest username="{who}", nc={n}', "NTLM {who}{n}"])
async def test_authorization_keeps_an_exit(world, header):
    site, gateway = await world.site(), await intercepting(world, await world.upstreams(4))
    exits = defaultdict(set)
    for who in "ab":
        scraper = Scraper(world, gateway)
        for n in range(6):
            headers = {"Authorization": header.format(who=who, n=n)}
            exits[who].update(await scraper.exits(site.url(tls=True), 1, headers=headers))
    assert len(exits["a"]) == len(exits["b"]) == 1
    assert exits["a"] != exits["b"]


async def test_rotate_request_ignores_logins(world):
    site = await site_of_connections(world)
    sites = {"*": {"rotate": "request"}}
    gateway = await intercepting(world, await world.upstreams(4), strategy="round_robin", sites=sites)
    scraper = Scraper(world, gateway)
    await scraper.request("POST", site.url("/?sid=1", tls=True))
    assert len(set(await scraper.exits(site.url(tls=True), 4, headers={"Authorization": "Bearer a"}))) == 4


async def test_rotate_connection_keeps_an_exit_until_the_client_closes(world):
    site = await world.site()
    gateway = await intercepting(world, await world.upstreams(4), sites={"*": {"rotate": "connection"}})
    connections = [await secured(gateway, site.tls_port) for _ in "ab"]
    for _ in range(4):
        for path, connection in zip("ab", connections, strict=True):
            await ask(connection, f"GET /{path} HTTP/1.1\r\nHost: site.test")
    assert len(set(site.hits)) == len({address for address, _ in site.hits}) == 2
    for _, writer in connections:
        writer.close()
    await until(lambda: not gateway.engine.sessions.on)


async def test_no_connection_passes_between_logins(world):
    site, gateway = await site_of_connections(world), await intercepting(world, await world.upstreams(2))
    for name in ("alice", "bobby", "carol"):
        scraper = Scraper(world, gateway)
        await scraper.request("POST", site.url(f"/?sid={name}", tls=True))
        await scraper.exits(site.url(f"/{name}", tls=True), 2)
        await Scraper(world, gateway).exits(site.url(tls=True), 4)
    own = sorted(paths for paths in site.connections.values() if set(paths) != {"/"})
    assert own == [["/alice"] * 2, ["/bobby"] * 2, ["/carol"] * 2]


async def test_a_silent_upstream_is_charged_though_its_client_closes_first(world):
    upstreams, site = await world.upstreams(2), await world.site()

    async def handler(request):
        if request.remote == upstreams[0].exit:
            await asyncio.Event().wait()

    site.handler = handler
    gateway = await intercepting(world, upstreams, strategy="round_robin", budget={"response": "600ms"})
    _, writer = await secured(gateway, site.tls_port)
    writer.write(b"GET / HTTP/1.1\r\nHost: site.test\r\n\r\n")
    await until(lambda: site.hits)
    writer.close()
    await ask(await secured(gateway, site.tls_port), "GET / HTTP/1.1\r\nHost: site.test")  # the witness
    await gateway.quiet()
    assert (await gateway.view(upstreams[0]))["failures"] == 1


@pytest.mark.parametrize("method", ["GET", "POST"])
async def test_nothing_is_sent_for_a_client_that_closes_while_its_connection_opens(world, method):
    upstreams, site = await world.upstreams(2, round_trip=0.1), await world.site()
    gateway = await intercepting(world, upstreams)
    _, writer = await secured(gateway, site.tls_port)
    writer.write(f"{method} / HTTP/1.1\r\nHost: site.test\r\n\r\n".encode())
    await until(lambda: gateway.gateway.proxy.busy)
    writer.close()
    await gateway.quiet()
    assert site.hits == []


async def test_a_login_whose_cookie_came_before_its_password_keeps_an_exit(world):
    site, gateway = await site_of_connections(world), await intercepting(world, await world.upstreams(4))
    scraper = Scraper(world, gateway)
    await scraper.get(site.url("/?PHPSESSID=1", tls=True))
    login = await scraper.request("POST", site.url(tls=True), data={"password": "x"}, chunked=True)
    assert set(await scraper.exits(site.url(tls=True), 8)) == {login.json["ip"]}


async def test_past_the_cap_the_oldest_kept_tls_connection_is_closed(world, monkeypatch):
    monkeypatch.setattr("gateway.upstream.idle.MAX_IDLE", 12)
    upstreams, site = await world.upstreams(2), await world.site()
    scraper = Scraper(world, await intercepting(world, upstreams))
    for number in range(8):
        await scraper.get(site.url(host=f"{number}.site.test", tls=True))
    await until(lambda: sum(len(upstream.open) for upstream in upstreams) == 3)


async def test_a_kept_connection_that_closes_late_is_the_requests_failure_and_cools_nobody(world):
    async def handler(request):
        if request.path == "/crash":
            await asyncio.sleep(0.5)
            request.transport.close()

    site = await world.site()
    site.handler = handler
    gateway = await intercepting(
        world, await world.upstreams(3, round_trip=0.02), budget={"connect": "400ms"}
    )
    scraper = Scraper(world, gateway)
    await scraper.exits(site.url(tls=True), 9)
    assert set((await scraper.get(site.url("/crash", tls=True))).failures) == {"bad_reply"}
    assert await gateway.states() == ["eligible"] * 3
