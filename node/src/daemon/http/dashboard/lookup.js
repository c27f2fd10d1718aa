// Finds a key: its route, its replicas and its value.

/** @import { KeyLocation } from "./api.js" */
import { Latest, Refusal, request } from "./api.js";
import { counted, failure, field, grid, html, quiet, shortened, show } from "./dom.js";
import { drawRing } from "./ring.js";
import { nodeAt, nodeLabel, numberedNodes, signed, view } from "./view.js";

const VALUE_CHARACTERS = 10_000;
const BINARY_BYTES = 512;

const lookups = new Latest();
/**
 * What the last lookup has read, or why it could not.
 * @type {Element | null}
 */
let foundValue = null;
/** A lookup is not refreshed as the ring is, so the page says when it was made. */
let lookedUpAt = "";

/** @param {string} address */
const labelFor = (address) => nodeLabel(nodeAt(numberedNodes(), address), address);

/** @param {KeyLocation} route */
function hopList({ start, hops }) {
  const rows = [start, ...hops].map((
    address,
    at,
  ) => [at ? `hop ${at}` : "start", labelFor(address)]);
  return grid("Route", [{ title: "Route" }, { title: "Node" }], rows);
}

/** @param {KeyLocation} route */
function replicaList({ replicas, keeper }) {
  const atKeeper = replicas.find((replica) => replica.node === keeper && replica.up);
  const rows = replicas.map(({ node, up, version }) => {
    const text = version ?? "no value";
    const differs = atKeeper && version !== atKeeper.version;
    const copy = differs ? signed("warn", `${text}, differs`) : text;
    return [labelFor(node), up ? copy : signed("bad", "down"), node === keeper && "keeper"];
  });
  return grid("Replicas", ["Replica", "Version", "Role"].map((title) => ({ title })), rows);
}

/** @type {(bytes: Uint8Array) => string | null} */
function asText(bytes) {
  try {
    const text = new TextDecoder("utf-8", { fatal: true, ignoreBOM: true }).decode(bytes);
    return text.includes("\0") ? null : text;
  } catch {
    return null;
  }
}

/** @param {Response} response */
async function valueBlock(response) {
  const bytes = new Uint8Array(await response.arrayBuffer());
  const [text, expires] = [asText(bytes), response.headers.get("Kruh-Expires")];
  const hex = [...bytes.subarray(0, BINARY_BYTES)].map((byte) =>
    byte.toString(16).padStart(2, "0")
  );
  const facts = [
    `Value at version ${response.headers.get("ETag")?.split('"')[1]}`,
    counted(bytes.length, "byte"),
    text === null && `binary, ${bytes.length > hex.length ? `the first ${hex.length} ` : ""}in hex`,
    expires && `expires ${expires}`,
  ];
  const content = text === null ? hex.join(" ") : shortened(text, VALUE_CHARACTERS);
  const heading = html("p", { class: "quiet" }, facts.filter(Boolean).join(" · "));
  return html("div", { id: "value" }, heading, html("pre", { tabindex: 0 }, content));
}

/** @param {unknown} error */
const missingValue = (error) =>
  error instanceof Refusal && error.status === 404
    ? html("p", { id: "value", class: "quiet" }, "This key has no value.")
    : failure(error);

/** Also called with each new ring, since the nodes' numbers change when one comes or goes. */
export function showLocation() {
  if (!view.route) return;
  const { position, shard, routing } = view.route;
  const facts = `Position ${position.slice(0, 8)}… · shard ${shard} · ${routing} routing`;
  show(
    "location",
    html("p", { class: "quiet" }, `${facts} · as of ${lookedUpAt}`),
    html("div", { class: "pair" }, hopList(view.route), replicaList(view.route)),
    foundValue?.cloneNode(true) ?? html("p", { class: "quiet" }, "Reading the value…"),
  );
}

export function clearLookup() {
  lookups.cancel();
  view.route = foundValue = null;
  show("location");
  drawRing();
}

export async function lookUp() {
  clearLookup();
  lookedUpAt = new Date().toLocaleTimeString();
  const signal = lookups.begin();
  const table = `tables/${encodeURIComponent(field("table").value)}`;
  const key = new URLSearchParams({ key: field("key").value });
  show("location", html("p", {}, quiet("Looking…")));
  const value = request(`${table}/keys?${key}`, { signal }).then(valueBlock).catch(missingValue);
  try {
    view.route = await (await request(`${table}/locate?${key}`, { signal })).json();
  } catch (error) {
    if (!signal.aborted) show("location", failure(error));
    return;
  }
  // The route does not wait for the value, which needs a majority.
  drawRing();
  showLocation();
  const block = await value;
  if (signal.aborted) return;
  foundValue = block;
  showLocation();
}
