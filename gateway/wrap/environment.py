"""The variables that send a command's traffic to the gateway."""

import re
from collections.abc import Mapping
from pathlib import Path
from urllib.parse import quote

# A scheme that is left out would go direct. aiohttp looks up `ws` and `wss` for its WebSockets.
PROXY_VARIABLES = ("http_proxy", "https_proxy", "ws_proxy", "wss_proxy", "ftp_proxy", "all_proxy")

# Each names a file of trusted roots.
CA_VARIABLES = (
    "SSL_CERT_FILE",
    "CURL_CA_BUNDLE",
    "REQUESTS_CA_BUNDLE",
    "NODE_EXTRA_CA_CERTS",
    "GIT_SSL_CAINFO",
    "AWS_CA_BUNDLE",
    "CARGO_HTTP_CAINFO",
    "CLOUDSDK_CORE_CUSTOM_CA_CERTS_FILE",
    "DENO_CERT",
    "GRPC_DEFAULT_SSL_ROOTS_FILE_PATH",
    "HTTPLIB2_CA_CERTS",
    "NIX_SSL_CERT_FILE",
    "PERL_LWP_SSL_CA_FILE",
    "PIP_CERT",
)

# Few clients read a range, so the addresses in common use are also named one by one. httpx cannot start with
# an IPv6 range or with brackets in this list.
LOCAL = (
    "localhost",
    ".localhost",
    "127.0.0.1",
    "127.0.0.0/8",
    "0.0.0.0",
    "::1",
    "169.254.0.0/16",
    "169.254.169.254",  # Most clouds hand out credentials here.
    "169.254.170.2",  # ECS
    "169.254.170.23",  # EKS
    "fd00:ec2::254",
    "fd00:ec2::23",
    "metadata.google.internal",
)
EVERY_HOST = "*"


def proxy_url(address: str, session: str | None, password: str | None) -> str:
    """urllib sends no login whose password is empty."""
    if not session and not password:
        return f"http://{address}"
    username = f"session-{session}" if session else "user"
    return f"http://{username}:{quote(password or 'x', safe='')}@{address}"


def inherited_exemptions(inherited: Mapping[str, str]) -> list[str]:
    """The hosts that were exempt from proxies already, apart from those that we exempt."""
    listed = ",".join(value for name, value in inherited.items() if name.lower() == "no_proxy")
    return [host for host in dict.fromkeys(re.findall(r"[^,\s]+", listed)) if host not in LOCAL]


def command_environment(inherited: Mapping[str, str], proxy: str, admin: str, bundle: Path) -> dict[str, str]:
    """Clients differ in the case that they read, so each proxy variable is set in both."""
    exempt = [*LOCAL, *(host for host in inherited_exemptions(inherited) if host != EVERY_HOST)]
    routes = dict.fromkeys(PROXY_VARIABLES, proxy) | {"no_proxy": ",".join(exempt)}
    return {
        **inherited,
        **routes,
        **{name.upper(): value for name, value in routes.items()},
        **dict.fromkeys(CA_VARIABLES, str(bundle)),
        "NODE_USE_ENV_PROXY": "1",
        "ROTAGATE_ADMIN": admin,
    }
