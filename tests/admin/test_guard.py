"""Who may use the admin port."""

import pytest

BEARER = {"Authorization": "Bearer t0ken"}


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({}, 200),
        ({"Host": "localhost:1"}, 200),
        ({"Host": "[::1]:1"}, 200),
        ({"Host": "localhost:1", "Origin": "http://localhost:1"}, 200),
        ({"Host": "other.test"}, 403),
        ({"Host": "127.0.0.1.other.test"}, 403),
        ({"Host": "localhost.other.test"}, 403),
        ({"Host": "other.test@localhost"}, 403),
        ({"Host": "[broken"}, 403),
        ({"Host": "other.test", "Origin": "http://other.test"}, 403),
        ({"Host": "localhost:1", "Origin": "http://localhost:2"}, 403),
        ({"Origin": "http://other.test"}, 403),
        ({"Origin": "null"}, 403),
        ({"Origin": "http://other.test", **BEARER}, 403),
    ],
    ids=str,
)
async def test_with_no_token_only_this_machine_and_origin_are_served(world, headers, status):
    gateway = await world.gateway()
    reply = await gateway.api("/upstreams/bulk", "POST", data="127.3.0.1:1080", headers=headers)
    assert (reply.status, len(gateway.pool.upstreams)) == (status, status == 200)
    assert (await gateway.api("/status", headers=headers)).status == status
    assert "Access-Control-Allow-Origin" not in reply.headers


async def test_a_token_is_needed_even_on_loopback_and_is_enough_from_anywhere(world):
    gateway = await world.gateway(admin_token="t0ken")
    for wrong in "", "Bearer", "Bearer t0ke", "Bearer t0ken2", "Basic t0ken", "Bearer t\xf6ken":
        reply = await gateway.api("/status", headers={"Authorization": wrong})
        assert (reply.status, reply.headers["WWW-Authenticate"]) == (401, 'Bearer realm="rotagate"')
    foreign = {"Host": "other.test", "Origin": "http://site.test"}
    assert (await gateway.api("/status", headers=foreign | BEARER)).status == 200


async def test_with_a_token_only_the_page_and_liveness_are_open(world):
    gateway = await world.gateway(admin_token="t0ken")
    expected = {"/": 200, "/static/main.js": 200, "/healthz": 200, "/metrics": 401, "/api/v1/leases": 401}
    for path, status in expected.items():
        async with world.client.get(gateway.admin + path) as reply:
            assert reply.status == status
            assert "default-src 'self'; frame-ancestors 'none'" in reply.headers["Content-Security-Policy"]
            assert reply.headers["X-Content-Type-Options"] == "nosniff"
