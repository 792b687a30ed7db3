// Figures in, elements out. Text only ever enters the page as text nodes.

const SVG = "http://www.w3.org/2000/svg";

export function element(tag, attributes = {}, ...children) {
  const inSvg = ["svg", "rect", "line", "text", "polyline", "circle"].includes(tag);
  const node = inSvg ? document.createElementNS(SVG, tag) : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}

export const faint = (text) => element("p", { class: "faint" }, text);
const fixed = (value, digits = 0) => (value == null ? null : value.toFixed(digits));
export const percent = (value, digits = 1) => (value == null ? null : `${(100 * value).toFixed(digits)}%`);
export const size = (bytes) => (bytes == null ? null : `${(bytes / 2 ** 20).toFixed(0)} MiB`);
const latency = (submission, key) => fixed(submission.stress?.percentiles_ms[key]);
export function time(seconds) {
  const date = new Date(1000 * seconds);
  const clock = date.toLocaleTimeString([], { hourCycle: "h23" });
  return date.toDateString() === new Date().toDateString() ? clock : `${date.toLocaleDateString()} ${clock}`;
}
export const badge = (word) => element("strong", { class: word }, word);

export function table(header, rows) {
  const row = (cells, tag) => element("tr", {}, ...cells.map((cell) => element(tag, {}, cell ?? "–")));
  return element("table", {}, row(header, "th"), ...rows.map((cells) => row(cells, "td")));
}

function marks({ status, ramp, is_paused, flag, is_checking }) {
  const isCanary = status === "deployed" && ramp < 1;
  return [isCanary && (is_paused ? "paused" : "canary"), flag && "flagged", is_checking && "checking"].filter(Boolean);
}

export function fleet(submissions, selected) {
  if (!submissions.length) return faint("Nothing has been submitted. `seatrial run` trains and deploys a model.");
  const link = (id) => element("a", { href: `#${id}`, "data-key": id, ...(id === selected && { "aria-current": "true" }) }, id);
  return table(
    ["Submission", "Status", "Traffic", "p50 ms", "p95 ms", "p99 ms", "Last check", "Accuracy", "Size"],
    submissions.map((s) => [
      link(s.id),
      element("span", {}, badge(s.status), ...marks(s).flatMap((mark) => [", ", badge(mark)])),
      s.status === "deployed" ? percent(s.share, 0) : null,
      ...["p50", "p95", "p99"].map((key) => latency(s, key)),
      s.stress && badge(s.stress.verdict),
      percent(s.quality?.accuracy),
      size(s.size_bytes),
    ]),
  );
}

export function percentiles(check) {
  const columns = Object.entries(check?.percentiles_ms ?? {});
  if (!columns.length) return faint("No request has been measured.");
  const [width, floor, step] = [480, 190, 480 / columns.length];
  const highest = Math.max(...columns.map(([, ms]) => ms));
  const limits = columns.map(([key]) => [key, check.slo[`${key}_ms`]]).filter(([, ms]) => ms != null);
  // A limit far above the data is drawn at the top edge, so that the columns stay readable.
  const top = Math.min(3 * highest, Math.max(highest, ...limits.map(([, ms]) => ms)));
  const y = (ms) => floor - (floor - 30) * Math.min(1, ms / top);
  const label = (x, y, text, anchor = "middle") => element("text", { x, y, "text-anchor": anchor }, text);
  const chart = element("svg", { viewBox: `0 0 ${width} 210`, role: "img", "aria-label": "Latency percentiles" });
  columns.forEach(([key, ms], index) => {
    const over = ms > (check.slo[`${key}_ms`] ?? Infinity);
    const box = { x: index * step + 5, y: y(ms), width: step - 10, height: floor - y(ms) };
    chart.append(element("rect", { ...box, class: over ? "column over" : "column" }));
    chart.append(label((index + 0.5) * step, 205, key), label((index + 0.5) * step, y(ms) - 4, fixed(ms)));
  });
  for (const [, ms] of limits) chart.append(element("line", { x1: 0, x2: width, y1: y(ms), y2: y(ms), class: "limit" }));
  const legend = limits.map(([key, ms]) => `${key} ≤ ${ms} ms${ms > top ? " (above the scale)" : ""}`);
  chart.append(label(0, 14, legend.length ? `Dashed: ${legend.join(", ")}` : "No absolute limit", "start"));
  const pace = Object.entries({ ttft: "To the first token", itl: "Between tokens" })
    .filter(([key]) => check[`${key}_ms`]?.p50 != null)
    .map(([key, name]) => [name, ...["p50", "p95"].map((p) => {
      const limit = check.slo[`${key}_${p}_ms`];
      return fixed(check[`${key}_ms`][p]) + (limit == null ? "" : ` (limit ${limit})`);
    })]);
  const note = faint(`In ms. ${check.failures} of ${check.requests} requests failed.`);
  return element("div", {}, chart, ...(pace.length ? [table(["", "p50", "p95"], pace)] : []), note);
}

export function timeline(events) {
  const isOver = (event, index) =>
    event.message === "started" && events.slice(index + 1).some((later) => later.name === event.name);
  const what = (event) => {
    if (event.type !== "stage") return event.message;
    return event.seconds == null ? event.message : `${event.message} in ${event.seconds.toFixed(1)} s`;
  };
  const rows = events.filter((event, index) => !isOver(event, index)).reverse();
  return table(["Time", "Event", ""], rows.map((event) => [time(event.time), badge(event.name), what(event)]));
}

export function precisions(chosen, submissions) {
  const twin = submissions.find((s) => s.name === chosen.name && s.model === chosen.model && s.precision !== chosen.precision);
  const pair = chosen.precision === "bf16" ? [chosen, twin ?? {}] : [twin ?? {}, chosen];
  const rows = {
    Size: (s) => size(s.size_bytes),
    Accuracy: (s) => percent(s.quality?.accuracy),
    Agreement: (s) => percent(s.fidelity?.agreement),
    KL: (s) => fixed(s.fidelity?.kl, 4),
    "PSNR, dB": (s) => fixed(s.fidelity?.psnr, 1),
    "p50 ms": (s) => latency(s, "p50"),
    "p95 ms": (s) => latency(s, "p95"),
  };
  const cells = Object.entries(rows).map(([name, read]) => [name, ...pair.map(read)]);
  return table(["", "BF16", "FP4"], cells.filter(([, bf16, fp4]) => bf16 ?? fp4));
}

export function gate(figures) {
  if (!figures) return faint("It had no incumbent and no quality.min to be held against.");
  const rows = [["This one", percent(figures.score)], [figures.incumbent, percent(figures.incumbent_score)]].filter(([, score]) => score);
  const scores = rows.length ? [table(["", `${figures.measure}, on ${figures.rows} rows`], rows)] : [];
  return element("div", {}, element("p", {}, badge(figures.verdict), `: ${figures.reason}.`), ...scores);
}

export function lineage(known) {
  if (!known) return faint("Nothing is recorded.");
  const changed = Object.entries(known.changed ?? {}).map(([key, value]) => `${key}=${value}`);
  const files = Object.entries(known.data ?? {}).flatMap(([split, { files }]) => Object.entries(files).map(([place, hash]) => [split, `${place}, SHA-256 ${hash}`]));
  const made = known.run ? [["run", known.run], ["recipe", [known.settings.recipe, ...changed].join(" ")]] : [];
  const rows = [["base", `${known.base}, at ${known.base_revision}`], ...made, ...files];
  return element("dl", {}, ...rows.flatMap(([term, text]) => [element("dt", {}, term), element("dd", {}, text)]));
}

export function leaderboard(names) {
  if (!Object.keys(names).length) return faint("No votes yet.");
  const who = (r) => element("span", {}, r.id, ...(r.status === "deployed" ? [] : [", ", badge(r.status)]));
  const row = (r) => [who(r), fixed(r.rating), `${fixed(r.low)} to ${fixed(r.high)}`, r.votes, percent(r.thumbs_up_rate, 0)];
  const header = ["Submission", "Rating", "95% interval", "Votes", "Thumbs up"];
  return Object.entries(names).flatMap(([name, rows]) => [element("h3", {}, name), table(header, rows.map(row))]);
}
