// How the page asks an image model.

import { element, faint } from "../draw.js";

export const route = "images/generations";
export const takesSeed = true; // so two that are compared start from the same noise
export const request = (text) => ({ prompt: text });
export const example = (body) => ({ text: body.prompt });

export function show(reply) {
  const image = element("img", { src: `data:image/png;base64,${reply.data[0].b64_json}`, alt: "What the model drew" });
  return element("div", {}, image, faint(`Seed ${reply.data[0].x_seed}.`));
}
