// Asks one model, or two of one name side by side. A kind's form makes the request and shows the reply.

import { api, events } from "./api.js";
import { element, faint } from "./draw.js";
import forms from "./forms.js";
import { $, handle, show } from "./view.js";

let live = [];
let turns = []; // of a conversation, for a form that has `stream`
let fields = null; // what the form asks for beside the text
let exampleOf = null;
const touched = new Set(); // the inputs that the user has changed, which no example replaces

const chosen = () => live.find((s) => [s.id, s.name].includes($("model").value));
const rivals = () => live.filter((s) => s.name === chosen()?.name && s.kind === chosen().kind);

export function offer(deployed, selected) {
  live = deployed;
  const models = [...new Set(live.map((s) => s.name)), ...live.map((s) => s.id)];
  const before = $("model").value;
  show("model", models, () => models.map((model) => new Option(model, model)));
  if ($("model").value !== before) $("model").selectedIndex = Math.max(0, models.indexOf(before));
  if (selected?.example && selected.status === "deployed" && exampleOf !== selected.id && models.includes(selected.id)) {
    exampleOf = selected.id;
    const example = forms[selected.kind]?.example(selected.example) ?? {};
    if (!touched.size && !turns.length) {
      $("model").value = selected.id;
      $("state").value = typeof example.text === "string" ? example.text : JSON.stringify(example.text ?? "");
      showFields(example);
    }
  }
  showFields();
}

function showFields(example) {
  const kind = chosen()?.kind;
  if (example || fields?.kind !== kind) {
    fields = { kind, ...(forms[kind]?.fields ?? plainQuestions)(example ?? {}, forms[kind]) };
    $("fields").replaceChildren(...[fields.node ?? []].flat());
    keepTurns([]);
  }
  $("compare").hidden = rivals().length < 2;
}

// A form without `fields` may have `questions`, which it gets back as JSON text.
function plainQuestions({ questions }, form) {
  if (!form?.questions) return { read: () => "" };
  const text = element("textarea", { rows: 8, spellcheck: false }, JSON.stringify(questions ?? form.questions, null, 1));
  return { node: element("label", {}, "Questions, as JSON", text), read: () => text.value };
}

function keepTurns(kept) {
  turns = kept;
  $("turns").replaceChildren(...turns.map((turn) => element("p", { class: `message ${turn.role}` }, turn.content)));
  $("restart").hidden = !turns.length;
}

// Shows the reply in `place`, as it comes. Returns its ids, and for a conversation the turns that it leads to.
async function answer(model, form, place, seed) {
  const body = { model, ...form.request($("state").value, fields.read(), turns), ...(form.takesSeed && { seed }) };
  if (form.stream) return form.stream(body, events(form.route, { ...body, stream: true }), place);
  const reply = await api(form.route, body);
  place.replaceChildren(form.show(reply));
  return reply;
}

function goOn(reply) {
  if (!reply.turns) return;
  keepTurns(reply.turns);
  if ($("state").value === reply.turns.at(-2).content) $("state").value = "";
}

function voteButtons(votes, after) {
  const buttons = Object.entries(votes).map(([label, vote]) => {
    const button = element("button", {}, label);
    handle(button, "click", "try-message", async () => {
      if (vote) await api("feedback", vote);
      after(button, buttons, vote);
    });
    return button;
  });
  return element("div", { class: "buttons" }, ...buttons);
}

async function askOne(form) {
  const place = element("div");
  $("answers").replaceChildren(place);
  const reply = await answer($("model").value, form, place);
  if (reply.turns) place.remove();
  goOn(reply);
  const vote = (thumb) => ({ request_id: reply.x_request_id, thumb });
  const press = (pressed, all) => all.forEach((button) => (button.ariaPressed = button === pressed));
  $("answers").append(faint(`Answered by ${reply.x_submission}.`), voteButtons({ "Good answer": vote("up"), "Bad answer": vote("down") }, press));
}

// Which submission is on which side is drawn by chance, and only told after the vote.
async function askTwo(form) {
  const pair = rivals().map((s) => [Math.random(), s.id]).sort(([a], [b]) => a - b).slice(0, 2);
  const sides = ["A", "B"].map((letter) => ({ letter, title: element("h3", {}, `Answer ${letter}`), place: element("div") }));
  $("answers").replaceChildren(element("div", { class: "pair" }, ...sides.map((side) => element("div", {}, side.title, side.place))));
  const seed = Math.floor(Math.random() * 1e9);
  const replies = await Promise.all(pair.map(([, id], index) => answer(id, form, sides[index].place, seed)));
  const [a, b] = replies.map((reply) => reply.x_request_id);
  const votes = { "A is better": { winner: a, loser: b }, "B is better": { winner: b, loser: a }, "No preference": null };
  $("answers").append(voteButtons(votes, (pressed, all, vote) => {
    for (const button of all) Object.assign(button, { ariaDisabled: true, ariaPressed: button === pressed });
    sides.forEach((side, index) => (side.title.textContent = `${side.letter} was ${replies[index].x_submission}`));
    goOn(replies[vote?.winner === b ? 1 : 0]);
  }));
}

handle($("try"), "submit", "try-message", async (event) => {
  const form = forms[chosen()?.kind];
  if (!form) throw new Error("No model is deployed that this page can ask.");
  await (event.submitter?.value === "compare" ? askTwo : askOne)(form);
});

$("try").addEventListener("input", (event) => event.target !== $("model") && touched.add(event.target));
$("model").addEventListener("change", async () => {
  keepTurns([]);
  showFields();
  const { id, kind } = chosen();
  const { example } = await api(`submissions/${id}`).catch(() => ({}));
  const isEdited = [...touched].some((input) => $("fields").contains(input));
  if (example && chosen()?.id === id && !isEdited) showFields(forms[kind]?.example(example));
});
$("restart").addEventListener("click", () => {
  keepTurns([]);
  $("answers").replaceChildren();
  $("state").focus();
});
