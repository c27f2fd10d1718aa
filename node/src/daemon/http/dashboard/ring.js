// Draws the ring. A position is a share of it from 0 to 1, clockwise from the top.

/** @import { KeyLocation, ShardStatus } from "./api.js" */
/** @import { NumberedNode } from "./view.js" */
import { counted, html, show, svg } from "./dom.js";
import { inWords, nodeAt, numberedNodes, severityOf, view } from "./view.js";

const RADIUS = { nodes: 172, inner: 202, outer: 228, state: 231, key: 250 };
/** The worse a shard's state, the further its mark stands out, which shows even on a thin one. */
const STATE_HEIGHT = { good: 0, busy: 6, warn: 11, bad: 18 };
const MARKER = { numbered: 14, dot: 5 };
/** In a larger ring, only the nodes that matter just now have room for a number. */
const MOST_NUMBERED = 24;
/** With more shards, the gaps would be as wide as the arcs. */
const MOST_SEPARATED = 256;

/** @typedef {[x: number, y: number]} Point */
/** @typedef {NumberedNode & {size: number, point: Point}} PlacedNode */

/** @param {string} hex */
const positionOf = (hex) => parseInt(hex.slice(0, 12), 16) / 16 ** 12;

/** @type {(position: number, radius: number) => Point} */
function pointAt(position, radius) {
  const angle = 2 * Math.PI * position;
  return [radius * Math.sin(angle), -radius * Math.cos(angle)];
}

/** @type {(shard: ShardStatus, inner: number, outer: number) => string} */
function arc({ start, share }, inner, outer) {
  // An arc that ends where it begins is not drawn.
  const [end, isLong] = [start + Math.min(share, 0.9999), Number(share > 0.5)];
  return `M${pointAt(start, outer)}A${outer},${outer} 0 ${isLong} 1 ${pointAt(end, outer)}` +
    `L${pointAt(end, inner)}A${inner},${inner} 0 ${isLong} 0 ${pointAt(start, inner)}Z`;
}

/**
 * Pushes apart markers that would overlap. A line leads from each to its true position.
 * @type {(nodes: NumberedNode[], sizeOf: (node: NumberedNode) => number) => PlacedNode[]}
 */
function placed(nodes, sizeOf) {
  const sorted = nodes.toSorted((a, b) => positionOf(a.id) - positionOf(b.id));
  const positions = sorted.map((node) => positionOf(node.id));
  const widths = sorted.map((node) => 2.8 * sizeOf(node));
  const length = Math.max(2 * Math.PI * RADIUS.nodes, widths.reduce((sum, it) => sum + it, 0));
  for (let pass = 0; pass < 100; pass++) {
    positions.forEach((position, at) => {
      const next = (at + 1) % positions.length;
      const wanted = (widths[at] + widths[next]) / 2 / length;
      const overlap = Math.max(0, wanted - (positions[next] + Number(next === 0) - position));
      positions[at] -= overlap / 2;
      positions[next] += overlap / 2;
    });
  }
  return sorted.map((node, at) => (
    { ...node, size: sizeOf(node), point: pointAt(positions[at], RADIUS.nodes) }
  ));
}

/** @type {(shard: ShardStatus, nodes: Map<string | null, NumberedNode>) => string} */
function describeShard(shard, nodes) {
  const title = `Shard ${shard.shard}: ${inWords(shard.state)}`;
  if (!shard.keeper) return `${title}.`;
  const members = shard.members.map((id) =>
    (nodes.get(id)?.address ?? id.slice(0, 8)) + (id === shard.keeper ? " (keeper)" : "")
  );
  return `${title}, ${counted(shard.records, "record")}, on ${members.join(", ")}.`;
}

/** @param {NumberedNode} node */
const describeNode = (node) =>
  `Node ${node.number}, ${node.address}, at ${node.id.slice(0, 8)}…, ` +
  (node.up ? `holds ${counted(node.shards, "shard")} and keeps ${node.keeps}.` : "is down.");

/** @type {(shard: ShardStatus, nodes: Map<string | null, NumberedNode>) => Element} */
function drawShard(shard, nodes) {
  const severity = severityOf(shard.state);
  const isFaded = view.selected !== null && nodes.has(view.selected) &&
    !shard.members.includes(view.selected);
  const colour = nodes.get(shard.keeper)?.colour ?? "down";
  const stateArc = arc(shard, RADIUS.state, RADIUS.state + STATE_HEIGHT[severity]);
  return svg(
    "g",
    { class: "shard", "data-select": shard.shard },
    svg("title", {}, describeShard(shard, nodes)),
    svg("path", {
      class: `arc ${colour}${isFaded ? " faded" : ""}`,
      d: arc(shard, RADIUS.inner, RADIUS.outer),
    }),
    severity !== "good" && svg("path", { class: `state ${severity}`, d: stateArc }),
  );
}

/** @type {(node: PlacedNode, isRinged: boolean) => Element} */
function drawNode(node, isRinged) {
  const { point: [x, y], size } = node;
  const square = { x: x - size, y: y - size, width: 2 * size, height: 2 * size };
  const foot = pointAt(positionOf(node.id), RADIUS.inner);
  return svg(
    "g",
    { class: `node ${node.colour}`, "data-select": node.id },
    svg("title", {}, describeNode(node)),
    svg("path", { class: "leader", d: `M${foot}L${node.point}` }),
    isRinged && svg("circle", { class: "halo", cx: x, cy: y, r: size + 4 }),
    svg("rect", { class: "marker", ...square, rx: node.up ? size : 0 }),
    size === MARKER.numbered && svg("text", { x, y }, String(node.number)),
  );
}

/**
 * An arrow that bends inwards, deep enough to be seen between neighbours too. One without a label
 * leads to the keeper, and bends less so as not to cover a hop between the same nodes.
 * @type {(from: Point, to: Point, label: string | null) => Element}
 */
function drawArrow(from, to, label) {
  const middle = [(from[0] + to[0]) / 2, (from[1] + to[1]) / 2];
  const scale = 0.15 + (label ? 0 : 80 / (Math.hypot(...middle) || 1));
  const [x, y] = middle.map((coordinate) => coordinate * scale);
  /** @type {(end: Point) => number[]} */
  const besideMarker = ([endX, endY]) => {
    const share = (MARKER.numbered + 7) / Math.hypot(x - endX, y - endY);
    return [endX + (x - endX) * share, endY + (y - endY) * share];
  };
  const [start, end] = [besideMarker(from), besideMarker(to)];
  const [labelX, labelY] = [x, y].map((bend, axis) => (start[axis] + 2 * bend + end[axis]) / 4);
  return svg(
    "g",
    { class: label ? "hop" : "to-keeper" },
    svg("path", { d: `M${start}Q${x},${y} ${end}` }),
    label && svg("text", { x: labelX, y: labelY }, label),
  );
}

/** @type {(route: KeyLocation, nodes: PlacedNode[]) => Element[]} */
function drawRoute(route, nodes) {
  const stops = [route.start, ...route.hops, route.keeper];
  const points = stops.map((address) => nodeAt(nodes, address)?.point);
  const arrows = points.slice(1).flatMap((to, at) => {
    const [from, isHop] = [points[at], at < route.hops.length];
    if (!from || !to || from === to) return [];
    return drawArrow(from, to, isHop ? `hop ${at + 1}` : null);
  });
  const pin = svg("path", {
    class: "key",
    d: `M0,${-RADIUS.inner}V${-RADIUS.key + 8}l7,-8l-7,-8l-7,8l7,8`,
    transform: `rotate(${360 * positionOf(route.position)})`,
  });
  return [...arrows, pin];
}

/** @param {ShardStatus[]} shards */
function showLegend(shards) {
  const entries = [...new Set(shards.map((shard) => shard.state))].sort().map((state) => {
    const count = shards.filter((shard) => shard.state === state).length;
    const swatch = svg("rect", { class: `state ${severityOf(state)}`, width: 18, height: 12 });
    const hasMark = severityOf(state) !== "good";
    const text = `${inWords(state)}: ${counted(count, "shard")}`;
    return html("li", {}, hasMark && svg("svg", { width: 18, height: 12 }, swatch), text);
  });
  const route = view.route ? ["◆ the key", "◎ its replicas", "⇢ its keeper"] : [];
  show("legend", ...entries, ...route.map((text) => html("li", {}, text)));
}

export function drawRing() {
  const { route, selected } = view;
  const [shards, nodes] = [view.ring?.shards ?? [], numberedNodes()];
  const nodesById = new Map(nodes.map((node) => [/** @type {string | null} */ (node.id), node]));
  const chosenNode = nodesById.get(selected);
  const chosenShard = shards.find((shard) => shard.shard === selected);

  const replicas = route?.replicas.map((replica) => nodeAt(nodes, replica.node)?.id) ?? [];
  const stops = route ? [route.start, ...route.hops].map((stop) => nodeAt(nodes, stop)?.id) : [];
  const featured = new Set([...replicas, ...stops, ...(chosenShard?.members ?? []), selected]);
  const markers = placed(
    nodes,
    ({ id }) => nodes.length <= MOST_NUMBERED || featured.has(id) ? MARKER.numbered : MARKER.dot,
  );
  const arcs = shards.map((shard) => drawShard(shard, nodesById));
  const outline = chosenShard && arc(chosenShard, RADIUS.inner, RADIUS.outer);
  show(
    "drawing",
    svg("circle", { class: "track", r: RADIUS.nodes }),
    svg("g", { class: shards.length > MOST_SEPARATED ? "dense" : "separated" }, ...arcs),
    svg("g", {}, ...markers.map((node) => drawNode(node, replicas.includes(node.id)))),
    svg("g", { class: "route" }, ...(route ? drawRoute(route, markers) : [])),
    outline && svg("path", { class: "outline", d: outline }),
  );
  showLegend(shards);
  const hint = "A shard has its keeper's colour. Select a shard or a node for details.";
  const details = chosenShard && describeShard(chosenShard, nodesById);
  show("caption", details ?? (chosenNode ? describeNode(chosenNode) : hint));
}
