// How the page asks a decision model.

import { element, faint, percent, table } from "../draw.js";

export const route = "systemone";
export const questions = { request: { type: "noul", instructions: "Does the writer ask for something?" } };
export const request = (text, asked) => ({ state: text, questions: JSON.parse(asked) });
export const example = (body) => ({ text: body.state, questions: body.questions });

export function show(reply) {
  const rows = Object.entries(reply.answers).map(([name, answer]) => {
    const chances = answer.probabilities ?? { yes: answer.noul, no: 1 - answer.noul };
    const [best, chance] = Object.entries(chances).reduce((a, b) => (b[1] > a[1] ? b : a));
    const level = answer.legend?.[best] ?? best;
    const meter = element("meter", { value: chance });
    return [name, typeof level === "string" ? level : JSON.stringify(level), element("span", {}, meter, ` ${percent(chance)}`)];
  });
  return element("div", {}, table(["Question", "Answer", "Probability"], rows), faint(`Answered by ${reply.x_submission}.`));
}
