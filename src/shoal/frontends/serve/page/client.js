// The page's requests to its own server. The paths are relative, so that a proxy may put it under a prefix.

export class KeyError extends Error {}

async function call(path, key, options = {}) {
  // The server takes no other keys, and fetch would throw on some.
  if (/[^!-~]/.test(key)) throw new KeyError("A key has only ASCII characters, without spaces.");
  const headers = { "Content-Type": "application/json", ...(key && { Authorization: `Bearer ${key}` }) };
  const response = await fetch(path, { ...options, headers });
  if (response.ok) return response;
  if (response.status === 401) throw new KeyError("The server does not accept this key.");
  // A proxy's errors are not JSON.
  const body = await response.json().catch(() => null);
  throw new Error(body?.error?.message ?? `The server answered ${response.status}.`);
}

export async function listModels(key) {
  const { data } = await (await call("v1/models", key)).json();
  return data.map((model) => model.id);
}

// Yields the events of a chat reply. Each has the number of tokens so far in its `usage`.
export async function* streamChat(request, key, signal) {
  const usage = { include_usage: true, continuous_usage_stats: true };
  const body = JSON.stringify({ ...request, stream: true, stream_options: usage });
  const response = await call("v1/chat/completions", key, { method: "POST", body, signal });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (let piece; !(piece = await reader.read()).done; ) {
    const lines = (unfinished + piece.value).split("\n");
    unfinished = lines.pop();
    for (const line of lines.filter((line) => line.startsWith("data: "))) {
      if (line === "data: [DONE]") return;
      const event = JSON.parse(line.slice("data: ".length));
      if (event.error) throw new Error(event.error.message);
      yield event;
    }
  }
  throw new Error("The connection closed before the reply ended.");
}
