// Values as people read them. What is not known stays null.

const known = (format) => (value) => (value == null ? null : format(value));
const digits = (options) => new Intl.NumberFormat("en", options).format;
const clock = new Intl.DateTimeFormat(undefined, { timeStyle: "medium", hourCycle: "h23" }).format;
const day = new Intl.DateTimeFormat(undefined, { month: "short", day: "numeric" }).format;
const tenths = digits({ maximumFractionDigits: 1 });

export const count = known(digits({ maximumFractionDigits: 0 }));
export const cost = known(digits({ minimumFractionDigits: 2, maximumFractionDigits: 2 }));
export const percent = known(digits({ style: "percent", maximumFractionDigits: 1 }));
export const rate = known((value) => `${tenths(value)}/s`);
export const milliseconds = known((value) => `${(value < 10 ? tenths : count)(value)} ms`);
export const pace = known((seconds) => `every ${milliseconds(1000 * seconds)}`);

export const bytes = known((value) => {
  const power = Math.min(4, Math.floor(Math.log10(Math.max(1, value)) / 3));
  return `${tenths(value / 1000 ** power)} ${["B", "kB", "MB", "GB", "TB"][power]}`;
});

export const duration = known((value) => {
  const seconds = Math.ceil(value);
  const minutes = Math.floor(seconds / 60);
  if (minutes >= 60) return `${Math.floor(minutes / 60)}h ${minutes % 60}m`;
  return minutes ? `${minutes}m ${seconds % 60}s` : `${seconds}s`;
});

export const time = known((value) => {
  const moment = new Date(value);
  return day(moment) === day(new Date()) ? clock(moment) : `${day(moment)} ${clock(moment)}`;
});

export const address = ({ scheme, host, port }) => `${scheme}://${host.includes(":") ? `[${host}]` : host}:${port}`;

/** Each finished request is counted under one of these. */
export const RESULTS = ["served", "blocked", "site_errors", "broken", "failed", "abandoned"];
