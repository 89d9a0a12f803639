"""Scripted HTTP/2 peers on the h2 library, which the gateway does not use."""

import asyncio
import ssl
from collections import defaultdict
from contextlib import suppress

from h2 import events
from h2.config import H2Configuration
from h2.connection import H2Connection
from h2.exceptions import StreamClosedError
from h2.settings import Settings

from tests.kit import server_tls, until

SECONDS = 10


class Message:
    """What has come on one stream."""

    def __init__(self):
        self.fields, self.interim, self.trailers, self.priority = None, [], None, None
        self.body, self.size, self.ended, self.reset = b"", 0, False, None
        self.never_indexed = []
        self.is_read = True  # Otherwise its window is not opened again.

    def __getitem__(self, name):
        return dict(self.fields)[name]

    @property
    def status(self):
        return int(self[":status"])


class Peer:
    def __init__(self, reader, writer, *, is_client, settings=None, on_request=None):
        checks = [
            f"{what}_{way}_headers" for what in ("validate", "normalize") for way in ("inbound", "outbound")
        ]
        self.h2 = H2Connection(H2Configuration(is_client, "latin-1", **dict.fromkeys(checks, False)))
        if settings:
            self.h2.local_settings = Settings(is_client, settings)
            self.h2.decoder.max_allowed_table_size = self.h2.local_settings.header_table_size
        self.reader, self.writer, self.on_request = reader, writer, on_request
        self.messages, self.events, self.received = defaultdict(Message), [], b""
        self.goaway, self.is_closed, self.tasks = None, False, set()
        self._changed = asyncio.Event()
        self.h2.initiate_connection()
        self.flush()

    def flush(self):
        if (data := self.h2.data_to_send()) and not self.writer.is_closing():
            self.writer.write(data)

    async def run(self):
        try:
            with suppress(OSError):
                while data := await self.reader.read(2**16):
                    self.received = (self.received + data)[:4096]
                    for event in self.h2.receive_data(data):
                        self._handle(event)
                    self.flush()
                    self._changed.set()
        finally:
            self.is_closed = True
            self._changed.set()
            for task in self.tasks:
                task.cancel()

    def _handle(self, event):
        message = self.messages[event.stream_id] if getattr(event, "stream_id", 0) else None
        match event:
            case events.RequestReceived() | events.ResponseReceived():
                message.fields, message.priority = list(map(tuple, event.headers)), event.priority_updated
                message.never_indexed = [field[0] for field in event.headers if not field.indexable]
                if self.on_request:
                    self.tasks.add(asyncio.create_task(self._answer(event.stream_id, message)))
            case events.InformationalResponseReceived():
                message.interim.append(dict(event.headers))
            case events.TrailersReceived():
                message.trailers = list(map(tuple, event.headers))
            case events.DataReceived():
                message.size += len(event.data)
                message.body += event.data if len(message.body) < 2**22 else b""
                if message.is_read:
                    self.h2.acknowledge_received_data(event.flow_controlled_length, event.stream_id)
                elif event.flow_controlled_length:
                    self.h2.increment_flow_control_window(event.flow_controlled_length)
            case events.StreamEnded():
                message.ended = True
            case events.StreamReset():
                message.reset = event.error_code
            case events.ConnectionTerminated():
                self.goaway = event.error_code
            case _:
                self.events.append(event)

    async def _answer(self, id, message):
        with suppress(StreamClosedError):
            await self.on_request(self, id, message)

    async def until(self, condition):
        async with asyncio.timeout(SECONDS):
            while not condition():
                assert not self.is_closed, "the connection has closed"
                self._changed.clear()
                await self._changed.wait()

    async def whole(self, id):
        message = self.messages[id]
        await self.until(lambda: message.ended or message.reset is not None)
        return message

    def head(self, id, fields, end=False, **priority):
        self.h2.send_headers(id, fields, end, **priority)
        self.flush()

    async def send(self, id, content, end=True, progress=None):
        """`progress` is a list whose last number is how much has been sent."""
        view, at = memoryview(content), 0
        while at < len(view):
            await self.until(lambda: self.h2.local_flow_control_window(id) > 0)
            piece = view[at : at + min(self.h2.local_flow_control_window(id), 16384)]
            self.h2.send_data(id, bytes(piece))
            at += len(piece)
            self.flush()
            if progress is not None:
                progress[-1] = at
            await self.writer.drain()
            await asyncio.sleep(0)
        if end:
            self.h2.end_stream(id)
            self.flush()

    async def respond(self, id, content=b"page", status=200, fields=()):
        self.head(id, [(":status", str(status)), ("content-length", str(len(content))), *fields])
        await self.send(id, content)

    def reset(self, id, code):
        self.h2.reset_stream(id, code)
        self.flush()

    def start(self, path="/", method="GET", fields=(), end=True, authority="site.test", **priority):
        id = self.h2.get_next_available_stream_id()
        pseudo = [(":method", method), (":authority", authority), (":scheme", "https"), (":path", path)]
        self.head(id, [*pseudo, *fields], end, **priority)
        return id

    async def get(self, path="/", **options):
        return await self.whole(self.start(path, **options))

    async def post(self, content, path="/", fields=()):
        id = self.start(path, "POST", fields, end=False)
        await self.send(id, content)
        return await self.whole(id)


class Target:
    """A site that speaks only HTTP/2. By default it echoes a POST, and tells others their address."""

    def __init__(self):
        self.connections, self.requests = [], []
        self.handler = self.answer

    async def answer(self, peer, id, request):
        await peer.whole(id)
        address = peer.writer.get_extra_info("peername")[0]
        await peer.respond(id, request.body if request[":method"] == "POST" else address.encode())


async def http2_site(world, settings=None):
    target = Target()

    async def on_request(peer, id, request):
        target.requests.append(request)
        await target.handler(peer, id, request)

    async def serve(reader, writer):
        target.connections.append(
            Peer(reader, writer, is_client=False, settings=settings, on_request=on_request)
        )
        await target.connections[-1].run()

    target.port = await world.script(serve, tls=server_tls("h2"))
    return target


async def offering_http2(gateway, port, user=None):
    """A raw connection inside TLS."""
    trust = ssl.create_default_context(cadata=gateway.gateway.certificates.pem)
    trust.set_alpn_protocols(["h2", "http/1.1"])
    reader, writer = await gateway.tunnel(port, user=user)
    await writer.start_tls(trust, server_hostname="site.test")
    assert writer.get_extra_info("ssl_object").selected_alpn_protocol() == "h2"
    return reader, writer


async def http2_client(world, gateway, port, user=None, settings=None):
    peer = Peer(*await offering_http2(gateway, port, user), is_client=True, settings=settings)
    world.callback(asyncio.create_task(peer.run()).cancel)
    return peer


async def settled(progress):
    """How much a sender has sent once it can send no more."""
    await until(lambda: progress[-1])
    while True:
        before = progress[-1]
        await asyncio.sleep(0.3)
        if progress[-1] == before:
            return before
