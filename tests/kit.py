"""What the tests build their worlds from. Everything listens on loopback, on ports the system chooses."""

import asyncio
import json
import os
import re
import shutil
import signal
import socket
import ssl
import sys
import time
from base64 import b64encode
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass
from functools import cache, partial
from itertools import count
from unittest.mock import patch

import aiohttp
import pytest
import trustme
import yaml
from aiohttp import web

from gateway.app import Gateway
from gateway.config.settings import load_settings
from gateway.config.sources import Sources
from gateway.demo.fleet import FakeUpstream, Mode

PORTABLE = bool(os.environ.get("ROTAGATE_TEST_PORTABLE"))
_PORTABLE_MAIN = "import os, sys; sys.modules['uvloop'] = None; del os.splice; import gateway.__main__"
ROTAGATE = [sys.executable, "-c", _PORTABLE_MAIN] if PORTABLE else [sys.executable, "-m", "gateway"]
CHROMIUM_FLAGS = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-quic",
    "--no-first-run",
]
OK = b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nok"


def require(program):
    found = shutil.which(program, path=f"{os.environ['PATH']}{os.pathsep}/usr/sbin")
    return found or pytest.skip(f"{program} is not installed")


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as holder:
        return holder.getsockname()[1]


async def until(condition, seconds=10):
    """Wait for a condition, plain or async, and return its value."""
    give_up = time.monotonic() + seconds
    while True:
        value = condition()
        if value := await value if asyncio.iscoroutine(value) else value:
            return value
        assert time.monotonic() < give_up, f"still not so after {seconds}s"
        await asyncio.sleep(0.02)


@cache
def authority():
    return trustme.CA()


@cache
def server_tls(*protocols):
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    context.set_alpn_protocols(protocols)
    names = ("localhost", "127.0.0.1", "site.test", "other.test", "*.site.test")
    authority().issue_cert(*names).configure_cert(context)
    return context


@cache
def client_tls():
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    authority().configure_trust(context)
    return context


def client_hello(host="site.test"):
    outgoing = ssl.MemoryBIO()
    with suppress(ssl.SSLWantReadError):
        client_tls().wrap_bio(ssl.MemoryBIO(), outgoing, server_hostname=host).do_handshake()
    return outgoing.read()


def login(username, password="x"):
    return "Basic " + b64encode(f"{username}:{password}".encode()).decode()


@dataclass
class Reply:
    status: int
    reason: str
    headers: dict
    body: bytes

    @property
    def json(self):
        return json.loads(self.body)

    @property
    def upstream(self):
        return self.headers["Rotagate-Upstream"]

    @property
    def failures(self):
        return [attempt["failure"] for attempt in self.json["attempts"]]


class Site:
    """A web site on HTTP and HTTPS. Fake upstreams take any name, such as site.test, to mean loopback.

    `/` says which address is asking. `handler`, when set, is asked first and may return None.
    """

    def __init__(self):
        self.hits = []  # (address, path)
        self.handler = None
        self.port = self.tls_port = None

    def url(self, path="/", host="site.test", tls=False):
        return f"https://{host}:{self.tls_port}{path}" if tls else f"http://{host}:{self.port}{path}"

    async def serve(self, request):
        self.hits.append((request.remote, request.path))
        if self.handler and (response := await self.handler(request)) is not None:
            return response
        match request.path.strip("/").split("/"):
            case ["status", code]:
                return web.Response(status=int(code), headers=dict(request.query))
            case ["sleep", seconds]:
                await asyncio.sleep(float(seconds))
            case ["echo"]:
                return web.Response(body=await request.content.read())
            case ["ws"]:
                socket = web.WebSocketResponse()
                await socket.prepare(request)
                async for message in socket:
                    await socket.send_str(message.data)
                return socket
        return web.json_response({"ip": request.remote})


class Handle:
    """A running gateway, as its users see it."""

    def __init__(self, world, config, ports):
        self.config, self.ports, self._world = config, ports, world
        self.proxy, self.session_proxy, self.admin = (f"http://127.0.0.1:{port}" for port in ports)

    async def request(self, method, url, *, user=None, password="x", **options):
        """On a connection of its own. A refused CONNECT comes back as a reply with no body."""
        proxy = self.proxy.replace("//", f"//{user}:{password}@") if user else self.proxy
        try:
            async with self._world.client.request(
                method, url, proxy=proxy, ssl=client_tls(), **options
            ) as reply:
                return Reply(reply.status, reply.reason, reply.headers, await reply.read())
        except aiohttp.ClientHttpProxyError as error:
            return Reply(error.status, error.message, error.headers, b"")

    async def get(self, url, **options):
        return await self.request("GET", url, **options)

    async def exit_for(self, url, **options):
        reply = await self.get(url, **options)
        assert reply.status == 200, reply
        return reply.json["ip"]

    async def api(self, path, method="GET", **options):
        async with self._world.client.request(method, f"{self.admin}/api/v1{path}", **options) as reply:
            return Reply(reply.status, reply.reason, reply.headers, await reply.read())

    async def upstreams(self):
        return (await self.api("/upstreams?limit=10000")).json["upstreams"]

    async def view(self, upstream):
        """What the API says of one fake upstream, with its transitions and blocks."""
        [listed] = [
            u for u in await self.upstreams() if (u["host"], u["port"]) == (upstream.host, upstream.port)
        ]
        return (await self.api(f"/upstreams/{listed['id']}")).json

    async def state(self, upstream):
        view = await self.view(upstream)
        return view["state"], view["reason"]

    async def states(self):
        return [upstream["state"] for upstream in await self.upstreams()]

    async def open(self, data=b""):
        reader, writer = await asyncio.open_connection("127.0.0.1", self.ports[0], limit=2**20)
        self._world.callback(lambda: writer.transport.abort())  # a writer that is let go closes itself
        writer.write(data)
        return reader, writer

    async def raw(self, data):
        """Send these bytes, and read until the gateway closes."""
        reader, _ = await self.open(data)
        return await asyncio.wait_for(reader.read(), 10)

    async def tunnel(self, port, host="site.test", user=None):
        fields = f"Proxy-Authorization: {login(user)}\r\n" if user else ""
        reader, writer = await self.open(
            f"CONNECT {host}:{port} HTTP/1.1\r\nHost: x\r\n{fields}\r\n".encode()
        )
        head = await reader.readuntil(b"\r\n\r\n")
        assert head.startswith(b"HTTP/1.1 200 "), head + await reader.read()
        return reader, writer


class InProcess(Handle):
    def __init__(self, world, config, gateway, stack):
        super().__init__(world, config, list(gateway.ports.values()))
        self.gateway, self.stop = gateway, stack.aclose
        self.engine, self.pool = gateway.engine, gateway.engine.pool

    async def quiet(self, seconds=10):
        """Wait until it holds no job, task, connection slot or probe slot."""
        proxy, upstreams = self.gateway.proxy, self.pool.upstreams.values()
        await until(
            lambda: not (proxy.busy or len(proxy.tasks) or any(u.load.active or u.probe for u in upstreams)),
            seconds,
        )


class Process(Handle):
    def __init__(self, world, config, ports, process, log):
        super().__init__(world, config, ports)
        self.process, self._log = process, log

    @property
    def log(self):
        return self._log.read_text()

    async def stop(self, how=signal.SIGTERM):
        if self.process.returncode is None:
            self.process.send_signal(how)
        return await self.process.wait()


class World(AsyncExitStack):
    def __init__(self, folder):
        super().__init__()
        self.folder, self.processes = folder, []
        self.ca_file = folder / "ca.pem"
        authority().cert_pem.write_to_path(self.ca_file)
        self._exits, self._names = count(), count()

    async def __aenter__(self):
        self.enter_context(patch.dict(os.environ, SSL_CERT_FILE=str(self.ca_file)))
        connector = aiohttp.TCPConnector(force_close=True, limit=0)
        session = aiohttp.ClientSession(connector=connector, cookie_jar=aiohttp.DummyCookieJar())
        session._retry_connection = False  # or it would hide a dropped connection
        self.client = await self.enter_async_context(session)
        return self

    async def upstream(self, mode=Mode.GOOD, **options):
        """Each has an exit address of its own."""
        high, low = divmod(next(self._exits), 250)
        upstream = await FakeUpstream(mode, **{"exit": f"127.1.{high}.{low + 1}"} | options).start()
        self.callback(upstream.stop)
        return upstream

    async def upstreams(self, how_many, mode=Mode.GOOD, **options):
        return [await self.upstream(mode, **options) for _ in range(how_many)]

    async def site(self):
        site = Site()
        server = web.Server(site.serve, access_log=None, handler_cancellation=True)
        runner = web.ServerRunner(server, shutdown_timeout=0.05)
        await runner.setup()
        self.push_async_callback(runner.cleanup)
        for tls in (None, server_tls()):
            await web.TCPSite(runner, "127.0.0.1", 0, ssl_context=tls, backlog=1024).start()
        site.port, site.tls_port = (address[1] for address in runner.addresses)
        return site

    async def script(self, handler, host="127.0.0.1", tls=None):
        """The port of a raw server that runs `handler(reader, writer)` on each connection."""

        async def serve(reader, writer):
            self.callback(writer.transport.abort)
            with suppress(OSError, EOFError, RuntimeError, asyncio.CancelledError):  # uvloop: closed
                await handler(reader, writer)
            writer.close()

        server = await asyncio.start_server(serve, host, 0, limit=2**20, ssl=tls)
        self.callback(server.close)
        return server.sockets[0].getsockname()[1]

    async def replying(self, *pieces, heard=None, hold=False):
        """A server that answers one head with these pieces. A number among them is a pause."""

        async def handler(reader, writer):
            head = await reader.readuntil(b"\r\n\r\n")
            if heard is not None:
                heard.append(head)
            for piece in pieces:
                if not isinstance(piece, bytes):
                    await asyncio.sleep(piece)
                elif not writer.is_closing():
                    writer.write(piece)
            if hold:
                await reader.read()

        return await self.script(handler)

    def write_config(self, upstreams, path=None, **settings):
        """An upstream is a fake one, a port, a config entry, or a pair of one of those and its options."""
        name = f"gateway-{next(self._names)}"
        path = path or self.folder / f"{name}.yaml"
        defaults = {"listen": "127.0.0.1:0", "state": f"{path.stem}.db", "drain": "200ms"}
        path.write_text(yaml.safe_dump(defaults | settings | {"upstreams": list(map(_entry, upstreams))}))
        return path

    async def gateway(self, upstreams=(), *, config=None, descriptors=4096, **settings):
        config = config or self.write_config(upstreams, **settings)
        gateway = Gateway(Sources(partial(load_settings, config, env={}), config), descriptors)
        stack = await self.enter_async_context(AsyncExitStack())
        await stack.enter_async_context(gateway.running())
        return InProcess(self, config, gateway, stack)

    async def process(self, upstreams=(), *, config=None, args=(), env=None, prefix=(), **settings):
        """A gateway in a process of its own, started as users start it."""
        config = config or self.write_config(upstreams, **settings)
        log = self.folder / f"process-{next(self._names)}.log"
        with log.open("wb") as output:
            process = await asyncio.create_subprocess_exec(
                *prefix, *ROTAGATE, "serve", "--config", config, *args,
                stdout=output, stderr=output, env=self.env(env),
            )  # fmt: skip
        handle = Process(self, config, (0, 0, 0), process, log)
        self.push_async_callback(handle.stop, signal.SIGKILL)
        await until(lambda: "NO_PROXY" in handle.log or process.returncode is not None, 60)
        ports = re.findall(r"  http://127.0.0.1:(\d+)\n", handle.log)
        assert len(ports) == 3, handle.log
        self.processes.append(Process(self, config, list(map(int, ports)), process, log))
        return self.processes[-1]

    def env(self, more=None):
        return os.environ | {"XDG_STATE_HOME": str(self.folder)} | (more or {})

    async def run(self, *command, env=None, input=None):
        """Returns the exit code, standard output and standard error."""
        pipe = asyncio.subprocess.PIPE
        process = await asyncio.create_subprocess_exec(
            *map(str, command), stdin=pipe, stdout=pipe, stderr=pipe, env=self.env(env), cwd=self.folder
        )
        self.callback(lambda: process.returncode is None and process.kill())
        output, errors = await process.communicate(input)
        return process.returncode, output.decode(), errors.decode()

    async def cli(self, *args, **options):
        return await self.run(*ROTAGATE, *args, **options)


def _entry(upstream):
    if isinstance(upstream, tuple):
        return {"url": _entry(upstream[0]), **upstream[1]}
    if isinstance(upstream, int):
        return f"http://127.0.0.1:{upstream}"
    return upstream.url if isinstance(upstream, FakeUpstream) else upstream
