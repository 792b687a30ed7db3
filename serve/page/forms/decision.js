// How the page asks a decision model.

import { element, faint, percent, table } from "../draw.js";

export const route = "systemone";
export const request = (text, questions) => ({ state: text, questions });
export const example = (body) => ({ text: body.state, questions: body.questions });

const TYPES = { noul: "Yes or no", choice: "One of several", score: "A level on a scale" };
const FIRST = { request: { type: "noul", instructions: "Does the writer ask for something?" } };
const asText = (value) => (typeof value === "string" ? value : JSON.stringify(value));

// Returns a question's inputs, and a function that reads them. What was not edited is sent as it came.
function editor(id, question) {
  const { type, instructions = "", criteria } = question;
  const listed = Array.isArray(criteria) ? criteria.map(asText) : Object.keys(criteria ?? {});
  const text = element("input", { value: asText(instructions) });
  const kind = element("select", {}, ...Object.entries(TYPES).map(([value, label]) => new Option(label, value, false, value === type)));
  const options = element("textarea", { rows: 3 }, listed.join("\n"));
  const optionsLabel = element("label", { class: "whole" }, "Options, one on each line", options);
  const remove = element("button", { type: "button" }, "Remove");
  const node = element("div", { class: "question bar" }, element("label", {}, "Question", text), element("label", {}, "Answer", kind), remove, optionsLabel);
  (kind.onchange = () => (optionsLabel.hidden = kind.value === "noul"))();
  remove.onclick = () => node.remove();

  function read() {
    const lines = options.value.split("\n").map((line) => line.trim()).filter(Boolean);
    const asked = text.value === text.defaultValue ? instructions : text.value.trim();
    if (kind.value === type && options.value === options.defaultValue && (asked || criteria)) return [id, { ...question, instructions: asked }];
    if (!asked) throw new Error("One of the questions is empty.");
    if (kind.value === "noul") return [id, { type: "noul", instructions: asked }];
    if (new Set(lines).size < 2) throw new Error(`"${asText(asked)}" needs at least two different options.`);
    const described = Object.fromEntries(lines.map((line) => [line, (type === "choice" && Object.hasOwn(criteria, line) && criteria[line]) || null]));
    return [id, { type: kind.value, instructions: asked, criteria: kind.value === "score" ? lines : described }];
  }
  return { node, read };
}

export function fields({ questions = FIRST }) {
  const editors = Object.entries(questions).map(([id, question]) => editor(id, question));
  const add = element("button", { type: "button" }, "Add a question");
  add.onclick = () => {
    editors.push(editor(`question ${editors.length + 1}`, { type: "noul" }));
    add.before(editors.at(-1).node);
    editors.at(-1).node.querySelector("input").focus();
  };
  const node = element("details", {}, element("summary", {}, "Questions"), ...editors.map((one) => one.node), add);

  function read() {
    const kept = editors.filter((one) => one.node.isConnected);
    return kept.length ? Object.fromEntries(kept.map((one) => one.read())) : undefined; // none means the trained ones
  }
  return { node, read };
}

export function show(reply) {
  const rows = Object.entries(reply.answers).map(([name, answer]) => {
    const chances = answer.probabilities ?? { yes: answer.noul, no: 1 - answer.noul };
    const likeliest = Object.entries(chances).reduce((a, b) => (b[1] > a[1] ? b : a))[0];
    const best = answer.x_yes === undefined ? likeliest : answer.x_yes ? "yes" : "no";
    const chance = chances[best];
    const level = answer.legend?.[best] ?? best;
    const meter = element("meter", { value: chance });
    const review = answer.x_needs_review ? ", needs review" : "";
    return [name, typeof level === "string" ? level : JSON.stringify(level), element("span", {}, meter, ` ${percent(chance)}${review}`)];
  });
  const notes = Object.values(reply.answers).flatMap((answer) => answer.x_warning ?? []);
  if (reply.x_novelty > 1) notes.push("This text is unlike those that the model was trained on.");
  return element("div", {}, table(["Question", "Answer", "Probability"], rows), faint(notes.join(" ")));
}
