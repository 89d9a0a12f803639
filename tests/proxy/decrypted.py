"""A client that keeps one HTTPS connection through a gateway that opens it, as `requests.Session` does."""

import asyncio
import ssl

import aiohttp

from tests.kit import Reply


async def intercepting(world, upstreams, **settings):
    """A gateway that opens all HTTPS. Its `trust` is a client's context that trusts only its CA."""
    gateway = await world.gateway(upstreams, **{"intercept": True} | settings)
    gateway.trust = ssl.create_default_context(cadata=gateway.gateway.certificates.pem)
    return gateway


class Scraper:
    def __init__(self, world, gateway, user=None):
        self._proxy = gateway.proxy.replace("//", f"//{user}:x@") if user else gateway.proxy
        self._session = aiohttp.ClientSession(connector=aiohttp.TCPConnector(ssl=gateway.trust))
        self._session._retry_connection = False
        world.push_async_callback(self._session.close)

    async def request(self, method, url, **options):
        async with self._session.request(method, url, proxy=self._proxy, **options) as reply:
            return Reply(reply.status, reply.reason, reply.headers, await reply.read())

    async def get(self, url, **options):
        return await self.request("GET", url, **options)

    async def exits(self, url, count, **options):
        return [(await self.get(url, **options)).json["ip"] for _ in range(count)]

    def websocket(self, url):
        return self._session.ws_connect(url, proxy=self._proxy)


async def secured(gateway, port, host="site.test", name=None, user=None):
    """A raw connection inside TLS. `name` is the SNI."""
    reader, writer = await gateway.tunnel(port, host, user)
    await writer.start_tls(gateway.trust, server_hostname=name or host)
    return reader, writer


async def ask(connection, head):
    """Send a request's head, and return the response's."""
    reader, writer = connection
    writer.write(head.encode() + b"\r\n\r\n")
    answer = await asyncio.wait_for(reader.readuntil(b"\r\n\r\n"), 10)
    await reader.readexactly(int(answer.lower().partition(b"content-length: ")[2].split()[0]))
    return answer
