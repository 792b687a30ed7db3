// The training runs, and the curves of the one that is chosen.

import { api } from "./api.js";
import { lines } from "./charts.js";
import { element, faint, size, table, time } from "./draw.js";
import { show } from "./view.js";

const REFRESH_MS = 10000;
const HEADLINES = ["accuracy", "reward", "kl", "nll", "loss"];
let [chosen, askedAt] = [null, -Infinity];

function row(run) {
  const choose = element("button", { class: "link", "data-key": run.name, "aria-pressed": run.name === chosen }, run.name);
  choose.onclick = () => {
    [chosen, askedAt] = [run.name, -Infinity];
    refreshRuns();
  };
  const figure = HEADLINES.find((name) => name in run.metrics);
  const changed = Object.entries(run.changed).map(([key, value]) => `${key}=${value}`).join(" ");
  const data = run.data.train && `${run.data.train.place.split("?")[0].split("/").at(-1)} (${run.data.train.rows} rows)`;
  return [choose, run.status, time(run.changed_at), data, changed || null, figure && `${figure} ${run.metrics[figure].toFixed(3)}`, size(run.size_bytes)];
}

function curves(run) {
  const shown = Object.entries(run.curves).filter(([name, points]) => name === "loss" || points.some(([, y]) => y !== points[0][1]));
  if (!shown.length) return faint(`${run.name} has made no step.`);
  return shown.map(([name, points]) => element("div", {}, lines({ [name]: points }, `${name} of ${run.name}`, (step) => `step ${step}`)));
}

export async function refreshRuns() {
  if (performance.now() - askedAt < REFRESH_MS) return;
  askedAt = performance.now();
  try {
    const { runs, total } = await api("runs?limit=50");
    if (!runs.some((run) => run.name === chosen)) chosen = runs[0]?.name;
    const header = ["Run", "Status", "Started", "Data", "Changed settings", "Figure", "Size"];
    const older = total > runs.length ? [faint(`\`seatrial runs\` also lists the ${total - runs.length} older ones.`)] : [];
    show("runs", [runs, chosen, total], () => (runs.length ? [table(header, runs.map(row)), ...older] : faint("There is no run yet.")));
    const run = chosen && (await api(`runs/${encodeURIComponent(chosen)}`));
    if (run?.name === chosen) show("curves", [chosen, run?.curves], () => (run ? curves(run) : []));
  } catch (error) {
    askedAt = -Infinity;
    show("runs", error.message, () => faint(error.message));
  }
}
