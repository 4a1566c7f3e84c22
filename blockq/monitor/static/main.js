// Keeps the page fresh while somebody can see it.

import { json, reason } from "./calls.js";
import { showCharts } from "./charts.js";
import { showDeadLetters } from "./dead.js";
import { showPanels, showVerdict } from "./panels.js";
import "./prompt.js";

const REFRESH_MS = 1000;

async function refresh() {
  let state;
  try {
    state = await json("dashboard/state");
  } catch (error) {
    document.title = "Unreachable · blockq";
    document.body.className = "stale";
    return showVerdict("critical", "Unreachable", `Trying again: ${reason(error)}`);
  }
  document.body.className = "";
  showPanels(state);
  showCharts(state.chart, state.status.time);
  await showDeadLetters(state.status);
}

async function keepFresh(first) {
  try {
    if (first || !document.hidden) await refresh();
  } finally {
    setTimeout(keepFresh, REFRESH_MS);
  }
}

keepFresh(true);
