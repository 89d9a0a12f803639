"""The admin API, over real sockets."""

import asyncio
from base64 import b64encode

import pytest
from prometheus_client.parser import text_string_to_metric_families

from gateway.demo.fleet import Mode
from tests.admin.outcomes import counts
from tests.kit import free_port, until

UNSCREENED = {"attempts": 20_000}  # A pool that one request could cover is not screened.


@pytest.fixture
async def used(world):
    """A gateway with one upstream down and one good, after a request, a session and a block."""
    down, good, site = await world.upstream(Mode.DOWN), await world.upstream(), await world.site()
    pools = {"default": {"price_per_gb": 2, "daily_limit_gb": 1}}
    gateway = await world.gateway([down, good], strategy="round_robin", pools=pools)
    gateway.first = await gateway.get(site.url("/private?key=secret"))
    await gateway.get(site.url(), user="session-cart,strict")
    await gateway.get(site.url("/status/429", host="other.test"))
    await gateway.quiet()
    gateway.down, gateway.good = gateway.pool.upstreams
    return gateway


def some(record, *keys):
    return [record[key] for key in keys]


async def test_status(used):
    status = (await used.api("/status")).json
    assert status["upstreams"] == {"total": 2, "eligible": 1, "cooling": 1, "probe": 0, "disabled": 0}
    assert status["requests"] == counts(served=2, blocked=1)
    assert status["failures"] == {"connect_refused": 1, "target_blocked": 1}
    assert some(status, "sessions", "leases", "blocks", "problems") == [1, 0, 1, []]
    [pool] = status["pools"]
    assert pool["cost_today"] == pytest.approx(pool["bytes_today"] * 2 / 1e9)
    assert (pool["bytes"] > 0, pool["daily_limit_bytes"], pool["at_limit"]) == (True, 10**9, False)


async def test_an_upstream_with_its_transitions_and_blocks(used):
    down = (await used.api(f"/upstreams/{used.down}")).json
    assert some(down, "state", "reason", "stage") == ["cooling", "connect_refused", "connect"]
    assert down["since"] < down["until"]
    assert 0 < down["seconds_left"] <= 10
    assert [some(change, "from", "to") for change in down["transitions"]] == [["eligible", "cooling"]]
    [block] = (await used.api(f"/upstreams/{used.good}")).json["blocks"]
    assert some(block, "site", "reason") == ["other.test", "target_blocked"]


async def test_transitions_are_newest_first(used):
    for action, state in ("disable", "disabled"), ("enable", "eligible"):
        assert (await used.api(f"/upstreams/{used.good}/{action}", "POST")).json["state"] == state
    changes = (await used.api("/transitions?offset=1&limit=2")).json["transitions"]
    assert [some(c, "upstream", "to") for c in changes] == [[used.good, "disabled"], [used.down, "cooling"]]


async def test_a_request_keeps_its_attempts_but_not_its_path(used):
    id = used.first.headers["Rotagate-Request"]
    reply = await used.api(f"/requests/{id}")
    assert some(reply.json, "status", "upstream", "open") == [200, used.good, False]
    assert reply.failures == ["connect_refused", None]
    assert b"private" not in reply.body
    assert (await used.api("/requests?offset=2")).json["requests"][0]["id"] == id


async def test_requests_can_be_narrowed_to_the_failed(used):
    await used.api(f"/upstreams/{used.good}/disable", "POST")
    id = (await used.get("http://site.test/")).headers["Rotagate-Request"]
    assert [request["id"] for request in (await used.api("/requests?failed=true")).json["requests"]] == [id]


async def test_sites_blocks_and_sessions(used):
    sites = (await used.api("/sites")).json["sites"]
    figures = [some(site, "site", "requests", "blocks", "blocked_upstreams", "pace") for site in sites]
    assert figures == [["other.test", 1, 1, 1, None], ["site.test", 2, 0, 0, None]]
    assert (await used.api("/blocks?site=other.test")).json["blocks"][0]["upstream"] == used.good
    assert (await used.api("/blocks?site=site.test")).json == {"total": 0, "blocks": []}
    [session] = (await used.api("/sessions")).json["sessions"]
    assert some(session, "session", "upstream", "site", "strict") == ["cart", used.good, "site.test", True]


async def test_traffic_gives_rates(world):
    site, gateway = await world.site(), await world.gateway([await world.upstream()])
    await until(lambda: gateway.gateway.traffic.samples)
    await gateway.get(site.url())

    async def busy():
        return [s for s in (await gateway.api("/traffic")).json["traffic"] if s["served_per_second"]]

    [sample] = await until(busy)
    assert sample["latency_ms"] > 0
    assert sample["failed_per_second"] == 0


async def test_metrics_parse_and_name_no_site_or_session(world, used):
    async with world.client.get(f"{used.admin}/metrics") as reply:
        text = await reply.text()
    families = text_string_to_metric_families(text)
    values = {(s.name, *s.labels.values()): s.value for family in families for s in family.samples}
    assert values["rotagate_requests_total", "served"] == values["rotagate_latency_seconds_count",] == 2
    assert values["rotagate_requests_total", "blocked"] == 1
    assert (
        values["rotagate_failures_total", "connect_refused"] == values["rotagate_upstreams", "cooling"] == 1
    )
    assert [values[f"rotagate_{name}",] for name in ("sessions", "leases", "blocks")] == [1, 0, 1]
    assert values["rotagate_cost_total", "default"] > 0
    assert ".test" not in text
    assert "cart" not in text


@pytest.mark.parametrize(("broken", "status"), [(False, "ok"), (True, "degraded")])
async def test_healthz(world, broken, status):
    gateway = await world.gateway([{"list_url": f"http://127.0.0.1:{free_port()}/"}] * broken)
    async with world.client.get(f"{gateway.admin}/healthz") as reply:
        assert (reply.status, await reply.json()) == (200, {"status": status})


async def test_filters_search_and_pages(world):
    spare = {"url": "socks5://alice:hunter2@[::1]:20001", "pool": "Spare", "country": "nz"}
    gateway = await world.gateway(["127.3.0.1:20001-30100", spare], budget=UNSCREENED)
    ids = list(gateway.pool.upstreams)
    await gateway.api(f"/upstreams/{ids[7]}/disable", "POST")
    for query, total, expected in [
        ({}, 10_101, ids[:100]),
        ({"limit": 0, "state": ""}, 10_101, []),
        ({"limit": 99_999}, 10_101, ids[:10_000]),
        ({"offset": 10_099}, 10_101, ids[-2:]),
        ({"state": "disabled"}, 1, [ids[7]]),
        ({"state": "disabled", "pool": "Spare"}, 0, []),
        ({"q": "operator"}, 1, [ids[7]]),
        ({"q": ids[9].upper()}, 1, [ids[9]]),
        ({"q": "http://127.3.0.1:20003"}, 1, [ids[2]]),
        ({"q": "hunter2"}, 0, []),
        *(({"q": text}, 1, ids[-1:]) for text in ("spare", "nz", "socks5", "[::1]:20001")),
    ]:
        page = (await gateway.api("/upstreams", params=query)).json
        assert (page["total"], [upstream["id"] for upstream in page["upstreams"]]) == (total, expected), query


async def test_a_paused_account_shows_all_its_upstreams_as_cooling(world):
    upstreams = await world.upstreams(12, Mode.REJECTING, login=("alice", "wrong"))
    gateway = await world.gateway(upstreams)
    await gateway.get("https://site.test/")
    status = (await gateway.api("/status")).json
    assert (status["paused_accounts"], status["upstreams"]["cooling"]) == (1, 12)
    assert (await gateway.api("/upstreams?state=cooling&q=proxy_auth")).json["total"] == 12


async def test_imports_work_at_once_survive_a_restart_and_can_be_deleted(world):
    upstream, site = await world.upstream(login=("alice", "secret")), await world.site()
    gateway, text = await world.gateway(), f"{upstream.url}\n127.0.0.1:99999:bob:secret\n"
    for added in 1, 0:
        result = (await gateway.api("/upstreams/bulk", "POST", data=text)).json
        assert some(result, "added", "unchanged", "skipped_total") == [added, 1 - added, 1]
        assert result["skipped"][0]["line"] == 2
    assert await gateway.exit_for(site.url()) == upstream.exit
    await gateway.stop()

    gateway = await world.gateway(config=gateway.config)
    [imported] = await gateway.upstreams()
    assert imported["imported"]
    assert (await gateway.api(f"/upstreams/{imported['id']}", "DELETE")).json == {"deleted": imported["id"]}
    assert await gateway.upstreams() == []


async def test_an_import_labels_its_upstreams_and_a_line_keeps_its_own_country(world):
    gateway, text = await world.gateway(), "host,port,country\n127.3.0.1,1080,de\n127.3.0.2,1080,\n"
    await gateway.api("/upstreams/bulk?scheme=socks5&pool=dc&tier=2&country=US", "POST", data=text)
    labels = [some(u, "scheme", "pool", "tier", "country") for u in await gateway.upstreams()]
    assert labels == [["socks5", "dc", 2, "de"], ["socks5", "dc", 2, "us"]]


async def test_the_same_list_imported_twice_at_once_is_added_once(world):
    gateway = await world.gateway(budget=UNSCREENED)
    imports = (gateway.api("/upstreams/bulk", "POST", data="127.3.0.1:20001-21000") for _ in range(2))
    assert sorted(reply.json["added"] for reply in await asyncio.gather(*imports)) == [0, 1000]


async def test_a_lease_from_start_to_end(world):
    gateway = await world.gateway([await world.upstream()])
    lease = await gateway.api("/leases", "POST", json={"holder": "me", "ttl": "1m"})
    id = lease.json["id"]
    assert (lease.status, [lease.json["upstream"]]) == (201, list(gateway.pool.upstreams))
    assert (await gateway.api(f"/leases/{id}/renew", "POST", json={"ttl": 600})).json["seconds_left"] > 60
    assert [listed["holder"] for listed in (await gateway.api("/leases")).json["leases"]] == ["me"]
    assert (await gateway.api(f"/leases/{id}", "DELETE")).status == 200
    assert (await gateway.api("/leases")).json == {"total": 0, "leases": []}


async def test_a_report_takes_a_url_for_its_site(used):
    report = {"site": "https://SITE.test:8443/cart", "request": used.first.headers["Rotagate-Request"]}
    assert (await used.api("/reports", "POST", json=report)).status == 200
    assert (await used.api("/blocks?site=site.test")).json["total"] == 1


LISTS = ("upstreams", "transitions", "requests", "sites", "blocks", "sessions", "leases")
MISTAKES = [
    *((f"GET /{name}?limit=-1", None, 400, "limit") for name in LISTS),
    *((f"GET /{name}?offset={'9' * 30}", None, 400, "offset") for name in LISTS),
    ("GET /upstreams?state=dead", None, 400, "state"),
    ("GET /upstreams?colour=red", None, 400, "colour"),
    ("GET /requests?failed=perhaps", None, 400, "failed"),
    ("GET /upstreams/%1b%ff", None, 404, "unknown upstream"),
    ("POST /upstreams/none/disable", None, 404, "unknown upstream"),
    ("POST /upstreams/none/enable", None, 404, "unknown upstream"),
    ("DELETE /upstreams/none", None, 404, "unknown upstream"),
    ("DELETE /upstreams/{good}", None, 409, "comes from the configuration"),
    ("GET /requests/none", None, 404, "only recent"),
    ("POST /upstreams/bulk", b"", 400, "no usable upstream"),
    ("POST /upstreams/bulk", b"caf\xe9 1", 400, "UTF-8"),
    ("POST /upstreams/bulk?scheme=gopher", b"127.3.0.1:80", 400, "scheme"),
    ("POST /upstreams/bulk?country=usa", b"127.3.0.1:80", 400, "country"),
    ("POST /upstreams/bulk?tier=0", b"127.3.0.1:80", 400, "tier"),
    ("POST /checks", None, 409, "health.url"),
    ("POST /leases", b"{", 400, "JSON"),
    ("POST /leases", b"[]", 400, "object"),
    ("POST /leases", b'{"ttl": 0}', 400, "ttl"),
    ("POST /leases", b'{"ttl": NaN}', 400, "ttl"),
    ("POST /leases", b'{"holder": "a\\u001bb"}', 400, "holder"),
    ("POST /leases", b'{"pool": "none"}', 400, "unknown pool"),
    ("POST /leases", b" " * 70_000, 413, "size"),
    ("POST /leases/none/renew", None, 404, "lease"),
    ("DELETE /leases/none", None, 404, "lease"),
    ("POST /reports", b'{"site": "site.test"}', 400, "exactly one"),
    ("POST /reports", b'{"session": "cart"}', 400, "site is required"),
    ("POST /reports", b'{"session": "cart", "site": "a b"}', 400, "host name"),
    ("POST /reports", b'{"session": "cart", "site": "a", "retry_after": -1}', 400, "retry_after"),
    ("POST /reports", b'{"request": "none"}', 404, "request"),
    ("PUT /status", None, 405, "Not Allowed"),
    ("GET /nothing", None, 404, "Not Found"),
]


async def test_every_mistake_gets_a_json_error_that_names_it(used):
    for call, body, status, said in MISTAKES:
        method, path = call.format(good=used.good).split()
        reply = await used.api(path, method, data=body)
        assert (reply.status, list(reply.json)) == (status, ["error"]), (call, reply)
        assert said in reply.json["error"], call
        assert reply.json["error"].isprintable()


async def test_no_reply_holds_a_password_even_when_an_upstream_quotes_it(world):
    basic = b64encode(b"alice:s3cret").decode()
    port = await world.replying(f"HTTP/1.1 407 s3cret {basic}\r\nContent-Length: 6\r\n\r\ns3cret".encode())
    gateway = await world.gateway([f"http://alice:s3cret@127.0.0.1:{port}"], password="s3cret-for-clients")
    await gateway.get("https://site.test/", user="session-a", password="s3cret-for-clients")
    text = f"http://s3cret-key:@127.0.0.1:{port}\n127.0.0.1:0:bob:s3cret"
    replies = [await gateway.api("/upstreams/bulk", "POST", data=text)]
    assert (await gateway.api("/leases", "POST")).status == 201
    for path in *LISTS, "status", "../../metrics", *(f"upstreams/{id}" for id in gateway.pool.upstreams):
        replies.append(await gateway.api(f"/{path}"))
    assert {reply.status for reply in replies} == {200}
    said = b"".join(reply.body for reply in replies).decode()
    assert "407 Proxy Authentication Required" in said
    assert "s3cret" not in said
    assert basic not in said


async def test_the_rules_of_each_site_are_given(world):
    gateway = await world.gateway(
        [], sites={"*.Shop.test": {"block_statuses": [503, 403], "min_interval": "2s"}}
    )
    [(name, rule)] = (await gateway.api("/rules")).json["sites"].items()
    assert (name, rule["block_statuses"], rule["min_interval"]) == ("shop.test", [403, 503], 2)
