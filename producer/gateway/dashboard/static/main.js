// Keeps the page fresh while somebody can see it.

import { SILENT, json, reason } from "./calls.js";
import { showCharts } from "./charts.js";
import { showDeadLetters } from "./dead.js";
import { showPanels, showVerdict } from "./panels.js";
import "./prompt.js";

const REFRESH_MS = 1000;
const LATE_MS = 3000; // a frozen server gives no error, and old figures must not pass for new

function showOutage(words) {
  document.title = "Unreachable · blockq";
  document.body.className = "stale";
  showVerdict("critical", "Unreachable", "The figures below are old. Trying again.", [{ severity: "critical", message: words }]);
}

async function refresh() {
  // An outage that the gateway has explained keeps its words while the next answer is awaited.
  const late = document.body.className ? null : setTimeout(showOutage, LATE_MS, SILENT);
  let state;
  try {
    state = await json("dashboard/state");
  } catch (error) {
    return showOutage(reason(error));
  } finally {
    clearTimeout(late);
  }
  document.body.className = "";
  showPanels(state);
  showCharts(state.chart, state.status.time);
  showDeadLetters(state.status);
}

async function keepFresh(first) {
  try {
    if (first || !document.hidden) await refresh();
  } finally {
    setTimeout(keepFresh, REFRESH_MS);
  }
}

keepFresh(true);
