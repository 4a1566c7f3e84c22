// The box to try a prompt. It calls the API as any client does.

import { call, events, reason } from "./calls.js";
import { byId, isSecondClick, show } from "./dom.js";
import { counted, milliseconds } from "./words.js";

let running = null;

function note(text, tone = "") {
  byId("timing").className = tone;
  show("timing", text);
}

// One button is both Send and Stop, so it keeps the focus.
function setRunning(controller) {
  running = controller;
  byId("send").className = controller ? "" : "primary";
  show("send", controller ? "Stop" : "Send");
}

// The box follows the text, unless its reader has scrolled up.
function append(text) {
  const box = byId("answer");
  const atEnd = box.scrollHeight - box.scrollTop - box.clientHeight < 8;
  box.append(text);
  if (atEnd) box.scrollTop = box.scrollHeight;
}

async function ask(prompt, chat, signal) {
  const body = { max_tokens: byId("max-tokens").valueAsNumber, stream: true, stream_options: { include_usage: true } };
  if (!byId("model").hidden) body.model = byId("model").value;
  const [path, input] = chat
    ? ["v1/chat/completions", { messages: [{ role: "user", content: prompt }] }]
    : ["v1/completions", { prompt }];
  const started = performance.now();
  let first, usage;
  for await (const event of events(await call(path, { ...body, ...input }, signal))) {
    if (event.error) throw new Error(event.error.message);
    first ??= performance.now() - started;
    usage = event.usage;
    for (const choice of event.choices) append(choice.delta?.content ?? choice.text ?? "");
  }
  if (!usage) throw new Error("the answer was cut off");
  const total = milliseconds(performance.now() - started);
  note(`${counted(usage.completion_tokens, "token")} in ${total}, the first after ${milliseconds(first)}`);
}

byId("try").onsubmit = async (event) => {
  event.preventDefault();
  if (running) return;
  setRunning(new AbortController());
  show("answer");
  note("Running…");
  try {
    await ask(byId("prompt").value, byId("chat").checked, running.signal);
  } catch (error) {
    if (running.signal.aborted) note("Stopped.");
    else note(`Failed: ${reason(error)}`, "critical");
  }
  setRunning(null);
};

byId("send").onclick = (event) => {
  if (running || isSecondClick(event)) event.preventDefault();
  if (!isSecondClick(event)) running?.abort();
};
byId("send").onkeydown = (event) => {
  if (event.repeat && event.key === "Enter") event.preventDefault();
};
// Enter in a field clicks the form's button, and must not stop the answer.
byId("try").onkeydown = (event) => {
  if (running && event.key === "Enter" && event.target.matches("input")) event.preventDefault();
};
byId("prompt").onkeydown = (event) => {
  if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) byId("try").requestSubmit();
};
