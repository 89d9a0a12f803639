// The pieces that every view is made of.

import { el } from "./dom.js";

export const empty = (text) => el("p", { class: "empty" }, text);
export const badge = (text, tone = text) => el("span", { class: `badge ${tone}` }, text);
export const code = (text) => text && el("code", {}, text);

/** Opens the detail of an upstream or a request. */
export const link = (kind, id, text = id) => id && el("a", { href: `#${kind}/${encodeURIComponent(id)}` }, code(text));

/** A button that makes one API call: see actions.js. */
export const action = (label, method, path, question) =>
  el("button", { "data-method": method, "data-path": path, "data-question": question }, label);

/** Segments are `[tone, amount]`, laid end to end. */
export function bar(segments, whole) {
  let start = 0;
  const rects = segments.map(([tone, amount]) => {
    const width = whole ? (100 * amount) / whole : 0;
    start += width;
    return el("rect", { class: tone, x: `${start - width}%`, width: `${width}%`, height: "100%" });
  });
  return el("svg", { class: "bar", "aria-hidden": true }, rects);
}

/** Columns are `[heading, cell, class]`, where `cell` takes a row. */
export function table({ columns, key, none }, rows) {
  if (!rows.length) return empty(none);
  const head = columns.map(([heading, , kind]) => el("th", { class: kind, scope: "col" }, heading));
  const cells = (row) =>
    columns.map(([, cell, kind]) => el("td", { class: kind }, cell(row) ?? el("span", { class: "muted" }, "–")));
  const body = rows.map((row) => el("tr", { "data-key": key?.(row) }, cells(row)));
  return el("table", {}, el("thead", {}, el("tr", {}, head)), el("tbody", {}, body));
}

/** Pairs of label and value, less those with no value. */
export function facts(pairs) {
  const shown = Object.entries(pairs).filter(([, value]) => value != null);
  const pair = ([label, value]) => [el("dt", { "data-key": label }, label), el("dd", { "data-key": label }, value)];
  return el("dl", {}, shown.map(pair));
}
