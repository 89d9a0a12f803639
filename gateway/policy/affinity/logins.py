"""Recognising the decrypted requests of one login, which share a session that no client has named.

A login is an `Authorization` header, or a cookie that the site set in answer to a POST. Only keyed hashes of
those are kept.
"""

import re
from collections import OrderedDict
from hashlib import blake2b
from secrets import token_bytes

from gateway.policy.model.attempt import Attempt
from gateway.policy.model.environment import Environment
from gateway.policy.model.job import Job
from gateway.policy.model.session import Login, Pin

MAX_COOKIES = 200_000
# Digest, OAuth 1 and AWS sign each request anew, so only this part stays the same.
_SIGNER = re.compile(r'\b(?:username|oauth_token|Credential)="?[^",/ ]+')


class Logins:
    def __init__(self, env: Environment) -> None:
        self._env = env
        self._key = token_bytes(16)
        self._by_cookie: OrderedDict[bytes, Login] = OrderedDict()  # the least recently used first

    def assign(
        self, job: Job, authorization: str | None, cookies: str, connection: Login, is_tied: bool
    ) -> None:
        """`connection` stands for the client's connection, and `is_tied` says that NTLM has logged it in."""
        if job.options.session or job.options.lease:
            return
        if is_tied or job.site.rule.rotate == "connection":
            job.login = connection
        elif job.site.rule.rotate == "auto" and (authorization or cookies):
            job.login = self.find(job, authorization, cookies)

    def find(self, job: Job, authorization: str | None, cookies: str) -> Login | None:
        """A cookie goes first, since it knows the exit that the login began on."""
        if self._by_cookie and (known := self._known(job, cookies)):
            # A short one, such as `signed_in=1`, is the same for every account.
            key = self._hash(job, max(known, key=lambda cookie: len(cookie.partition("=")[2])))
            self._by_cookie.move_to_end(key)
            return self._by_cookie[key]
        if not authorization:
            return None
        signer = _SIGNER.search(authorization)
        return _login(self._hash(job, signer[0] if signer else authorization), Pin())

    def may_change(self, job: Job) -> bool:
        """Whether the cookies that the job's answer sets are worth reading."""
        is_free = job.site.rule.rotate == "auto" and not (job.options.session or job.lease)
        return is_free and (job.method == "POST" or bool(self._by_cookie))

    def note(self, job: Job, attempt: Attempt, sent: str, received: list[str]) -> None:
        """`sent` is the request's `Cookie` header, and `received` has each `Set-Cookie` of its answer."""
        renewable = {cookie.partition("=")[0] for cookie in self._known(job, sent)}
        for cookie in (line.partition(";")[0].strip() for line in received):
            (name, _, value), key = cookie.partition("="), self._hash(job, cookie)
            if value and (job.method == "POST" or name in renewable):
                # Digits of its own keep its connections apart from other clients'.
                pin = Pin(attempt.upstream.id, attempt.exit or self._env.new_exit())
                job.login = job.login or _login(token_bytes(6), pin)
                self._by_cookie.setdefault(key, job.login)
            elif job.login is None:
                self._by_cookie.pop(key, None)  # A value that the site gives to anyone is no login.
        while len(self._by_cookie) > MAX_COOKIES:
            self._by_cookie.popitem(last=False)

    def _known(self, job: Job, cookies: str) -> list[str]:
        sent = map(str.strip, cookies.split(";"))
        return [cookie for cookie in sent if self._hash(job, cookie) in self._by_cookie]

    def _hash(self, job: Job, value: str) -> bytes:
        """A cookie from `login.shop.example` is also sent to `www.shop.example`."""
        domain = job.site.name.rsplit(".", 2)[-2:]
        return blake2b(ascii((domain, value)).encode(), key=self._key, digest_size=16).digest()


def _login(id: bytes, pin: Pin) -> Login:
    return Login(f"login,{id[:6].hex()}", pin)
