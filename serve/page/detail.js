// The selected submission: what is known of it, and what can be done to it.

import { api } from "./api.js";
import * as charts from "./charts.js";
import * as draw from "./draw.js";
import { $, agreed, handle, show } from "./view.js";

const isDeployed = (s) => s.status === "deployed";
const isCanary = (s) => isDeployed(s) && s.ramp < 1;
const isStored = (s) => isDeployed(s) || s.status === "inactive";

// Whatever takes traffic away has a question.
const ACTIONS = {
  stress: { label: "Stress check", suits: (s) => isStored(s) && !s.is_checking },
  deactivate: { label: "Deactivate", suits: isDeployed, question: (s) => `Take ${s.id} out of service? It has ${draw.percent(s.share, 0)} of the traffic of ${s.name}.` },
  redeploy: { label: "Redeploy", suits: (s) => s.status === "inactive" },
  teardown: { label: "Tear down", suits: (s) => isStored(s) || s.status === "failed", question: (s) => `Remove the stored model of ${s.id} for good?` },
};
const ROLLOUT_ACTIONS = {
  promote: { label: "Promote", suits: isCanary, question: (s) => `Give ${s.id} its full weight now? What it replaces leaves service.` },
  pause: { label: "Pause", suits: (s) => isCanary(s) && !s.is_paused },
  resume: { label: "Resume", suits: (s) => isCanary(s) && s.is_paused },
  rollback: {
    label: "Roll back",
    suits: isDeployed,
    question: (s) => `Return ${s.name} to its earlier model? Its newest model leaves service.`,
    path: (s) => `models/${s.name}/rollback`,
  },
};

const busy = new Set(); // submissions with an action under way
let shownId = null;

// A button that does not suit is only marked as disabled, so that it keeps the focus.
function buttons(actions, submission) {
  return Object.entries(actions).map(([name, { label, suits, question, path }]) => {
    const isOff = busy.has(submission.id) || !suits(submission);
    const button = draw.element("button", { "data-key": name, "aria-disabled": isOff }, label);
    handle(button, "click", "action-message", async () => {
      if (question && !(await agreed(question(submission), label))) return;
      busy.add(submission.id);
      dispatchEvent(new Event("changed"));
      await api(path?.(submission) ?? `submissions/${submission.id}/${name}`, {}).finally(() => busy.delete(submission.id));
    });
    return button;
  });
}

function headline({ status, flag, reason, stress, checked_at, changed_at, is_checking, artifact_error }) {
  const checkedAt = stress?.window?.[1] ?? checked_at;
  const isOutdated = status === "deployed" && stress && stress.verdict !== "pass" && checkedAt > changed_at;
  const outcome = stress?.verdict === "fail" ? "failed" : "was inconclusive";
  const news = isOutdated ? `Its last stress check, at ${draw.time(checkedAt)}, ${outcome}: ${stress.reason}.` : null;
  return [is_checking && "A stress check is running.", news, flag ?? (news ? null : reason), artifact_error].filter(Boolean).join(" ");
}

function rollout(submission) {
  const { ramp, is_paused, share, name } = submission;
  const state = ramp < 1 ? `Its rollout is ${is_paused ? "paused" : "going on"} at a weight of ${ramp}.` : "It has its full weight.";
  const text = draw.element("p", {}, `${state} It gets ${draw.percent(share, 0)} of the traffic of ${name}.`);
  return draw.element("div", { class: "bar" }, text, draw.element("div", { class: "buttons" }, ...buttons(ROLLOUT_ACTIONS, submission)));
}

export function showDetail(submission, submissions) {
  const { id, status, events, ramp, is_paused, share, is_checking } = submission;
  if (shownId !== id) $("action-message").textContent = "";
  shownId = id;
  const state = [id, status, ramp, is_paused, share, is_checking, busy.has(id)];
  show("title", [id, status], () => [`${id} · `, draw.badge(status)]);
  $("reason").textContent = headline(submission);
  show("actions", state, () => buttons(ACTIONS, submission));
  show("rollout", state, () => (isDeployed(submission) ? rollout(submission) : []));
  show("latency", [submission.stress], () => draw.percentiles(submission.stress));
  show("history", events, () => charts.latencyOverTime(events));
  show("timeline", events, () => draw.timeline(events));
  show("precisions", [id, submissions], () => draw.precisions(submission, submissions));
  show("gate", [submission.quality_gate], () => draw.gate(submission.quality_gate));
  show("lineage", [submission.lineage], () => draw.lineage(submission.lineage));
}
