"""Squid, tinyproxy and microsocks on loopback. Each has a password, and an exit address of its own."""

import asyncio
import os
import signal
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from tests.kit import free_port, require, until

USER, PASSWORD = "alice", "secret"


class RealProxy:
    scheme = "http"
    exit = None

    def __init__(self, folder):
        self.folder, self.host, self.port, self._process = folder, "127.0.0.1", free_port(), None

    @classmethod
    async def started(cls, world):
        folder = Path(world.enter_context(TemporaryDirectory()))
        folder.chmod(0o755)  # started as root, Squid becomes another user, who cannot enter pytest's folder
        proxy = cls(folder)
        world.push_async_callback(proxy.kill)
        await proxy.start()
        return proxy

    def url(self, password=PASSWORD):
        return f"{self.scheme}://{USER}:{password}@{self.host}:{self.port}"

    async def start(self):
        with (self.folder / "log").open("ab") as log:
            self._process = await asyncio.create_subprocess_exec(
                *self.command(), stdout=log, stderr=log, cwd=self.folder, start_new_session=True
            )
        await until(self._listens, 30)

    async def kill(self):
        if process := self._process:
            self._process = None
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            await process.wait()

    async def _listens(self):
        assert self._process.returncode is None, (self.folder / "log").read_text()
        with suppress(ConnectionError):
            _, writer = await asyncio.open_connection(self.host, self.port)
            writer.close()
            return True
        return False

    def _file(self, name, text):
        path = self.folder / name
        path.write_text(text)
        path.chmod(0o644)
        return str(path)


class Squid(RealProxy):
    exit = "127.3.0.1"

    def command(self):
        helper = f"while read login; do [ \"$login\" = '{USER} {PASSWORD}' ] && echo OK || echo ERR; done"
        config = f"""
            http_port {self.host}:{self.port}
            tcp_outgoing_address {self.exit}
            auth_param basic program /bin/sh {self._file("login.sh", helper)}
            auth_param basic children 1
            acl known proxy_auth REQUIRED
            acl here dstdomain -n 127.0.0.1
            http_access deny !here
            http_access allow known
            http_access deny all
            visible_hostname localhost
            dns_nameservers 127.0.0.1
            pinger_enable off
            cache deny all
            cache_mem 0
            max_filedescriptors 1024
            access_log none
            cache_log /dev/null
            netdb_filename none
            pid_filename none
        """
        # Its shared memory is named after the service, so several can run at once.
        return require("squid"), "-N", "-d1", "-n", f"test{self.port}", "-f", self._file("squid.conf", config)

    async def kill(self):
        await super().kill()
        for segment in Path("/dev/shm").glob(f"test{self.port}-*.shm"):
            segment.unlink()


class Tinyproxy(RealProxy):
    exit = "127.3.0.2"

    def command(self):
        config = f"Listen {self.host}\nPort {self.port}\nBind {self.exit}\nBasicAuth {USER} {PASSWORD}\n"
        return require("tinyproxy"), "-d", "-c", self._file("tinyproxy.conf", config + "Timeout 60\n")


class Microsocks(RealProxy):
    scheme = "socks5"
    exit = "127.3.0.3"

    def command(self):
        where = "-i", self.host, "-p", str(self.port), "-b", self.exit
        return require("microsocks"), *where, "-u", USER, "-P", PASSWORD


KINDS = [Squid, Tinyproxy, Microsocks]
