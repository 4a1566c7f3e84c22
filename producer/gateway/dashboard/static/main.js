// Keeps the page fresh while somebody can see it.

import { SILENT, isGone, isLate, json, reason } from "./calls.js";
import { showCharts } from "./charts.js";
import { showDeadLetters } from "./dead.js";
import { showJobs } from "./jobs.js";
import { showPanels, showVerdict } from "./panels.js";
import { followProblems } from "./prompt.js";

const REFRESH_MS = 1000;
const LATE_MS = 3000; // a frozen server gives no error, and old figures must not pass for new

function showOutage(severity, word, message) {
  const problems = [{ severity, message }];
  document.title = `${word} · blockq`;
  document.body.className = "stale";
  showVerdict(severity, word, "The figures below are old. Trying again.", problems);
  followProblems(problems);
}

const showLate = () => showOutage("warning", "Waiting", SILENT);

async function refresh() {
  // An outage that the gateway has explained keeps its words while the next answer is awaited.
  const late = document.body.className ? null : setTimeout(showLate, LATE_MS);
  let state;
  try {
    state = await json("dashboard/state");
  } catch (error) {
    if (isLate(error)) return showLate();
    return showOutage("critical", isGone(error) ? "Unreachable" : "Not healthy", reason(error));
  } finally {
    clearTimeout(late);
  }
  document.body.className = "";
  showPanels(state);
  showJobs(state.status);
  showCharts(state.chart, state.status.time);
  showDeadLetters(state.status);
  followProblems(state.status.problems);
}

async function keepFresh(first) {
  try {
    if (first || !document.hidden) await refresh();
  } finally {
    setTimeout(keepFresh, REFRESH_MS);
  }
}

keepFresh(true);
