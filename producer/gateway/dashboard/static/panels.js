// Every panel that only shows the state.

import { byId, el, measured, meter, prose, show, svg, table, wrapped } from "./dom.js";
import { counted, duration, figure, milliseconds, percent, whole } from "./words.js";

const HEALTH = { ok: "Healthy", warning: "Needs attention", critical: "Not healthy" };
const SHOWN_TENANTS = 4; // of each priority

export function showVerdict(tone, word, summary, problems = []) {
  byId("verdict").className = tone;
  show("health", word);
  show("summary", ...prose(summary));
  show("problems", ...problems.map((problem) => el("li", problem.severity, ...prose(problem.message))));
}

export function showPanels({ status, blocks }) {
  document.title = `${HEALTH[status.health]} · ${status.queue} · blockq`;
  const served = status.models.length > 1 ? counted(status.models.length, "model") : status.model;
  show("identity", `queue ${status.queue}${served ? ` · ${served}` : ""}`);
  showModels(status.models);
  showVerdict(status.health, HEALTH[status.health], status.summary, status.problems);
  show("pipeline", ...stages(status));
  show("figures", ...figures(status));
  show("percentiles", latencyTable(status.latency_by_priority));
  show("blocks", blocks.length ? el("ol", "", ...blockTiles(blocks)) : el("p", "empty", "No block yet."));
  show("tenants", el("ul", "", ...tenants(status.backlog)));
  show("workers", workerTable(status));
}

function showModels(models) {
  const rows = models.map((model) => [
    wrapped(model.model),
    model.kinds.join(", ") || "not loaded yet",
    whole(model.workers),
    whole(model.backlog),
    figure(model.requests_per_second),
    whole(model.totals.done),
    duration(model.drain_seconds || null),
  ]);
  byId("models-card").hidden = models.length < 2;
  show("models", table(["Model", "Can", "Workers", "Backlog", "Requests a second", "Done", "Time to drain"], rows, ""));

  // The list is made afresh only when it changes, so that a choice stays.
  const choice = byId("model");
  const offered = models.filter((model) => model.kinds.includes("generate")).map((model) => model.model);
  if (JSON.stringify(offered) === JSON.stringify([...choice.options].map((option) => option.value))) return;
  choice.replaceChildren(...offered.map((name) => new Option(name, name)));
  choice.hidden = offered.length < 2;
}

function stages({ backlog, totals, workers, loading_workers, aggregators }) {
  const stage = (name, count, note, broken) =>
    el("li", broken ? "card critical" : "card", el("h2", "", name), el("strong", "", whole(count)), el("p", "muted", note));
  const unsent = backlog.unsent_rows ? ` · ${counted(backlog.unsent_rows, "row")} not yet sent` : "";
  const running = workers.reduce((sum, worker) => sum + worker.running, 0);
  const loading = loading_workers.length ? ` · ${whole(loading_workers.length)} loading` : "";
  const others = ["error", "cancelled", "expired"].map((name) => `${whole(totals[name])}\u00a0${name.replace("error", "failed")}`);
  return [
    stage("Inbox", backlog.by_stage.inbox, counted(aggregators.length, "aggregator") + unsent, !aggregators.length),
    stage("In blocks", backlog.by_stage.blocks, `${counted(backlog.waiting_blocks, "block")} waiting`),
    stage("With workers", backlog.by_stage.workers, `${counted(workers.length, "worker")} · ${whole(running)} running${loading}`, !workers.length && !loading),
    stage("Done", totals.done, others.join(" · ")),
  ];
}

function figures(status) {
  return [
    ["Time to drain", duration(status.drain_seconds || null), "at this rate"],
    ["Oldest wait", duration(status.backlog.oldest_wait_seconds), "still unfinished"],
    ["Requests a second", figure(status.requests_per_second), `in the last ${duration(Math.max(status.window_seconds, 1))}`],
    ["Tokens a second", figure(status.tokens_per_second), `and ${figure(status.prompt_tokens_per_second)} of prompts`],
    ["Prefix hit rate", percent(status.prefix_hit_rate), "of prompt tokens"],
    ["Block fill", percent(status.block_fill), "of their room"],
  ].map(([name, value, note]) =>
    el("div", "", el("dt", "", name), el("dd", "", el("strong", "", value), el("small", "", note))));
}

function latencyTable(byPriority) {
  const spread = ({ p50, p95, p99 }) => [p50, p95, p99].map(milliseconds).join(" · ");
  const rows = Object.entries(byPriority)
    .filter(([, latency]) => latency.total_ms.p50 !== null)
    .map(([priority, { queue_ms, first_token_ms, total_ms }]) =>
      [el("span", `dot ${priority}`, priority), ...[queue_ms, first_token_ms, total_ms].map(spread)]);
  return table(["Priority", "In the queue", "First token", "Total"], rows, "No request has finished in the last minute.");
}

function blockTiles(blocks) {
  const longest = Math.max(1, ...blocks.flatMap((block) => block.lengths));
  return blocks.map(({ priority, tenant, requests, slots, lengths }) => {
    const bars = Array.from({ length: slots }, (_, slot) => {
      const height = Math.max((100 * (lengths[slot] ?? 0)) / longest, 5);
      const kind = slot < lengths.length ? "prompt" : "vacant";
      return svg("rect", { class: kind, x: slot + 0.12, width: 0.76, y: 100 - height, height });
    });
    const [least, most] = [Math.min(...lengths), Math.max(...lengths)];
    const range = least === most ? `${most}` : `${least}–${most}`;
    const drawing = svg("svg", { viewBox: `0 0 ${slots} 100`, preserveAspectRatio: "none" }, ...bars);
    const tile = el("li", priority, drawing, el("small", "", el("span", "", range), el("span", "", `×${requests}`)));
    tile.title = `${counted(requests, `${priority} request`)} of ${tenant}, with ${range} prompt tokens`;
    return tile;
  });
}

function tenants(backlog) {
  return Object.entries(backlog.by_priority).flatMap(([priority, count]) => {
    const oldest = backlog.oldest_wait_by_priority[priority];
    const wait = el("small", "", oldest ? `oldest ${duration(oldest)}` : "");
    const row = (name, requests) =>
      el("li", priority, name, meter([requests / backlog.total, ""]), el("span", "", whole(requests)));
    const lanes = backlog.by_tenant.filter((lane) => lane.priority === priority).slice(0, SHOWN_TENANTS);
    const rest = lanes.reduce((left, lane) => left - lane.requests, count);
    return [
      el("li", `heading ${priority}`, el("span", "dot", priority), wait, el("span", "", whole(count))),
      ...lanes.map((lane) => row(wrapped(lane.tenant), lane.requests)),
      ...(lanes.length && rest ? [row(el("small", "", "others"), rest)] : []),
    ];
  });
}

function workerTable({ workers, loading_workers }) {
  const rows = workers.map((worker) => [
    wrapped(`${worker.host}:${worker.pid}`),
    wrapped(worker.model),
    Object.assign(wrapped(`${worker.device} · ${worker.dtype}`), { title: `${worker.batching} batching, ${worker.path}` }),
    whole(worker.running),
    whole(worker.waiting),
    measured(percent(worker.kv_used), [worker.kv_used, worker.kv_used > 0.9 ? "warning" : "teal"]),
  ]);
  const loading = loading_workers.map(({ host, pid, model, seconds }) =>
    [wrapped(`${host}:${pid}`), wrapped(model), `loading for ${duration(seconds)}`, "-", "-", "-"]);
  return table(["Worker", "Model", "Device", "Batch", "Waiting", "KV use"], [...rows, ...loading], "No worker is running.");
}
