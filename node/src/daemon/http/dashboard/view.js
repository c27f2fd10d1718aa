// What the page shows, and how it names nodes and states everywhere.

/** @import { KeyLocation, NodeStatus, Ring } from "./api.js" */
import { html } from "./dom.js";

/**
 * `selected` is a node's id or a shard's prefix.
 * @type {{ring: Ring | null, route: KeyLocation | null, selected: string | null}}
 */
export const view = { ring: null, route: null, selected: null };

/** As many as style.css has. */
const COLOURS = 8;

/** @typedef {NodeStatus & {number: number, colour: string}} NumberedNode */

/**
 * Addresses do not fit on the ring, so each node gets a number and a colour.
 * @returns {NumberedNode[]}
 */
export const numberedNodes = () =>
  (view.ring?.status.nodes ?? []).map((node, index) => (
    { ...node, number: index + 1, colour: node.up ? `colour-${index % COLOURS}` : "down" }
  ));

/**
 * A wiped node comes back at its old address, while its former self is still listed as down.
 * @type {<T extends NodeStatus>(nodes: T[], address: string) => T | undefined}
 */
export function nodeAt(nodes, address) {
  const found = nodes.filter((node) => node.address === address);
  return found.find((node) => node.up) ?? found[0];
}

/** @type {(node: NumberedNode | undefined, address: string) => Element} */
export const nodeLabel = (node, address) =>
  html(
    "span",
    { class: "node-label" },
    html("span", { class: `badge ${node?.colour ?? ""}` }, String(node?.number ?? "?")),
    html("span", { class: "address" }, address),
  );

/** @typedef {"good" | "busy" | "warn" | "bad"} Severity */

/** @type {Record<string, Severity>} */
const SEVERITIES = {
  healthy: "good",
  moving: "busy",
  repairing: "busy",
  no_keeper: "bad",
  lost: "bad",
};

/** @param {string} state */
export const severityOf = (state) => SEVERITIES[state] ?? "warn";

/** @param {string} state */
export const inWords = (state) => state.replaceAll("_", " ");

/**
 * The style adds a sign, so that colour is never the only cue.
 * @type {(severity: Severity, text: string) => Element}
 */
export const signed = (severity, text) => html("span", { class: `signed ${severity}` }, text);
