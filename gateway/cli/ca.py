"""`rotagate ca`."""

import sys
from pathlib import Path
from typing import Annotated

import typer

HOW_TO_TRUST = """\
Save it with `> rotagate-ca.pem`, and give the file's full path to each client:

  curl                    export CURL_CA_BUNDLE=FILE
  requests                export REQUESTS_CA_BUNDLE=FILE
  httpx, aiohttp, urllib  export SSL_CERT_FILE=FILE
  git                     export GIT_SSL_CAINFO=FILE
  Node                    export NODE_EXTRA_CA_CERTS=FILE
  Chromium on Linux       certutil -d sql:$HOME/.local/share/pki/nssdb -A -t C,, -n rotagate -i FILE
                          (after its first start; if $HOME/.pki/nssdb exists, name that instead)
  Other browsers          import FILE as an authority, in their certificate settings

The first four take the place of the usual roots. If some sites are not intercepted, add those roots to FILE.
`rotagate run` sets these variables for one command, and needs none of this."""

REPLACED = """\
The old CA is gone. A running gateway signs with the new one after SIGHUP, any other reload, or a restart.
Give clients the new certificate, and remove the old one from them.
"""


def ca(
    config: Annotated[Path | None, typer.Option("--config", "-c", help="As given to serve.")] = None,
    replace: Annotated[bool, typer.Option("--replace", help="Discard the CA and make a new one.")] = False,
) -> None:
    """Print the certificate that clients must trust when HTTPS is intercepted."""
    from gateway.ca import open_authority
    from gateway.config.settings import load_ca

    source = load_ca(config)
    authority = open_authority(source, anew=replace)
    print(authority.pem, end="", flush=True)
    if replace:
        print(REPLACED, file=sys.stderr)
    path = source if isinstance(source, Path) else source.cert
    print(f"This certificate is from {path}, and ends on {authority.expires_at:%Y-%m-%d}.", file=sys.stderr)
    print(HOW_TO_TRUST, file=sys.stderr)
