// The list of jobs, each with its progress, its first failures and its controls.

import { json, reason } from "./calls.js";
import { byId, el, isSecondClick, measured, notify, prose, show, table, wrapped } from "./dom.js";
import { counted, duration, moment, whole } from "./words.js";

const PRIORITIES = ["interactive", "normal", "bulk"];
const SHOWN_FAILURES = 3;
const CONFIRMATIONS = { pause: "Paused", resume: "Resumed", cancel: "Cancelled", priority: "Changed the priority of" };

const isOpen = (job) => job.state === "running" || job.state === "paused";

export function showJobs({ jobs, unfinished_jobs: unfinished }) {
  const rows = jobs.map((job) => [
    el("span", "", wrapped(job.name, "code"), el("small", "", job.kind)),
    wrapped(job.tenant),
    el("span", `tag ${tone(job)}`, job.state),
    measured(`${whole(job.done)} / ${whole(job.rows)}`, [job.done / (job.rows || 1), tone(job)], [job.failed / (job.rows || 1), "critical"]),
    whole(job.failed),
    timeLeft(job),
    isOpen(job) ? controls(job) : "",
    ...notes(job),
  ]);
  const unlisted = unfinished - jobs.filter((job) => job.ended_at === null).length;
  show(
    "jobs",
    table(["Job", "Tenant", "State", "Answered", "Failed", "Time left", ""], rows, "None yet. Runs, tables and batches appear here."),
    ...(unlisted > 0 ? [el("p", "muted", ...prose(`and ${counted(unlisted, "more unfinished job")}: see \`blockq job list\``))] : []),
  );
}

function tone({ state, failed }) {
  return { running: "blue", paused: "warning", done: failed ? "warning" : "ok", failed: "critical", cancelled: "cancelled" }[state];
}

function timeLeft(job) {
  const left = duration(isOpen(job) ? job.seconds_left && Math.max(job.seconds_left, 1) : null);
  if (job.deadline === null) return left;
  const late = job.meets_deadline === false;
  return el("span", "", left, el("small", late ? "critical due" : "due", `${late ? "misses" : "due"} ${moment(job.deadline)}`));
}

function controls(job) {
  const control = (node, action) => {
    Object.assign(node.dataset, { action, id: job.id, name: job.name });
    return node;
  };
  const button = (action, text) => control(Object.assign(el("button", "", text), { value: `${job.id} ${action}` }), action);
  const options = PRIORITIES.map((name) => new Option(name, name, name === job.priority, name === job.priority));
  const priority = control(Object.assign(el("select", "", ...options), { ariaLabel: `Priority of ${job.name}` }), "priority");
  const first = job.state === "paused" ? button("resume", "Resume") : button("pause", "Pause");
  return el("span", "controls", priority, first, button("cancel", "Cancel"));
}

function notes({ why, steps, failures }) {
  const line = (className, text) => el("span", className, el("bdi", "wrapped", ...prose(text)));
  const step = ({ column, done, failed, skipped }) =>
    [`${column}: ${whole(done)} answered`, failed && `${whole(failed)} failed`, skipped && `${whole(skipped)} skipped`].filter(Boolean).join(", ");
  const lines = [
    ...(why ? [line("", why)] : []),
    ...(steps.length > 1 ? [el("span", "muted", wrapped(steps.map(step).join(" · ")))] : []),
    ...failures.slice(0, SHOWN_FAILURES).map(({ row, error }) => line("failure", row ? `${row}: ${error}` : error)),
  ];
  return lines.length ? [el("span", "", ...lines)] : [];
}

async function steer({ action, id, name }, priority) {
  try {
    await json("dashboard/job", { id, action, priority });
    notify("steered", `${CONFIRMATIONS[action]} '${name}'.`);
    return true;
  } catch (error) {
    notify("steered", `Not done. ${reason(error)}`);
    return false;
  }
}

byId("jobs").onclick = (event) => {
  const { dataset } = event.target;
  if (!event.target.matches("button") || isSecondClick(event)) return;
  if (dataset.action !== "cancel" || confirm(`Cancel ${dataset.name}? Its finished rows are kept.`)) steer(dataset);
};

byId("jobs").onchange = async ({ target: choice }) => {
  if (!(await steer(choice.dataset, choice.value))) choice.value = choice.querySelector("[selected]").value;
};
