// Line charts of the last minutes. The legend gives the newest values, or those under the pointer.

import { byId, el, show, svg } from "./dom.js";
import { compact, figure, milliseconds, whole } from "./words.js";

const HEIGHT = 140, LEFT = 46, BOTTOM = 20;
const SPANS = [60, 120, 180, 300];
const GAP_SECONDS = 15; // with no aggregator there are no samples, and the line breaks

const CHARTS = {
  throughput: {
    series: [["prompt_tokens", "prompt", "teal"], ["tokens", "output", "blue"]],
    scale: linear,
    value: figure,
  },
  latency: {
    series: [["interactive", "interactive", "orange"], ["normal", "normal", "teal"], ["bulk", "bulk", "blue"]],
    scale: logarithmic,
    value: milliseconds,
  },
  backlog: { series: [["backlog", "requests", "blue"]], scale: linear, value: whole },
};

const pointers = {};
let latest = { points: [], now: 0 };

export function showCharts(points, now) {
  latest = { points, now };
  Object.keys(CHARTS).forEach(draw);
}

addEventListener("resize", () => Object.keys(CHARTS).forEach(draw));
for (const id of Object.keys(CHARTS)) {
  const point = (x) => { pointers[id] = x; draw(id); };
  byId(id).onpointermove = (event) => point(event.clientX - byId(id).getBoundingClientRect().left);
  byId(id).onpointerleave = () => point(undefined);
}

function linear(values) {
  const third = Math.max(3, ...values) / 3;
  const unit = 10 ** Math.floor(Math.log10(third));
  const step = [1, 1.5, 2, 3, 4, 5, 7, 10].map((n) => Math.ceil(n * unit)).find((size) => size >= third);
  const ticks = [0, 1, 2, 3].map((n) => [n * step, compact(n * step)]);
  return { ticks, share: (value) => value / (3 * step), filled: true };
}

// Chat and bulk work differ a thousandfold in latency.
function logarithmic(values) {
  const marks = [1, 10, 100, 1e3, 1e4, 6e4, 6e5, 36e5, 864e5];
  const [least, most] = values.length ? [Math.min(...values), Math.max(...values)] : [10, 1e4];
  const low = Math.min(Math.max(marks.findLastIndex((mark) => mark <= least), 0), marks.length - 2);
  const above = marks.findIndex((mark, index) => index > low && mark >= most);
  const shown = marks.slice(low, above < 0 ? marks.length : above + 1);
  const ticks = shown.map((mark) => [mark, milliseconds(mark).replace(" 0 min", "")]);
  const share = (value) => Math.log(Math.max(value / shown[0], 1)) / Math.log(shown.at(-1) / shown[0]);
  return { ticks, share };
}

function runs(points, name) {
  const found = [];
  points.forEach((point, index) => {
    if (point[name] === null) return;
    const before = points[index - 1];
    if (!before || before[name] === null || point.time - before.time > GAP_SECONDS) found.push([]);
    found.at(-1).push(point);
  });
  return found;
}

function draw(id) {
  const { series, scale, value } = CHARTS[id], { points, now } = latest;
  const width = byId(id).clientWidth;
  const span = SPANS.find((seconds) => seconds >= now - (points[0]?.time ?? now)) ?? SPANS.at(-1);
  const values = series.flatMap(([name]) => points.map((point) => point[name]));
  const { ticks, share, filled } = scale(values.filter((each) => each !== null));
  const x = (time) => LEFT + (width - LEFT) * Math.max(1 - (now - time) / span, 0);
  const y = (each) => (HEIGHT - BOTTOM) * (1 - share(each));

  const marks = ticks.flatMap(([tick, label]) => [
    svg("line", { class: "rule", x1: LEFT, x2: width, y1: y(tick), y2: y(tick) }),
    svg("text", { x: LEFT - 8, y: y(tick) + 4, "text-anchor": "end" }, label),
  ]);
  marks.push(
    svg("text", { x: LEFT, y: HEIGHT - 3 }, `${span / 60} min ago`),
    svg("text", { x: width, y: HEIGHT - 3, "text-anchor": "end" }, "now"),
  );
  for (const [name, , tone] of series) {
    for (const run of runs(points, name)) {
      const line = "M" + run.map((p) => `${x(p.time).toFixed(1)} ${y(p[name]).toFixed(1)}`).join("L");
      const floor = `V${HEIGHT - BOTTOM}H${x(run[0].time)}`;
      if (filled) marks.push(svg("path", { class: `area ${tone}`, d: line + floor }));
      marks.push(svg("path", { class: `curve ${tone}`, d: `${line}h0` }));
    }
  }

  let chosen = points.at(-1);
  if (chosen && pointers[id] !== undefined) {
    const distance = (point) => Math.abs(x(point.time) - pointers[id]);
    chosen = points.reduce((best, point) => (distance(point) < distance(best) ? point : best));
    marks.push(svg("line", { class: "cursor", x1: x(chosen.time), x2: x(chosen.time), y2: HEIGHT - BOTTOM }));
  }
  const legend = series.map(([name, label, tone]) =>
    el("small", `dot ${tone}`, `${label} `, el("b", "", chosen ? value(chosen[name]) : "–")));
  show(id, el("div", "legend", ...legend), svg("svg", { role: "img", "aria-label": `Chart of ${id}` }, ...marks));
}
