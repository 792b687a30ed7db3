// Keeps the page current, and says when it cannot.

import { api, KeyError, setKey } from "./api.js";
import * as asking from "./asking.js";
import { showDetail } from "./detail.js";
import * as draw from "./draw.js";
import forms from "./forms.js"; // by kind; the gateway writes this module from the table of kinds
import { refreshRuns } from "./runs.js";
import { $, handle, show } from "./view.js";

const REFRESH_MS = 2000;
let latest = 0; // of overlapping refreshes, only the last one to start may draw

const selectedId = () => location.hash.slice(1);

async function load() {
  const paths = ["submissions", "submissions?status=deployed&limit=10000", "leaderboard"];
  const [newest, { submissions: live }, { names }] = await Promise.all(paths.map((path) => api(path)));
  const submissions = [...new Map([...live, ...newest.submissions].map((s) => [s.id, s])).values()];
  submissions.sort((a, b) => b.created_at - a.created_at);
  const first = live[0] ?? submissions[0];
  if (!selectedId() && first) history.replaceState(null, "", `#${first.id}`); // so the selection never moves by itself
  const unknown = (error) => (error.status === 404 ? null : Promise.reject(error));
  const selected = selectedId() && (await api(`submissions/${encodeURIComponent(selectedId())}`).catch(unknown));
  return { submissions, live, names, selected, total: Object.values(newest.counts).reduce((a, b) => a + b, 0) };
}

async function refresh() {
  const mine = ++latest;
  refreshRuns();
  try {
    const { submissions, live, names, selected, total } = await load();
    if (mine !== latest) return;
    const older = total > submissions.length ? `; the table leaves out ${total - submissions.length} older ones` : "";
    $("summary").textContent = `${live.length} of ${total} submissions deployed${older}`;
    show("fleet", [submissions, selected?.id], () => draw.fleet(submissions, selected?.id));
    show("leaderboard", names, () => draw.leaderboard(names));
    $("detail").hidden = !selected;
    if (selected) showDetail(selected, submissions);
    asking.offer(live, selected);
    report(null);
  } catch (error) {
    if (mine === latest) report(error);
  }
}

function report(error) {
  const needsKey = error instanceof KeyError;
  const stale = error && !needsKey ? " What you see may be old, and actions are off until it is back." : "";
  Object.assign($("notice"), { textContent: error ? error.message + stale : "", hidden: !error });
  $("controls").disabled = Boolean(error);
  if (needsKey || !error) $("key-form").hidden = !needsKey;
}

handle($("submit"), "submit", "submit-message", async (event) => {
  const fields = Object.fromEntries(new FormData(event.target));
  location.hash = (await api("submissions", { ...fields, kind: fields.kind || null })).id;
  event.target.reset(); // an empty form cannot be sent a second time
});

handle($("key-form"), "submit", "notice", async () => setKey($("key").value));

$("submit").elements.kind.append(...Object.keys(forms).map((kind) => new Option(kind)));
for (const type of ["hashchange", "changed"]) addEventListener(type, refresh);
document.addEventListener("visibilitychange", refresh);
for (;;) {
  if (!document.hidden) await refresh();
  await new Promise((resolve) => setTimeout(resolve, REFRESH_MS));
}
