// Dead letters, each with a button that sends it again.

import { json, reason } from "./calls.js";
import { byId, el, isSecondClick, notify, prose, show, table, wrapped } from "./dom.js";
import { duration, whole } from "./words.js";

const REREAD_SECONDS = 10; // they hold whole prompts, so they are not read at every refresh
const STILL_MS = 2000; // after a click, no other row moves under the pointer for this long

let read = { count: -1, time: 0 };
let reading = false, stillUntil = 0;
const clicked = new Set(); // the ids in the list that are on their way, or have been sent

export async function showDeadLetters({ dead_letters: count, time }) {
  const current = count === read.count && time - read.time < REREAD_SECONDS && !clicked.size;
  if (reading || current || performance.now() < stillUntil) return;
  reading = true;
  try {
    const letters = count ? await json("dashboard/dead") : [];
    if (performance.now() < stillUntil) return;
    read = { count, time };
    clicked.clear();
    show("dead", ...list(letters, count, time));
  } catch (error) {
    show("dead", el("p", "empty", ...prose(`They cannot be read. ${reason(error)}`)));
    read.count = -1;
  } finally {
    reading = false;
  }
}

function list(letters, count, time) {
  const rows = letters.map(({ id, tenant, accepted, prompt }) => [
    wrapped(id, "code"),
    wrapped(tenant),
    `${duration(Math.max(time - accepted, 1))} ago`,
    wrapped(prompt),
    Object.assign(el("button", "", "Retry"), { value: id }),
  ]);
  const parts = [table(["Request", "Tenant", "Accepted", "Prompt", ""], rows, "None.")];
  if (count > rows.length) {
    parts.push(el("p", "muted", `${whole(count - rows.length)} more: see `, el("code", "", "blockq dead list")));
  }
  return parts;
}

byId("dead").onclick = async (event) => {
  const button = event.target, id = button.value;
  if (!button.matches("button") || isSecondClick(event) || clicked.has(id)) return;
  clicked.add(id);
  stillUntil = Infinity;
  button.ariaDisabled = "true"; // with `disabled`, it would lose the focus
  try {
    const { retried } = await json("dashboard/retry", { id });
    notify("retried", retried ? "Sent again." : "Not sent: it is gone, or its id is in use again.");
  } catch (error) {
    notify("retried", `Not sent. ${reason(error)}`);
  }
  stillUntil = performance.now() + STILL_MS;
};
