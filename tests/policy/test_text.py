"""How vendors, targets and clients put things."""

import pytest

from gateway.policy.model.failures import Refused, printable
from gateway.policy.model.options import Options, country_code
from gateway.policy.model.spec import Spec
from gateway.proxy.username import parse_options
from gateway.signs import block_sign, retry_after
from gateway.upstream.vendors import upstream_error


@pytest.mark.parametrize(
    ("status", "headers", "kind"),
    [
        (407, {}, "proxy_auth"),
        (402, {"proxy-status": "x; error=http_request_denied"}, "proxy_quota"),
        (504, {"proxy-status": "x; error=connection_timeout"}, "tunnel_refused"),
        (502, {"x-brd-err-code": "client_10100"}, "proxy_quota"),
        (407, {"proxy-status": 'brd; details="client_10020: suspended"'}, "proxy_quota"),
        (402, {"x-brd-err-code": "policy_20130"}, "tunnel_refused"),
        (407, {"x-error-description": "Traffic limit reached"}, "proxy_quota"),
        (525, {"x-error-description": "No exit found"}, "tunnel_refused"),
        (402, {"x-webshare-reason": "bandwidthlimit"}, "proxy_quota"),
        (451, {"zyte-error-type": "/download/domain-forbidden"}, "tunnel_refused"),
        (503, {"x-crawlera-error": "banned"}, "tunnel_refused"),
        (597, {}, "tunnel_refused"),
        (594, {}, "tunnel_refused"),
        (403, {"x-squid-error": "ERR_ACCESS_DENIED 0"}, "tunnel_refused"),
        (401, {"server": "tinyproxy/1.11.1"}, "proxy_auth"),
        (500, {"server": "tinyproxy/1.11.1"}, "tunnel_refused"),
    ],
)
@pytest.mark.parametrize("to_connect", [False, True])
def test_an_upstreams_own_errors(status, headers, kind, to_connect):
    assert upstream_error(status, headers, to_connect=to_connect) == kind


@pytest.mark.parametrize(
    ("status", "headers", "to_connect"),
    [
        (402, {}, "proxy_quota"),
        (429, {}, "proxy_throttled"),
        (502, {"proxy-status": "cdn; received-status=502"}, "tunnel_refused"),
        (401, {"server": "nginx"}, "tunnel_refused"),
    ],
)
def test_without_a_marker_only_a_reply_to_connect_is_the_upstreams(status, headers, to_connect):
    assert upstream_error(status, headers, to_connect=False) is None
    assert upstream_error(status, headers, to_connect=True) == to_connect


@pytest.mark.parametrize(
    ("status", "headers", "blocked"),
    [
        (429, {}, True),
        (403, {"cf-mitigated": "challenge"}, True),
        (202, {"x-amzn-waf-action": "challenge"}, True),
        (403, {"x-dd-b": "1"}, True),
        (403, {"x-vercel-mitigated": "challenge"}, True),
        (200, {"x-dd-b": "1"}, False),
        (403, {}, False),
        (404, {}, False),
    ],
)
def test_block_signs(status, headers, blocked):
    assert bool(block_sign(status, headers)) == blocked


@pytest.mark.parametrize(
    ("value", "seconds"),
    [
        ("120", 120),
        ("Thu, 01 Jan 1970 00:02:00 GMT", 20),
        ("Thu, 01 Jan 1970 00:00:00 GMT", 0),
        ("-1", None),
        ("²", None),
    ],
)
def test_retry_after(value, seconds):
    assert retry_after({"retry-after": value}, utc_now=100) == seconds


@pytest.mark.parametrize(
    ("username", "options"),
    [
        ("user", Options()),
        ("", Options()),
        ("strict,country-DE,session-a-b,pool-dc", Options("a-b", None, "dc", "de", True)),
        ("lease-1f", Options(lease="1f")),
    ],
)
def test_options(username, options):
    assert parse_options(username) == options


@pytest.mark.parametrize(
    ("username", "named"),
    [
        ("zone-x", "zone-x"),
        ("session-a,strikt", "strikt"),
        ("session-", "session-"),
        ("country-usa", "usa"),
        ("pool-a,pool-b", "twice"),
        ("session-a,lease-b", "not both"),
    ],
)
def test_bad_options_are_named(username, named):
    with pytest.raises(Refused, match=named):
        parse_options(username)


def test_brackets_without_a_placeholder_are_part_of_a_password():
    spec = Spec("http", "gate.example", 1, "al[-c-{country}]-{session}", "p[w]{x}")
    assert spec.credentials(None, None, "12345678") == ("al-12345678", "p[w]{x}")


def test_an_id_is_stable_and_cannot_be_used_to_test_a_password():
    spec, sibling = (Spec("http", "gate.example", 1, "al", password) for password in ("a", "b"))
    assert spec.id(b"salt") == Spec("http", "gate.example", 1, "al", "a", pool="other").id(b"salt")
    assert len({spec.id(b"salt"), spec.id(b"other salt"), sibling.id(b"salt")}) == 3


def test_outside_text_cannot_break_a_line_or_drive_a_terminal():
    assert printable("a\r\nb\x1b[2J\u202eé") == "a\\r\\nb\\x1b[2J\\u202eé"


def test_an_upstreams_url_and_id():
    plain, keyed = Spec("http", "::1", 80), Spec("socks5", "192.0.2.1", 80, "k@y")
    assert [plain.url, keyed.url] == ["http://[::1]:80", "socks5://k%40y:@192.0.2.1:80"]
    assert Spec("http", "a.test", 80, "al", "p:w").url == "http://al:p%3Aw@a.test:80"
    assert (plain.id(b"a") == plain.id(b"b"), keyed.id(b"a") == keyed.id(b"b")) == (True, False)


@pytest.mark.parametrize(
    ("template", "own", "filled"),
    [("u-{COUNTRY}", "de", "u-DE"), ("u[-cc-{country}]", None, "u"), ("u-{country}", None, "u-")],
)
def test_a_template_with_no_country_asked_for(template, own, filled):
    assert Spec("http", "a.test", 80, template, country=own).credentials(None, None, "1") == (filled, "")


def test_country_codes():
    assert [country_code(text) for text in (None, "DE", "uk")] == [None, "de", "gb"]


def test_control_characters_are_shown_as_escapes():
    assert printable("a\x1bé") == "a\\x1bé"


def test_an_optional_part_of_a_template_is_kept_when_its_value_is_given():
    spec = Spec("http", "192.0.2.1", 80, "al[-cc-{country}]", "pw")
    assert spec.credentials(None, "de", "") == ("al-cc-de", "pw")
