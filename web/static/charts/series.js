// Arithmetic on a line: `{ x, y }`, in order of x.

// Smoothing takes a chart to have at most so many points across, so that it looks the same at any length.
const POINTS_ACROSS = 400;

/** The first index whose x is not less than `x`. */
export function bisect(xs, x) {
  let [low, high] = [0, xs.length];
  while (low < high) {
    const middle = (low + high) >> 1;
    if (xs[middle] < x) low = middle + 1;
    else high = middle;
  }
  return low;
}

/** -1 if there are none. */
export function nearest(xs, x) {
  const next = bisect(xs, x);
  return next === xs.length || (next > 0 && x - xs[next - 1] <= xs[next] - x) ? next - 1 : next;
}

/** The points within a range, and `margin` more on each side. */
export function within(line, from, to, margin = 0) {
  let end = bisect(line.x, to);
  while (line.x[end] <= to) end++;
  const slice = (values) => values.slice(Math.max(0, bisect(line.x, from) - margin), end + margin);
  return { x: slice(line.x), y: slice(line.y) };
}

export function joined(...lines) {
  const points = lines.flatMap((line) => line.x.map((x, index) => [x, line.y[index]]));
  points.sort((a, b) => a[0] - b[0]);
  return { x: points.map((point) => point[0]), y: points.map((point) => point[1]) };
}

export function filtered(line, keepsX) {
  return { x: line.x.filter(keepsX), y: line.y.filter((_, index) => keepsX(line.x[index])) };
}

/**
 * An exponential moving average that decays with the distance in x. Dividing by the weight gathered so far
 * keeps its start from being drawn towards zero.
 */
export function smoothed(line, weight, from, to) {
  const { x: shown } = within(line, from, to, 1);
  const unit = Math.max((shown.at(-1) - shown[0]) / (shown.length - 1) || 0, (to - from) / POINTS_ACROSS);
  let [sum, gathered] = [0, 0];
  const y = line.y.map((value, index) => {
    if (!Number.isFinite(value)) return value;
    const kept = weight ** (gathered ? (line.x[index] - line.x[index - 1]) / unit : 1);
    sum = sum * kept + value * (1 - kept);
    gathered = gathered * kept + (1 - kept);
    return sum / gathered;
  });
  return { x: line.x, y };
}
