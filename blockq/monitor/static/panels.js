// Every panel that only shows the state.

import { byId, clipped, el, meter, show, svg, table } from "./dom.js";
import { counted, duration, figure, milliseconds, percent, whole } from "./words.js";

const HEALTH = { ok: "Healthy", warning: "Needs attention", critical: "Not healthy" };
const SHOWN_TENANTS = 4; // of each priority

export function showVerdict(tone, word, summary, problems = []) {
  const withCode = (text) => text.split("`").map((part, index) => (index % 2 ? el("code", "", part) : part));
  byId("verdict").className = tone;
  show("health", word);
  show("summary", summary);
  show("problems", ...problems.map((problem) => el("li", problem.severity, ...withCode(problem.message))));
}

export function showPanels({ status, blocks, batches }) {
  document.title = `${HEALTH[status.health]} · ${status.queue} · blockq`;
  show("identity", `queue ${status.queue}${status.model ? ` · ${status.model}` : ""}`);
  showVerdict(status.health, HEALTH[status.health], status.summary, status.problems);
  show("pipeline", ...stages(status));
  show("figures", ...figures(status));
  show("blocks", blocks.length ? el("ol", "", ...blockTiles(blocks)) : el("p", "empty", "No block yet."));
  show("tenants", el("ul", "", ...tenants(status.backlog)));
  show("workers", workerTable(status.workers));
  show("batches", batchTable(batches));
}

function stages({ backlog, totals, workers, aggregators }) {
  const stage = (name, count, note, broken) =>
    el("li", broken ? "card critical" : "card", el("h2", "", name), el("strong", "", whole(count)), el("p", "muted", note));
  const unsent = backlog.unsent_batch_rows ? ` · ${whole(backlog.unsent_batch_rows)} batch rows to come` : "";
  const running = workers.reduce((sum, worker) => sum + worker.running, 0);
  const others = ["error", "cancelled", "expired"].map((name) => `${whole(totals[name])}\u00a0${name.replace("error", "failed")}`);
  return [
    stage("Inbox", backlog.by_stage.inbox, counted(aggregators.length, "aggregator") + unsent, !aggregators.length),
    stage("In blocks", backlog.by_stage.blocks, `${counted(backlog.waiting_blocks, "block")} waiting`),
    stage("With workers", backlog.by_stage.workers, `${counted(workers.length, "worker")} · ${whole(running)} running`, !workers.length),
    stage("Done", totals.done, others.join(" · ")),
  ];
}

function figures(status) {
  const tail = ({ p95, p99 }) => (p95 === null ? "none lately" : `p95 ${milliseconds(p95)} · p99 ${milliseconds(p99)}`);
  const { first_token_ms: first, total_ms: total } = status.latency;
  return [
    ["Time to drain", duration(status.drain_seconds || null), "at this rate"],
    ["Oldest wait", duration(status.backlog.oldest_wait_seconds), "still unfinished"],
    ["Requests a second", figure(status.requests_per_second), "in the last minute"],
    ["Tokens a second", figure(status.tokens_per_second), `and ${figure(status.prompt_tokens_per_second)} of prompts`],
    ["First token, p50", milliseconds(first.p50), tail(first)],
    ["Total, p50", milliseconds(total.p50), tail(total)],
    ["Prefix hit rate", percent(status.prefix_hit_rate), "of prompt tokens"],
    ["Block fill", percent(status.block_fill), "of their room"],
  ].map(([name, value, note]) =>
    el("div", "", el("dt", "", name), el("dd", "", el("strong", "", value), el("small", "", note))));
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
      ...lanes.map((lane) => row(clipped(lane.tenant), lane.requests)),
      ...(lanes.length && rest ? [row(el("small", "", "others"), rest)] : []),
    ];
  });
}

const measured = (text, ...parts) => el("span", "measured", meter(...parts), text);

function workerTable(workers) {
  const rows = workers.map((worker) => [
    clipped(`${worker.host}:${worker.pid}`),
    Object.assign(clipped(worker.model.split("/").at(-1)), { title: worker.model }),
    Object.assign(clipped(`${worker.device} · ${worker.dtype}`), { title: `${worker.batching} batching, ${worker.path}` }),
    whole(worker.running),
    whole(worker.waiting),
    measured(percent(worker.kv_used), [worker.kv_used, worker.kv_used > 0.9 ? "warning" : "teal"]),
  ]);
  return table(["Worker", "Model", "Device", "Batch", "Waiting", "KV use"], rows, "No worker is running.");
}

function batchTable(batches) {
  const rows = batches.map(({ id, tenant, status, total, completed, failed }) => [
    clipped(id, "code"),
    clipped(tenant),
    el("span", `tag ${status}`, status.replace("_", " ")),
    whole(failed),
    measured(`${whole(completed + failed)} / ${whole(total)}`,
      [completed / (total || 1), status === "completed" ? "ok" : "blue"], [failed / (total || 1), "failed"]),
  ]);
  return table(["Batch", "Tenant", "Status", "Failed", "Progress"], rows, "None yet. Batches made through /v1/batches appear here.");
}
