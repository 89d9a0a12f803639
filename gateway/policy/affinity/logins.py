"""Recognising the decrypted requests of one login, which share a session that no client has named.

A login is an `Authorization` header, or a cookie of one of these kinds. Only keyed hashes of them are kept.

- The site set it in answer to a POST, or in the redirects that followed one.
- It is a session cookie that a password was sent with, since some sites keep the one they gave before.
- It renews one of those.

A token comes in the body of an answer, which is not read. So a new `Authorization` takes the exit of the POST
that came before it on the client's connection.
"""

import re
from collections import OrderedDict
from collections.abc import Callable
from hashlib import blake2b
from secrets import token_bytes

from gateway.policy.model.environment import Environment
from gateway.policy.model.job import Job
from gateway.policy.model.session import Login, Pin, Visitor

MAX_COOKIES = 200_000
# Digest, OAuth 1 and AWS sign each request anew, so only this part stays the same.
_SIGNER = re.compile(r'\b(?:username|oauth_token|Credential)="?[^",/ ]+')
_PASSWORD = re.compile(rb'(?:passw[a-z]*|pwd|\bpass|\bpw)(?:%5D|\])?["=]', re.IGNORECASE)  # in a field's name
_SESSION_COOKIE = re.compile("[^=]*(?:sess|sid|auth)", re.IGNORECASE)  # Others may be the same for everyone.
_DOMAIN = re.compile(r"[^.]*(?:\.(?:com?|org|net|gov|edu|ac))?(?:\.[^.]*)?$")  # shop.example, or shop.co.uk


class Logins:
    def __init__(self, env: Environment) -> None:
        self._env = env
        self._key = token_bytes(16)
        self._by_cookie: OrderedDict[bytes, Login] = OrderedDict()  # the least recently used first

    def assign(self, job: Job, visitor: Visitor, path: str, authorization: str | None, cookies: str) -> None:
        if visitor.redirected and not (visitor.location.endswith(path) or path.endswith(visitor.location)):
            visitor.redirected = None
        if job.options.session or job.options.lease:
            return
        if visitor.is_authenticated or job.site.rule.rotate == "connection":
            job.login = visitor.own_session
        elif job.site.rule.rotate == "auto":
            job.login = visitor.redirected or self.find(job, authorization, cookies, visitor.last_post)
        if authorization:
            visitor.last_post = Pin()  # or every account that the connection is used for would share an exit

    def find(self, job: Job, authorization: str | None, cookies: str, last_post: Pin) -> Login | None:
        """A cookie goes first, since it knows the exit that the login began on."""
        if cookies and self._by_cookie and (known := self._known(job, cookies)):
            # A short one, such as `signed_in=1`, is the same for every account.
            key = self._hash(job, max(known, key=lambda cookie: len(cookie.partition("=")[2])))
            self._by_cookie.move_to_end(key)
            return self._by_cookie[key]
        if not authorization:
            return None
        signer = _SIGNER.search(authorization)
        return _login(self._hash(job, signer[0] if signer else authorization), last_post)

    def may_change(self, job: Job, visitor: Visitor) -> bool:
        """Whether the cookies that the job's answer sets are worth reading."""
        is_free = job.site.rule.rotate == "auto" and not (job.options.session or job.lease)
        return is_free and (job.method == "POST" or bool(self._by_cookie or visitor.redirected))

    def note(
        self, job: Job, visitor: Visitor, form: bytes, sent: str, answer: Callable[[bytes], list[str]]
    ) -> None:
        """`form` starts the request's body, `sent` has its cookies, and `answer` gives a header's values."""
        carrier = job.carrier
        assert carrier
        received = answer(b"set-cookie")
        may_log_in = job.method == "POST" or visitor.redirected
        renewable = {cookie.partition("=")[0] for cookie in self._known(job, sent)}
        has_password = _PASSWORD.search(form)
        # Digits of its own keep its connections apart from other clients'.
        pin = Pin(
            carrier.upstream.id, carrier.exit if carrier.upstream.changes_exit else self._env.new_exit()
        )
        if job.method == "POST":
            visitor.last_post = pin
        own = filter(_SESSION_COOKIE.match, sent.split(";")) if has_password else ()
        for line in (*own, *received):
            cookie = line.partition(";")[0].strip()
            (name, _, value), key = cookie.partition("="), self._hash(job, cookie)
            if value and (may_log_in or name in renewable):
                job.login = job.login or _login(token_bytes(6), pin)
                self._by_cookie.setdefault(key, job.login)
            elif job.login is None:
                self._by_cookie.pop(key, None)  # A value that the site gives to anyone is no login.
        visitor.location = "".join(answer(b"location")).partition("#")[0].strip() if may_log_in else ""
        if visitor.location and has_password:  # The cookie may come only at the end of the redirects.
            job.login = job.login or _login(token_bytes(6), pin)
        visitor.redirected = job.login if visitor.location else None
        while len(self._by_cookie) > MAX_COOKIES:
            self._by_cookie.popitem(last=False)

    def _known(self, job: Job, cookies: str) -> list[str]:
        sent = map(str.strip, cookies.split(";"))
        return [cookie for cookie in sent if self._hash(job, cookie) in self._by_cookie]

    def _hash(self, job: Job, value: str) -> bytes:
        """A cookie from `login.shop.example` is also sent to `www.shop.example`."""
        domain = _DOMAIN.findall(job.site.name)[0]
        return blake2b(ascii((domain, value)).encode(), key=self._key, digest_size=16).digest()


def _login(id: bytes, pin: Pin) -> Login:
    return Login(f"login,{id[:6].hex()}", pin)
