// How the page asks a chat model.

import { element } from "../draw.js";

export const route = "chat/completions";
export const request = (text, _, turns) => ({ messages: [...turns, { role: "user", content: text }], max_tokens: 256 });
export const example = (body) => ({ text: body.prompt ?? body.messages.at(-1).content });

export async function stream(body, chunks, place) {
  const [text, ids] = [element("p", { class: "message assistant" }), {}];
  place.replaceChildren(text);
  for await (const chunk of chunks) {
    ids.x_submission ??= chunk.x_submission;
    ids.x_request_id ??= chunk.x_request_id;
    text.append(chunk.choices[0]?.delta.content ?? "");
  }
  return { ...ids, turns: [...body.messages, { role: "assistant", content: text.textContent }] };
}
