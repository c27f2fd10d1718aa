// The cluster's health in words, and the table of nodes.

/** @import { Ring, ZoneStatus } from "./api.js" */
/** @import { NumberedNode, Severity } from "./view.js" */
import { counted, grid, grouped, html, quiet, show } from "./dom.js";
import { nodeLabel, numberedNodes, severityOf, signed, view } from "./view.js";

/** @type {(ring: Ring) => [Severity, string]} */
function healthOf({ status, shards }) {
  const severities = shards.map((shard) => severityOf(shard.state));
  if (status.healthy) return ["good", "Healthy"];
  if (severities.includes("bad")) return ["bad", "Shards unavailable"];
  const isHurt = severities.includes("warn") || status.nodes.some((node) => !node.up);
  return isHurt ? ["warn", "Degraded"] : ["busy", "Settling"];
}

/** @type {(severity: Severity, text: string) => void} */
export function showHealth(severity, text) {
  show("health", signed(severity, text));
  document.title = `${text} · Kruh`;
}

/** @param {ZoneStatus} zone */
function zoneItem({ zone, nodes, up, needed_by }) {
  const need = needed_by > 0 && quiet(`, needed by ${counted(needed_by, "shard")}`);
  const severity = up === nodes ? "good" : up > 0 ? "warn" : "bad";
  return html("li", {}, `${zone} `, signed(severity, `${up}/${nodes}`), need);
}

/** @param {NumberedNode} node */
function nodeRow(node) {
  const toggle = { "data-select": node.id, "aria-pressed": String(node.id === view.selected) };
  const state = node.leaving ? signed("busy", "leaving") : signed("good", "up");
  return [
    html("button", toggle, nodeLabel(node, node.address)),
    node.up ? state : signed("bad", "down"),
    node.zone ?? "–",
    ...[node.shards, node.keeps, node.records].map((count) => node.up ? grouped(count) : "–"),
    node.release ?? "–",
  ];
}

const NODE_COLUMNS = [
  ...["Node", "State", "Zone"].map((title) => ({ title })),
  ...["Shards", "Keeps", "Records", "Release"].map((title) => ({ title, isNumeric: true })),
];

/** @param {Ring} ring */
export function showStatus(ring) {
  const { cluster, nodes, replicas, copies, zones, problems, work } = ring.status;
  const facts = [
    `${nodes.filter((node) => node.up).length} of ${counted(nodes.length, "node")} up`,
    counted(ring.shards.length, "shard"),
    `${copies} of ${counted(replicas, "replica")}`,
    `cluster ${cluster}`,
  ];
  showHealth(...healthOf(ring));
  show("summary", facts.join(" · "));
  show("zones", ...zones.map(zoneItem));
  show(
    "notices",
    ...problems.map((problem) => html("li", { class: "notice warn" }, problem)),
    ...work.map(({ description }) => html("li", { class: "notice busy" }, description)),
  );
}

export function showNodes() {
  show("nodes", grid("Nodes", NODE_COLUMNS, numberedNodes().map(nodeRow)));
}
