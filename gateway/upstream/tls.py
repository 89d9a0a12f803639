"""Starting TLS on a link, as its client or as its server."""

import asyncio
import ssl
from typing import Any, cast

import aiofastnet

from gateway.upstream.link import Link
from gateway.upstream.transports import flush
from gateway.upstream.verification import SplitContext

BUFFER = 4 * (16 * 1024 + 64)  # Each connection has two, which hold this many whole records.


async def connect_tls(
    link: Link, context: ssl.SSLContext, server_name: str, inner: ssl.SSLContext | None = None
) -> None:
    """`inner` is for the TLS that will run inside this one, if any."""
    if link.eof or link.buffer:
        raise ConnectionResetError("it closed or spoke before the TLS handshake")
    # The loop's own TLS cannot run inside aiofastnet's.
    start = _start_on_loop if _needs_wrap_bio(inner or context) else _start
    await link.in_time(start(link, context, server_name))


async def accept_tls(link: Link, context: ssl.SSLContext) -> None:
    """`start_tls` takes no bytes that have been read already, so the hello is fed to its protocol."""
    loop, transport, hello = asyncio.get_running_loop(), link.transport, link.take()
    flush(transport)

    def feed() -> None:
        if transport.is_closing():
            return
        tls = transport.get_protocol()
        if isinstance(tls, asyncio.BufferedProtocol):
            memoryview(tls.get_buffer(len(hello)))[: len(hello)] = hello
            tls.buffer_updated(len(hello))
        else:
            cast(asyncio.Protocol, tls).data_received(hello)

    loop.call_soon(loop.call_soon, feed)  # That protocol is ready one turn of the loop from now.
    await link.in_time(_start(link, context, None))


def chose_http2(link: Link) -> bool:
    tls = link.transport.get_extra_info("ssl_object")
    return tls is not None and tls.selected_alpn_protocol() == "h2"


async def _start(link: Link, context: ssl.SSLContext, server_name: str | None) -> None:
    loop = asyncio.get_running_loop()
    if not loop.get_exception_handler():
        loop.set_exception_handler(_report)
    link.transport = await aiofastnet.start_tls(
        loop,
        link.transport,
        link,
        context,
        server_side=server_name is None,
        server_hostname=server_name,
        ssl_incoming_bio_size=BUFFER,
        ssl_outgoing_bio_size=BUFFER,
    )


def _needs_wrap_bio(context: ssl.SSLContext) -> bool:
    """aiofastnet goes straight to OpenSSL's context, and so misses what Python adds to that."""
    return isinstance(context, SplitContext) or context.post_handshake_auth


async def _start_on_loop(link: Link, context: ssl.SSLContext, server_name: str) -> None:
    loop = asyncio.get_running_loop()
    transport = await loop.start_tls(link.transport, link, context, server_hostname=server_name)
    if transport is None:
        raise ConnectionResetError("it closed after the TLS handshake")
    link.transport = transport


def _report(loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
    """At a close in mid-handshake, aiofastnet 1.2 raises this class, and also reports the class as a bug."""
    if context.get("exception") is not ConnectionResetError:
        loop.default_exception_handler(context)
