"""`rotagate status`."""

import json
from typing import Annotated

import typer

from gateway.cli.remote import READ_TIMEOUT, JsonOption, with_gateway
from gateway.client.transport import Json, Transport
from gateway.policy.model.breaker import State
from gateway.policy.model.spec import authority

TABLE_ROWS, JSON_ROWS = 30, 1000
PREVIEW_ROWS = 5  # Only this many sessions, leases, blocks and paces are listed.


@with_gateway
def status(
    gateway: Transport,
    state: Annotated[State | None, typer.Option(help="List only upstreams in this state.")] = None,
    pool: Annotated[str | None, typer.Option(metavar="NAME", help="List only this pool.")] = None,
    limit: Annotated[
        int | None, typer.Option(min=0, help=f"How many to list: {TABLE_ROWS}, or {JSON_ROWS} with --json.")
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Show how a running gateway and its upstreams are doing."""
    if limit is None:
        limit = JSON_ROWS if as_json else TABLE_ROWS
    summary = gateway.call("GET", "status", timeout=READ_TIMEOUT)
    listed = gateway.upstreams(state=state, pool=pool, limit=limit, timeout=READ_TIMEOUT)
    if as_json:
        print(json.dumps(listed | {"summary": summary}))
    else:
        _show_summary(gateway.url.geturl(), summary)
        _show_usage(gateway, summary)
        _show_upstreams(listed)


def _show_summary(url: str, summary: Json) -> None:
    from gateway.cli import show

    def with_total(counts: dict[str, int]) -> str:
        named = {name.replace("_", " "): count for name, count in counts.items() if name != "total"}
        parts = ", ".join(f"{count:,} {name}" for name, count in named.items() if count)
        return f"{counts['total']:,} ({parts})" if parts else f"{counts['total']:,}"

    gateways = summary["gateways"]
    sharing = f", one of {gateways} that share their state" if gateways > 1 else ""
    in_force = [show.counted(summary[f"{noun}s"], noun) for noun in ("session", "lease", "block")]
    paused, ca_end = summary["paused_accounts"], summary["ca_expires_at"]
    show.facts(
        [
            ("Gateway", f"{url}, {summary['strategy']}{sharing}"),
            ("HTTPS", ca_end and f"opened, with a CA that ends on {ca_end.partition('T')[0]}"),
            ("Upstreams", with_total(summary["upstreams"])),
            ("Requests", with_total(summary["requests"])),
            ("Success", _success(summary["requests"])),
            ("Failures", ", ".join(f"{n:,} {kind}" for kind, n in summary["failures"].items()) or None),
            ("In force", ", ".join(in_force)),
            ("Paused", show.text(show.counted(paused, "account"), "yellow") if paused else None),
            *(("Problem", show.text(problem, "red")) for problem in summary["problems"]),
        ]
    )


def _success(requests: dict[str, int]) -> str | None:
    finished = sum(requests.values()) - requests["total"]
    if not finished:
        return None
    percent = requests["served"] * 1000 // finished / 10  # Rounding up could hide failures behind 100%.
    return f"{percent:g}% of {finished:,} finished got the page"


def _show_usage(gateway: Transport, summary: Json) -> None:
    from rich.filesize import decimal

    from gateway.cli import show

    def first(kind: str) -> list[Json]:
        if not summary[kind]:
            return []
        rows: list[Json] = gateway.call("GET", kind, limit=PREVIEW_ROWS, timeout=READ_TIMEOUT)[kind]
        return rows

    show.table(
        ("Session", "Upstream", ">Idle"),
        [(s["session"], s["upstream"], show.duration(s["idle_seconds"])) for s in first("sessions")],
        summary["sessions"],
    )
    show.table(
        ("Lease", "Upstream", "Holder", ">Left"),
        [(e["id"], e["upstream"], e["holder"], show.duration(e["seconds_left"])) for e in first("leases")],
        summary["leases"],
    )
    show.table(
        ("Upstream", "Blocked on", "Reason", ">Left"),
        [(b["upstream"], b["site"], b["reason"], show.duration(b["seconds_left"])) for b in first("blocks")],
        summary["blocks"],
    )
    paced = gateway.call("GET", "sites", paced="true", limit=PREVIEW_ROWS, timeout=READ_TIMEOUT)
    show.table(
        ("Paced site", ">Between an exit's requests"),
        [(site["site"], show.milliseconds(1000 * site["pace"])) for site in paced["sites"]],
        paced["total"],
    )
    show.table(
        ("Pool", ">Today", ">Daily limit", ">Cost today", ">In all", ">Cost in all", ""),
        [
            (
                pool["pool"],
                decimal(pool["bytes_today"]),
                pool["daily_limit_bytes"] and decimal(pool["daily_limit_bytes"]),
                f"{pool['cost_today']:,.2f}" if pool["cost"] else None,
                decimal(pool["bytes"]),
                f"{pool['cost']:,.2f}" if pool["cost"] else None,
                show.text("closed until 00:00 UTC", "red") if pool["at_limit"] else None,
            )
            for pool in summary["pools"]
        ],
    )


def _show_upstreams(listed: Json) -> None:
    from gateway.cli import show

    rows = [
        (
            upstream["id"],
            f"{upstream['scheme']}://{authority(upstream['host'], upstream['port'])}",
            show.state(upstream["state"]),
            upstream["reason"],
            show.duration(upstream["seconds_left"]),
            show.milliseconds(upstream["latency_ms"]),
            upstream["exit_ip"],
        )
        for upstream in listed["upstreams"]
    ]
    show.table(("ID", "Upstream", "State", "Reason", ">Left", ">Latency", "Exit IP"), rows, optional=2)
    if not listed["total"]:
        show.line()
        show.line("No upstreams to list.")
    elif listed["total"] > len(rows):
        show.line(f"Showing {len(rows):,} of {listed['total']:,}: see --state, --pool and --limit.", "dim")
