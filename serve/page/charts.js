// Line charts.

import { element, faint, time } from "./draw.js";

const [WIDTH, HEIGHT, LEFT, TOP, BOTTOM] = [480, 210, 52, 26, 22];
const short = (value) => String(Number(value.toPrecision(3)));

// Each of the `series` is a list of [x, y], under its name.
export function lines(series, title, showX = String) {
  const points = Object.values(series).flat();
  const range = (values) => [Math.min(...values), Math.max(...values)];
  const [[x0, x1], [y0, y1]] = [range(points.map(([x]) => x)), range([0, ...points.map(([, y]) => y)])];
  const place = ([x, y]) => [
    LEFT + (WIDTH - LEFT - 6) * (x1 > x0 ? (x - x0) / (x1 - x0) : 0.5),
    HEIGHT - BOTTOM - (HEIGHT - BOTTOM - TOP) * ((y - y0) / (y1 - y0 || 1)),
  ];
  const text = (x, y, anchor, content, more = {}) => element("text", { x, y, "text-anchor": anchor, ...more }, content);
  const chart = element("svg", { viewBox: `0 0 ${WIDTH} ${HEIGHT}`, role: "img", "aria-label": title });
  for (const value of [y0, (y0 + y1) / 2, y1]) {
    const [, y] = place([x0, value]);
    chart.append(element("line", { x1: LEFT, x2: WIDTH, y1: y, y2: y, class: "grid" }), text(LEFT - 6, y + 4, "end", short(value)));
  }
  chart.append(text(LEFT, HEIGHT - 5, "start", showX(x0)), text(WIDTH, HEIGHT - 5, "end", showX(x1)));
  Object.entries(series).forEach(([name, own], index) => {
    const style = { class: `series-${index}` };
    chart.append(element("polyline", { points: own.map(place).join(" "), ...style }), text(LEFT + 90 * index, 14, "start", name, style));
    if (own.length <= 30) chart.append(...own.map(place).map(([cx, cy]) => element("circle", { cx, cy, r: 3, ...style })));
  });
  return chart;
}

export function latencyOverTime(events) {
  const checks = events.filter((event) => event.type === "check" && event.figures.percentiles_ms?.p50 != null);
  if (!checks.length) return faint("No request has been measured.");
  const series = ["p50", "p95"].map((key) => [`${key}, ms`, checks.map((check) => [check.time, check.figures.percentiles_ms[key]])]);
  return lines(Object.fromEntries(series), "Latency of each stress check", time);
}
