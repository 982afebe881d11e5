// Numbers and times as a chart writes them.

export const DAY = 86400;
const SUFFIXES = ["", "k", "M", "B", "T"];

const rounded = (value, digits) => Number(value.toPrecision(digits));

export function number(value, digits = 4) {
  if (!Number.isFinite(value)) return String(value).replace("Infinity", "∞");
  const size = Math.abs(value);
  if (size !== 0 && (size < 1e-3 || size >= 1e15)) return rounded(value, digits).toExponential().replace("+", "");
  const power = size < 1e3 ? 0 : Math.floor(Math.log10(size) / 3);
  return rounded(value / 1000 ** power, digits) + SUFFIXES[power];
}

export function bytes(value, digits = 4) {
  const power = Math.max(0, Math.min(4, Math.floor(Math.log10(Math.abs(value) || 1) / 3)));
  return `${rounded(value / 1000 ** power, digits)} ${["B", "kB", "MB", "GB", "TB"][power]}`;
}

export const percent = (share, digits = 4) => `${rounded(share * 100, digits)}%`;
export const withUnit = (unit) => (value, digits) => number(value, digits) + unit;

const date = (seconds, options) => new Date(seconds * 1000).toLocaleString("en", { hourCycle: "h23", ...options });
const CLOCK = { hour: "2-digit", minute: "2-digit" };
const CALENDAR = { month: "short", day: "numeric" };

/** An x in full. Days are UTC's, as in usage reports. */
export function position(x, kind) {
  if (kind === "day") return date(x, { ...CALENDAR, year: "numeric", timeZone: "UTC" });
  if (kind === "time") return date(x, { ...CALENDAR, ...CLOCK, second: "2-digit" });
  return `Step ${Math.round(x).toLocaleString("en")}`;
}

/** An x on the axis, where ticks are `gap` apart. */
export function tick(x, kind, gap) {
  if (kind === "step") return number(x, 10);
  if (kind === "day") return date(x, { ...CALENDAR, timeZone: "UTC" });
  const isMidnight = date(x, { ...CLOCK, second: "2-digit" }) === "00:00:00";
  if (gap >= DAY || isMidnight) return date(x, CALENDAR);
  return date(x, gap < 60 ? { ...CLOCK, second: "2-digit" } : CLOCK);
}
