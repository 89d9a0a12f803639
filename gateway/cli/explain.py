"""`rotagate explain`."""

import json
from contextlib import suppress
from typing import Annotated

import typer

from gateway.cli.remote import READ_TIMEOUT, JsonOption, with_gateway
from gateway.client.errors import NotFound
from gateway.client.transport import Json, Transport
from gateway.policy.model.failures import Refused, printable
from gateway.policy.model.spec import authority


@with_gateway
def explain(
    gateway: Transport,
    id: Annotated[str, typer.Argument(metavar="ID", help="A reply's Rotagate-Request, or an upstream's id.")],
    as_json: JsonOption = False,
) -> None:
    """Show what became of a recent request, or how an upstream stands and why."""
    found = _find(gateway, "requests", id) or _find(gateway, "upstreams", id)
    if not found:
        raise Refused(
            404, f"unknown request or upstream '{printable(id, 60)}': only recent requests are kept"
        )
    if as_json:
        print(json.dumps(found))
    elif "attempts" in found:
        _show_request(found)
        for tried in dict.fromkeys(attempt["upstream"] for attempt in found["attempts"]):
            _show_distrust(_find(gateway, "upstreams", tried))
    else:
        _show_upstream(found)


def _find(gateway: Transport, kind: str, id: str) -> Json | None:
    with suppress(NotFound):
        return gateway.call("GET", kind, id, timeout=READ_TIMEOUT)
    return None


def _show_distrust(upstream: Json | None) -> None:
    from gateway.cli import show

    if upstream and upstream["distrusted"]:
        show.line()
        show.line(f"Upstream {upstream['id']} is distrusted because {upstream['distrusted']}.", "yellow")


def _show_upstream(upstream: Json) -> None:
    from gateway.cli import show

    address = f"{upstream['scheme']}://{authority(upstream['host'], upstream['port'])}"
    cap = upstream["connection_cap"]
    show.facts(
        [
            ("Upstream", f"{upstream['id']}, {address}"),
            ("State", show.state(upstream["state"])),
            ("Left", show.duration(upstream["seconds_left"])),
            ("Reason", upstream["reason"]),
            ("Detail", None if upstream["detail"] == upstream["distrusted"] else upstream["detail"]),
            ("Record", f"{upstream['successes']:,} served, {upstream['failures']:,} failed"),
            ("Vendor's cap", cap and show.counted(cap, "connection")),
        ]
    )
    _show_distrust(upstream)
    show.table(
        ("Blocked on", "Reason", ">Left", "Detail"),
        [(b["site"], b["reason"], show.duration(b["seconds_left"]), b["detail"]) for b in upstream["blocks"]],
    )


def _show_request(request: Json) -> None:
    from rich.filesize import decimal

    from gateway.cli import show

    still_open = ", still open" if request["open"] else ""
    show.facts(
        [
            ("Request", f"{request['id']}, at {request['at']}{still_open}"),
            ("Target", f"{request['method']} {request['target']}"),
            ("Session", request["session"]),
            ("Status", request["status"]),
            ("Outcome", request["outcome"]),
            ("Verdict", request["verdict"]),
            ("Left unopened", request.get("unopened")),
            ("Error", request["error"] and show.text(request["error"], "red")),
            ("Upstream", request["upstream"]),
            ("Latency", show.milliseconds(request["latency_ms"])),
            ("Carried", decimal(request["bytes"]) if request["bytes"] else None),
        ]
    )
    for number, attempt in enumerate(request["attempts"], 1):
        carried = not attempt["failure"] and attempt["upstream"] == request["upstream"]
        succeeded = carried and request["outcome"] in ("served", None)
        outcome = "carried it" if carried else f"{attempt['failure'] or 'unfinished'} at {attempt['stage']}"
        took = show.milliseconds(attempt["elapsed_ms"])
        hedge = " (hedge)" if attempt["hedge"] else ""
        show.line()
        show.line(f"{number}. {attempt['upstream']} {attempt['address']}{hedge}", "bold")
        show.line(f"   {outcome}, after {took}", "green" if succeeded else "red")
        if attempt["detail"]:
            show.line(f"   {attempt['detail']}")
