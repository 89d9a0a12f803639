"""`rotagate status`."""

import json
from typing import Annotated

import typer

from gateway.cli import remote
from gateway.cli.remote import Json, Remote
from gateway.policy.health import State
from gateway.policy.spec import authority

TABLE_ROWS, JSON_ROWS = 30, 1000
SIDE_ROWS = 5  # of sessions, leases and blocks


def status(
    state: Annotated[State | None, typer.Option(help="List only upstreams in this state.")] = None,
    pool: Annotated[str | None, typer.Option(metavar="NAME", help="List only this pool.")] = None,
    limit: Annotated[
        int | None, typer.Option(min=0, help=f"How many to list: {TABLE_ROWS}, or {JSON_ROWS} with --json.")
    ] = None,
    as_json: remote.JsonOption = False,
    admin: remote.AdminOption = None,
    config: remote.ConfigOption = None,
    listen: remote.ListenOption = None,
    token: remote.TokenOption = None,
) -> None:
    """Show how a running gateway and its upstreams are doing."""
    gateway = Remote.find(admin, config, listen, token)
    if limit is None:
        limit = JSON_ROWS if as_json else TABLE_ROWS
    summary, listed = gateway.get("status"), _upstreams(gateway, state, pool, limit)
    if as_json:
        print(json.dumps(listed | {"summary": summary}))
    else:
        _show_summary(gateway, summary)
        _show_use(gateway, summary)
        _show_upstreams(listed)


def _upstreams(gateway: Remote, state: State | None, pool: str | None, limit: int) -> Json:
    """As many pages as `limit` takes."""
    rows: list[Json] = []
    while True:
        page = gateway.get("upstreams", state=state, pool=pool, limit=limit - len(rows), offset=len(rows))
        rows += page["upstreams"]
        if not page["upstreams"] or len(rows) >= min(limit, page["total"]):
            return {"total": page["total"], "upstreams": rows}


def _show_summary(gateway: Remote, summary: Json) -> None:
    from gateway.cli import show

    def totalled(counts: dict[str, int]) -> str:
        parts = ", ".join(f"{count:,} {name}" for name, count in counts.items() if count and name != "total")
        return f"{counts['total']:,} ({parts})" if parts else f"{counts['total']:,}"

    sharing = f", one of {summary['gateways']} that share their state" * (summary["gateways"] > 1)
    paused = summary["paused_accounts"]
    show.facts(
        [
            ("Gateway", f"{gateway}, {summary['strategy']}{sharing}"),
            ("Upstreams", totalled(summary["upstreams"])),
            ("Requests", totalled(summary["requests"])),
            ("Failures", ", ".join(f"{n:,} {kind}" for kind, n in summary["failures"].items()) or None),
            ("In force", ", ".join(show.counted(summary[f"{k}s"], k) for k in ("session", "lease", "block"))),
            ("Paused", show.text(show.counted(paused, "account"), "yellow") if paused else None),
            *(("Problem", show.text(problem, "red")) for problem in summary["problems"]),
        ]
    )


def _show_use(gateway: Remote, summary: Json) -> None:
    from rich.filesize import decimal

    from gateway.cli import show

    def first(kind: str) -> list[Json]:
        return gateway.get(kind, limit=SIDE_ROWS)[kind][:SIDE_ROWS] if summary[kind] else []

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
    show.table(("ID", "Upstream", "State", "Reason", ">Left", ">Latency", "Exit IP"), rows, spare=2)
    if not listed["total"]:
        show.line()
        show.line("No upstreams to list.")
    elif listed["total"] > len(rows):
        show.line(f"Showing {len(rows):,} of {listed['total']:,}: see --state, --pool and --limit.", "dim")
