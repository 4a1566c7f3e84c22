// The box to try a prompt. It calls the API as any client does.

import { call, events, isGone, reason } from "./calls.js";
import { byId, isSecondClick, prose, show } from "./dom.js";
import { counted, milliseconds } from "./words.js";

const SILENCE_MS = 2000;

let running = null;
let heardAt = 0; // of the running prompt

function note(text, tone = "") {
  byId("timing").className = tone;
  show("timing", ...prose(text));
}

// A request outlasts an outage, so its call gets no error. Only the status can say why it waits.
export function followProblems(problems) {
  const silence = performance.now() - heardAt;
  if (!running || silence < SILENCE_MS) return;
  const causes = problems.filter((problem) => problem.severity === "critical").map((problem) => problem.message);
  note([`Waiting for ${milliseconds(silence)}.`, ...causes].join(" "), causes.length ? "critical" : "");
}

function hear() {
  heardAt = performance.now();
  note("Running…");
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
    hear();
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
  hear();
  try {
    await ask(byId("prompt").value, byId("chat").checked, running.signal);
  } catch (error) {
    if (running.signal.aborted) note("Stopped.");
    else note(`Failed: ${isGone(error) ? "the gateway could not be reached" : reason(error)}`, "critical");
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
