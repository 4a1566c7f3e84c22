// Calls to the gateway. Paths are relative, so that a proxy may put it under any prefix.

export async function call(path, body, signal = AbortSignal.timeout(20_000)) {
  const posting = { method: "POST", headers: { "content-type": "application/json" } };
  // Not the page's own URL as the base: fetch refuses one that holds a key.
  const url = new URL(path, location.origin + location.pathname);
  const response = await fetch(url, { ...(body && posting), body: JSON.stringify(body), signal });
  if (response.ok) return response;
  if (response.status === 401) throw new Error("The login was refused: reload the page, and give an API key as the password.");
  const reply = await response.json().catch(() => null);
  throw new Error(reply?.error?.message ?? `The gateway answered ${response.status}: see its log, and that of any proxy.`);
}

export const json = async (path, body) => (await call(path, body)).json();

export const SILENT = "The gateway or its Redis is slow to answer, so it is busy, frozen or cut off. If this lasts, resume or restart `blockq up`, or `blockq serve` and Redis.";
const GONE = "The gateway cannot be reached: start `blockq up` or `blockq serve`.";

export const isLate = (error) => error.name === "TimeoutError";
export const isGone = (error) => error instanceof TypeError; // how fetch says that no connection was made

export function reason(error) {
  if (isLate(error)) return SILENT;
  return isGone(error) ? GONE : error.message;
}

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
