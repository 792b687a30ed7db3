export const route = "parity";
export const request = (text) => ({ number: Number(text) });
export const example = (body) => ({ text: body.number });
export const show = (reply) => `It is ${reply.odd ? "odd" : "even"}.`;
