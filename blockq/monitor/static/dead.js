// Dead letters, each with a button that sends it again.

import { json, reason } from "./calls.js";
import { byId, clipped, el, show, table } from "./dom.js";
import { duration, whole } from "./words.js";

const REREAD_SECONDS = 10; // they hold whole prompts, so they are not read at every refresh
let read = { count: -1, time: 0 };

export async function showDeadLetters({ dead_letters: count, time }) {
  if (count === read.count && time - read.time < REREAD_SECONDS) return;
  let letters = [];
  try {
    if (count) letters = await json("dashboard/dead");
  } catch (error) {
    return show("dead", el("p", "empty", `They cannot be read: ${reason(error)}.`));
  }
  read = { count, time };
  const rows = letters.map(({ id, tenant, accepted, prompt }) => [
    clipped(id, "code"),
    clipped(tenant),
    `${duration(Math.max(time - accepted, 1))} ago`,
    clipped(prompt),
    Object.assign(el("button", "", "Retry"), { value: id }),
  ]);
  const parts = [table(["Request", "Tenant", "Accepted", "Prompt", ""], rows, count ? "None of this tenant." : "None.")];
  if (count > rows.length) {
    parts.push(el("p", "muted", `${whole(count - rows.length)} more: see `, el("code", "", "blockq dead list")));
  }
  show("dead", ...parts);
}

byId("dead").onclick = async ({ target }) => {
  if (!target.matches("button")) return;
  target.disabled = true;
  try {
    const { retried } = await json("dashboard/retry", { id: target.value });
    show("retried", retried ? "Sent again." : "Not sent: it is gone, or its id is in use again.");
  } catch (error) {
    show("retried", `Not sent: ${reason(error)}.`);
  }
  target.disabled = false;
};
