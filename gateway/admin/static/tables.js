// What each table shows. A `feed` is one whose rows move as traffic passes.

import { el } from "./dom.js";
import * as format from "./format.js";
import { action, badge, code, link } from "./parts.js";

const upstream = ["Upstream", (row) => link("upstream", row.upstream)];
const site = ["Site", (row) => row.site];
const reason = ["Reason", (row) => row.reason && el("span", { title: row.detail }, row.reason)];
const detail = ["Detail", (row) => row.detail, "prose"];
const number = (heading, field, as = format.count) => [heading, (row) => as(row[field]), "number"];
const left = number("Time left", "seconds_left", format.duration);
const latency = number("Latency", "latency_ms", format.milliseconds);

const distrust = ({ distrusted }) => distrusted && [" ", el("span", { title: distrusted }, badge("distrusted", "warn"))];

export function switchFor({ id, state }) {
  const [label, verb] = state === "disabled" ? ["Enable", "enable"] : ["Disable", "disable"];
  return action(label, "POST", `upstreams/${id}/${verb}`);
}

export function outcomeOf({ error, status, open, outcome }) {
  if (error) return badge(status ?? "failed", "bad");
  if (outcome === "abandoned") return badge(outcome);
  if (outcome && outcome !== "served") {
    return badge(`${status ?? ""} ${outcome.replace("_", " ")}`.trim(), outcome === "broken" ? "bad" : "warn");
  }
  return open ? badge("open", "accent") : badge(status, status < 400 ? "good" : "warn");
}

/** The same table, for a place where its upstream goes without saying. */
export const ofOneUpstream = (table) => ({ ...table, columns: table.columns.filter((column) => column !== upstream) });

export const upstreams = {
  title: "Upstreams",
  key: (row) => row.id,
  none: "No upstreams yet. Choose Import, and paste your vendor's list.",
  columns: [
    ["Upstream", (row) => link("upstream", row.id, format.address(row))],
    ["State", (row) => [badge(row.state), row.leased && [" ", badge("leased")], distrust(row) ?? []].flat()],
    reason,
    left,
    latency,
    number("Served", "successes"),
    number("Failed", "failures"),
    ["Pool", (row) => row.pool],
    ["Exit IP", (row) => code(row.exit_ip)],
    ["", switchFor, "number"],
  ],
};

export const requests = {
  title: "Requests",
  feed: true,
  key: (row) => row.id,
  none: "No requests yet. Point a client at the proxy.",
  columns: [
    ["Request", (row) => link("request", row.id)],
    ["Time", (row) => format.time(row.at)],
    ["Target", (row) => `${row.method} ${row.target}`],
    ["Result", outcomeOf],
    upstream,
    ["Failures", (row) => [...new Set(row.attempts.flatMap((attempt) => attempt.failure ?? []))].join(", ") || null],
    latency,
    number("Size", "bytes", format.bytes),
  ],
};

export const sites = {
  title: "Sites",
  feed: true,
  key: (row) => row.site,
  none: "No site has been asked for yet.",
  columns: [
    site,
    number("Requests", "requests"),
    number("Failed", "failures"),
    number("Blocks", "blocks"),
    number("Upstreams cooling", "blocked_upstreams"),
    number("Pace", "pace", format.pace),
    number("Carried", "bytes", format.bytes),
    number("Cost", "cost", format.cost),
  ],
};

export const sessions = {
  title: "Sessions",
  feed: true,
  key: (row) => row.session,
  none: "No sessions. A client starts one with the proxy username session-NAME.",
  columns: [
    ["Session", (row) => [code(row.session), row.strict && [" ", badge("strict")]].flat()],
    upstream,
    ["First site", (row) => row.site],
    number("Open", "active"),
    number("Idle", "idle_seconds", format.duration),
  ],
};

export const leases = {
  title: "Leases",
  key: (row) => row.id,
  none: "No leases. A lease gives one holder an upstream that nobody else uses.",
  columns: [
    ["Lease", (row) => code(row.id)],
    ["Holder", (row) => row.holder],
    upstream,
    left,
    ["", (row) => action("Release", "DELETE", `leases/${row.id}`, `Take this lease from ${row.holder}?`), "number"],
  ],
};

export const blocks = {
  title: "Blocks",
  feed: true,
  key: (row) => `${row.site} ${row.upstream}`,
  none: "No site blocks are in force.",
  columns: [site, upstream, reason, detail, left],
};

export const transitions = {
  title: "History",
  feed: true,
  key: (row) => `${row.upstream} ${row.at} ${row.from} ${row.to}`,
  none: "No change of state yet.",
  columns: [
    ["Time", (row) => format.time(row.at)],
    upstream,
    ["Change", (row) => [badge(row.from), " → ", badge(row.to)]],
    reason,
    detail,
  ],
};

export const attempts = {
  none: "No upstream was tried.",
  columns: [
    ["Upstream", (row) => [link("upstream", row.upstream, row.address), row.hedge && " (hedge)"]],
    ["Stage", (row) => row.stage],
    ["Failure", (row) => row.failure && badge(row.failure, "bad")],
    number("Took", "elapsed_ms", format.milliseconds),
    detail,
  ],
};
