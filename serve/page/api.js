// Talks to the gateway. Every failure becomes a sentence. Paths are relative, so a proxy may add a prefix.

const READ_MS = 6000; // a POST has no limit, since a stress check takes minutes

export class KeyError extends Error {}

export const setKey = (key) => sessionStorage.setItem("key", key.trim());

async function send(path, body) {
  const key = sessionStorage.getItem("key");
  if (key && !/^[\x20-\x7e]+$/.test(key)) throw new KeyError("That key was refused: no key has such letters. Try another.");
  let response;
  try {
    response = await fetch(`v1/${path}`, {
      method: body ? "POST" : "GET",
      headers: { "Content-Type": "application/json", ...(key && { Authorization: `Bearer ${key}` }) },
      body: body && JSON.stringify(body),
      signal: body ? null : AbortSignal.timeout(READ_MS),
    });
  } catch (error) {
    throw unreachable(error);
  }
  if (response.ok) return response;
  const reply = await response.json().catch(() => null);
  const message = reply?.error?.message ?? reply?.detail?.message ?? reply?.detail?.map?.((fault) => fault.msg).join("; ");
  if (response.status === 401) throw new KeyError(key ? "That key was refused. Try another." : "This service needs a key.");
  if (response.status === 403) throw new KeyError(key ? `That key was refused. ${message ?? ""}` : message);
  const problem = new Error(message ?? `The service is not reachable: a proxy answered with status ${response.status}.`);
  throw Object.assign(problem, { status: response.status });
}

function unreachable(error) {
  if (error instanceof SyntaxError) return new Error("Something other than the service answered.");
  const isLate = ["TimeoutError", "AbortError"].includes(error.name);
  return new Error(isLate ? "The service does not answer." : "The service is down, or cannot be reached.");
}

export async function api(path, body) {
  return (await send(path, body)).json().catch((error) => Promise.reject(unreachable(error)));
}

// Yields the JSON of each server-sent event.
export async function* events(path, body) {
  const reader = (await send(path, body)).body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = ""; ; ) {
    const { value, done } = await reader.read().catch(() => ({ done: true }));
    if (done) throw new Error("The reply was cut off.");
    const lines = (rest + value).split("\n");
    rest = lines.pop();
    for (const line of lines.filter((line) => line.startsWith("data: "))) {
      if (line === "data: [DONE]") return;
      const event = JSON.parse(line.slice(6));
      if (event.error) throw new Error(event.error.message);
      yield event;
    }
  }
}
