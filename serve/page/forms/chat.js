// How the page asks a chat model.

import { element, faint } from "../draw.js";

export const route = "chat/completions";
export const request = (text) => ({ messages: [{ role: "user", content: text }], max_tokens: 256 });
export const example = (body) => ({ text: body.prompt ?? body.messages.at(-1).content });

export function show(reply) {
  const text = element("p", { class: "message" }, reply.choices[0].message.content);
  return element("div", {}, text, faint(`Answered by ${reply.x_submission}.`));
}
