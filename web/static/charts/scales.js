// Axes: which values they span, and where their ticks go.

import { DAY } from "./format.js";

const TIME_GAPS = [1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 10800, 21600, 43200];
const DAY_GAPS = [1, 2, 7, 14, 28];
// Beyond this, the distance between two values is no longer a number.
const LARGEST = 1e300;

function niceGap(least) {
  const power = 10 ** Math.floor(Math.log10(least));
  return power * ([1, 2, 5].find((factor) => factor * power >= least * 0.999) ?? 10);
}

function multiples(gap, from, to, offset = 0) {
  const first = Math.ceil((from - offset) / gap - 1e-9);
  const count = Math.floor((to - offset) / gap + 1e-9) - first + 1;
  return Array.from({ length: Math.max(0, count) }, (_, index) => (first + index) * gap + offset);
}

export function xTicks(from, to, kind, most) {
  const least = Math.max(1, (to - from) / most);
  let gap = niceGap(least);
  if (kind !== "step") {
    const gaps = [...(kind === "time" ? TIME_GAPS : []), ...DAY_GAPS.map((days) => days * DAY)];
    gap = gaps.find((one) => one >= least) ?? niceGap(least / DAY) * DAY;
  }
  const zone = kind === "time" ? new Date(from * 1000).getTimezoneOffset() * 60 : 0;
  return { gap, ticks: multiples(gap, Math.max(0, from), to, zone) };
}

/** `share(y)` is 0 at the bottom and 1 at the top. */
export function linearAxis(low, high, most) {
  [low, high] = [low, high].map((value) => Math.max(-LARGEST, Math.min(LARGEST, value)));
  if (high - low <= Math.abs(high) * 1e-9 + 1 / LARGEST) {
    const room = Math.abs(high) > 1 / LARGEST ? Math.abs(high) * 0.1 : 1;
    [low, high] = [low === 0 ? 0 : low - room, high + room];
  }
  const gap = niceGap((high - low) / most);
  [low, high] = [Math.floor(low / gap + 1e-9) * gap, Math.ceil(high / gap - 1e-9) * gap];
  return { ticks: multiples(gap, low, high), share: (y) => (y - low) / (high - low) };
}

export function logAxis(low, high, most) {
  const room = (Math.log10(high) - Math.log10(low)) * 0.05 || 0.1;
  const [bottom, top] = [Math.log10(low) - room, Math.log10(high) + room];
  const share = (y) => (Math.log10(y) - bottom) / (top - bottom);
  const powers = (gap) => multiples(gap, Math.floor(bottom), top).map((power) => Number(`1e${power}`));
  let ticks = powers(Math.ceil((top - bottom) / most));
  if (top - bottom < 1) ticks = linearAxis(10 ** bottom, 10 ** top, most).ticks;
  else if (top - bottom < 2.5) ticks = powers(1).flatMap((power) => [power, 2 * power, 5 * power]);
  return { ticks: ticks.filter((y) => share(y) >= 0 && share(y) <= 1), share };
}
