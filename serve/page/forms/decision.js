// How the page asks a decision model.

import { element, faint, percent, table } from "../draw.js";

export const route = "systemone";
export const questions = { request: { type: "noul", instructions: "Does the writer ask for something?" } };
export const request = (text, asked) => ({ state: text, questions: JSON.parse(asked) });
export const example = (body) => ({ text: body.state, questions: body.questions });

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
  return element("div", {}, table(["Question", "Answer", "Probability"], rows), faint([...notes, `Answered by ${reply.x_submission}.`].join(" ")));
}
