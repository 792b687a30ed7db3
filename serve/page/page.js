// Talks to the gateway, and keeps the page current.

import * as draw from "./draw.js";
import forms from "./forms.js"; // by kind; the gateway writes this module from the table of kinds

const REFRESH_MS = 2000;
const ACTIONS = {
  stress: ["Stress check", ["deployed", "inactive"]],
  deactivate: ["Deactivate", ["deployed"]],
  redeploy: ["Redeploy", ["inactive"]],
  teardown: ["Tear down", ["deployed", "inactive", "failed"]],
};

const $ = (id) => document.getElementById(id);
const [firstForm] = Object.values(forms);
const busy = new Set(); // submissions with an action under way
const drawn = new Map();
let exampleOf = null;
let kinds = {}; // of the names and ids that can be asked

async function api(path, body) {
  const key = sessionStorage.getItem("key");
  const response = await fetch(`v1/${path}`, {
    method: body ? "POST" : "GET",
    headers: { "Content-Type": "application/json", ...(key && { Authorization: `Bearer ${key}` }) },
    body: body && JSON.stringify(body),
  });
  const reply = await response.json();
  if (response.ok) return reply;
  if (response.status === 401 || response.status === 403) $("key-form").hidden = false;
  throw new Error(reply.error?.message ?? reply.detail.message ?? reply.detail.map((fault) => fault.msg).join("; "));
}

function notify(message, source) {
  Object.assign($("notice"), { textContent: message, hidden: !message }).dataset.source = source;
}

// Redrawing only what changed keeps focus, selections and scroll positions.
function show(id, data, make) {
  const key = JSON.stringify(data);
  if (drawn.get(id) !== key) $(id).replaceChildren(...[make()].flat());
  drawn.set(id, key);
}

function handle(target, type, work) {
  target.addEventListener(type, async (event) => {
    event.preventDefault();
    notify("", "user");
    await work(event).catch((error) => notify(error.message, "user"));
    await refresh();
  });
}

function actionButton(submission, action) {
  const [label, statuses] = ACTIONS[action];
  const button = draw.element("button", {}, label);
  button.disabled = busy.has(submission.id) || !statuses.includes(submission.status);
  handle(button, "click", async () => {
    if (action === "teardown" && !confirm(`Remove the stored model of ${submission.id} for good?`)) return;
    busy.add(submission.id);
    refresh();
    await api(`submissions/${submission.id}/${action}`, {}).finally(() => busy.delete(submission.id));
  });
  return button;
}

function showDetail(submission, submissions) {
  const { id, status, events, example } = submission;
  $("detail").hidden = false;
  show("title", [id, status], () => [`${id} · `, draw.badge(status)]);
  $("reason").textContent = submission.flag ?? submission.reason;
  show("actions", [id, status, busy.has(id)], () => Object.keys(ACTIONS).map((a) => actionButton(submission, a)));
  show("latency", [submission.stress], () => draw.percentiles(submission.stress));
  show("timeline", events, () => draw.timeline(events));
  show("precisions", [id, submissions], () => draw.precisions(submission, submissions));
  if (example && exampleOf !== id) {
    exampleOf = id;
    const { text = "", questions } = forms[submission.kind]?.example(example) ?? {};
    $("state").value = typeof text === "string" ? text : JSON.stringify(text);
    if (questions) $("questions").value = JSON.stringify(questions, null, 1);
    if (status === "deployed") $("model").value = id;
  }
}

async function refresh() {
  try {
    const [{ submissions }, { names }] = await Promise.all([api("submissions"), api("leaderboard")]);
    const live = submissions.filter((s) => s.status === "deployed");
    const selected = submissions.find((s) => `#${s.id}` === location.hash) ?? live[0] ?? submissions[0];
    const models = [...new Set(live.map((s) => s.name)), ...live.map((s) => s.id)];
    const chosen = $("model").value;
    kinds = Object.fromEntries(live.flatMap((s) => [[s.name, s.kind], [s.id, s.kind]]));
    $("summary").textContent = `${live.length} of ${submissions.length} submissions deployed`;
    show("fleet", [submissions, selected?.id], () => draw.fleet(submissions, selected?.id));
    show("leaderboard", names, () => draw.leaderboard(names));
    show("model", models, () => models.map((m) => new Option(m, m, false, m === chosen)));
    if (selected) showDetail(await api(`submissions/${selected.id}`), submissions);
    $("asking").hidden = !forms[kinds[$("model").value]]?.questions;
    if ($("notice").dataset.source === "refresh") notify("", "refresh");
  } catch (error) {
    notify(error.message, "refresh");
  }
}

handle($("try"), "submit", async () => {
  const model = $("model").value;
  const form = forms[kinds[model]] ?? firstForm; // with no model to ask, the gateway says so
  const reply = await api(form.route, { model, ...form.request($("state").value, $("questions").value) });
  const thumbs = Object.entries({ up: "Good answer", down: "Bad answer" }).map(([thumb, label]) => {
    const button = draw.element("button", {}, label);
    handle(button, "click", async () => {
      await api("feedback", { request_id: reply.x_request_id, thumb });
      for (const other of thumbs) other.disabled = other === button;
    });
    return button;
  });
  $("answers").replaceChildren(form.show(reply), ...thumbs);
});

handle($("submit"), "submit", async (event) => {
  const fields = Object.fromEntries(new FormData(event.target));
  location.hash = (await api("submissions", { ...fields, kind: fields.kind || null })).id;
});

handle($("key-form"), "submit", async () => {
  sessionStorage.setItem("key", $("key").value);
  $("key-form").hidden = true;
});

$("questions").value = JSON.stringify(firstForm.questions, null, 1);
$("submit").elements.kind.append(...Object.keys(forms).map((kind) => new Option(kind)));
addEventListener("hashchange", refresh);
for (;;) {
  if (!document.hidden) await refresh();
  await new Promise((resolve) => setTimeout(resolve, REFRESH_MS));
}
