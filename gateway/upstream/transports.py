"""Writing to a transport and closing it, whoever reads from it."""

import asyncio

FLUSH_TIME = 600.0  # A closed connection whose peer has stopped reading is aborted after this.

_unsent: dict[asyncio.Transport, bytes] = {}


def write_soon(loop: asyncio.AbstractEventLoop, transport: asyncio.Transport, data: bytes) -> None:
    """Write on the loop's next turn, or at `flush`, which must come before any other write.

    A system call evicts the interpreter from the processor's caches, so making one turn's calls together
    saves about a sixth of a request's time.
    """
    if transport in _unsent:
        flush(transport)
    _unsent[transport] = data
    loop.call_soon(flush, transport)


def flush(transport: asyncio.Transport) -> None:
    if (data := _unsent.pop(transport, None)) and not transport.is_closing():
        transport.write(data)


def close(transport: asyncio.Transport) -> None:
    """Close once the write buffer is flushed, or after `FLUSH_TIME` if the peer does not read it."""
    flush(transport)
    if not transport.is_closing():
        if transport.get_write_buffer_size():
            asyncio.get_running_loop().call_later(FLUSH_TIME, transport.abort)
        transport.close()


def half_close(transport: asyncio.Transport) -> None:
    """Tell the peer that no more is coming, where the transport can."""
    flush(transport)
    if transport.can_write_eof() and not transport.is_closing():
        try:
            transport.write_eof()
        except OSError:  # The peer has reset the connection.
            transport.abort()
