// Calls to the gateway. Paths are relative, so that a proxy may put it under any prefix.

export async function call(path, body, signal = AbortSignal.timeout(20_000)) {
  const posting = { method: "POST", headers: { "content-type": "application/json" } };
  // Not the page's own URL as the base: fetch refuses one that holds a key.
  const url = new URL(path, location.origin + location.pathname);
  const response = await fetch(url, { ...(body && posting), body: JSON.stringify(body), signal });
  if (response.ok) return response;
  const reply = await response.json().catch(() => null);
  throw new Error(reply?.error?.message ?? `the gateway answered ${response.status}`);
}

export const json = async (path, body) => (await call(path, body)).json();

export const reason = (error) =>
  error instanceof TypeError || error.name === "TimeoutError" ? "the gateway does not answer" : error.message;

export async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let pending = "";
  for (let read = await reader.read(); !read.done; read = await reader.read()) {
    const lines = (pending + read.value).split("\n");
    pending = lines.pop();
    for (const line of lines) {
      if (line.startsWith("data: {")) yield JSON.parse(line.slice("data: ".length));
    }
  }
}
