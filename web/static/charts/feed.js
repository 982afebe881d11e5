// One job's curves of one type, kept up to date: the whole run, and the zoomed range at a finer grain.

import { call } from "../api.js";
import { filtered, joined } from "./series.js";

// Points that were added one by one. Past this, the curves are downsampled afresh.
const MOST_ADDED = 400;

/** Brings `held` up to date, asking only for what is new where it can. Gives `held` itself if nothing is. */
async function catchUp(path, query, held) {
  const asked = new URLSearchParams(query).toString();
  const goesOn = held?.asked === asked && held.added < MOST_ADDED;
  const answer = await call("GET", `${path}?${asked}${goesOn ? `&after=${encodeURIComponent(held.lastId)}` : ""}`);
  if (!answer.whole && !answer.data.length) return Object.assign(held, { lastId: answer.last_id });
  const before = answer.whole ? { curves: [], added: 0, nodes: 0, isTruncated: false } : held;
  const curves = new Map(before.curves);
  for (const { name, node, gpu, points, means, not_finite } of answer.data) {
    const key = JSON.stringify([name, node, gpu]);
    const faults = { x: not_finite.map(({ x }) => x), y: not_finite.map(({ y }) => Number(y)) };
    const extended = (part, line) => joined(curves.get(key)?.[part] ?? { x: [], y: [] }, line, faults);
    curves.set(key, { name, node, gpu, points: extended("points", points), means: extended("means", means ?? points) });
  }
  const sizes = answer.data.map((curve) => curve.points.x.length + curve.not_finite.length);
  return {
    ...{ asked, curves, lastId: answer.last_id },
    added: answer.whole ? 0 : before.added + Math.max(...sizes),
    nodes: Math.max(before.nodes, answer.nodes),
    isTruncated: before.isTruncated || answer.truncated,
  };
}

export class Feed {
  whole = null;
  #zoomed = null;
  #range = null;
  #path;

  constructor(job) {
    this.job = job;
    this.#path = `/v1/jobs/${encodeURIComponent(job.id)}/curves`;
  }

  /** Whether anything changed. If it fails, nothing has. */
  async update(query, range) {
    const [whole, zoomed] = await Promise.all([
      catchUp(this.#path, query, this.whole),
      range && catchUp(this.#path, { ...query, from: range[0], to: range[1] }, this.#zoomed),
    ]);
    const hasChanged = whole !== this.whole || zoomed !== this.#zoomed;
    [this.whole, this.#zoomed, this.#range] = [whole, zoomed, range];
    return hasChanged;
  }

  /** The coarse points stay on both sides of the zoomed range, so lines run on to the chart's edges. */
  curves() {
    const isOutside = (x) => x < this.#range[0] || x > this.#range[1];
    return [...(this.whole?.curves ?? [])].map(([key, curve]) => {
      const fine = this.#zoomed?.curves.get(key);
      const spliced = (part) => joined(filtered(curve[part], isOutside), fine[part]);
      return fine ? { ...curve, points: spliced("points"), means: spliced("means") } : curve;
    });
  }
}
