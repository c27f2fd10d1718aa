// The query box.

/** @import { Explain, TableSize } from "./api.js" */
import { Latest, request } from "./api.js";
import { counted, failure, field, grid, grouped, html, quiet, shortened, show } from "./dom.js";

const MOST_ROWS = 500;
const MOST_CHARACTERS = 20_000_000;
const CELL_CHARACTERS = 500;

const queries = new Latest();

/**
 * Each column's value, still as JSON.
 * @typedef {Map<string, string>} Row
 */

/** @param {Response} response */
async function* linesOf(response) {
  const reader = response.body?.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  while (reader) {
    // An answer that breaks off lacks its last line, which is how that is noticed.
    const chunk = await reader.read().catch(() => null);
    if (!chunk || chunk.done) return;
    const lines = chunk.value.split("\n");
    lines[0] = unfinished + lines[0];
    unfinished = lines.pop() ?? "";
    yield* lines;
  }
}

/**
 * `JSON.parse` would round large integers, and move columns with numeric names to the front.
 * @type {(line: string) => Row}
 */
function parseRow(line) {
  // With the escapes masked, every quote that is left begins or ends a string.
  const masked = line.replace(/\\./g, "__");
  /** @type {Row} */
  const row = new Map();
  let [depth, nameStart, valueStart] = [0, 1, 1];
  for (const { 0: token, index } of masked.matchAll(/"[^"]*"|[[\]{},:]/g)) {
    if (depth === 1 && token === ":") valueStart = index + 1;
    if (depth === 1 && (token === "," || token === "}")) {
      row.set(JSON.parse(line.slice(nameStart, valueStart - 1)), line.slice(valueStart, index));
      nameStart = index + 1;
    }
    if (token === "[" || token === "{") depth += 1;
    if (token === "]" || token === "}") depth -= 1;
  }
  return row;
}

/** @param {string} [json] */
function cell(json) {
  if (json === undefined) return null;
  if (json === "null") return html("i", { class: "quiet" }, "null");
  return shortened(json.startsWith('"') ? JSON.parse(json) : json, CELL_CHARACTERS);
}

/** @param {Row[]} rows */
function resultGrid(rows) {
  // Rows can differ: bytes that are not UTF-8 come under another name.
  const names = [...new Set(rows.flatMap((row) => [...row.keys()]))];
  const columns = names.map((title) => (
    { title, isNumeric: !rows.some((row) => /^["[{]/.test(row.get(title) ?? "")) }
  ));
  return grid("Results", columns, rows.map((row) => names.map((name) => cell(row.get(name)))));
}

/** @param {Explain} explain */
function showPlan({ plan, steps = [], warnings = [], nodes, rounds, rows_read, bytes, depth }) {
  const costs = [
    counted(nodes, "node"),
    counted(rounds, "round"),
    `${counted(rows_read, "row")} read`,
    counted(bytes, "byte"),
    depth !== undefined && `depth ${grouped(depth)}`,
  ];
  show(
    "plan",
    html("h3", {}, `Plan: ${plan}`),
    html("ol", {}, ...steps.map((step) => html("li", {}, step))),
    html("p", { class: "quiet" }, costs.filter(Boolean).join(" · ")),
    ...warnings.map((warning) => html("p", { class: "notice warn" }, warning)),
  );
}

/**
 * Adds the answer to `rows`, which keeps what came before a failure. Returns the outcome in words.
 * @type {(rows: Row[], signal: AbortSignal) => Promise<string>}
 */
async function readAnswer(rows, signal) {
  const [began, body] = [performance.now(), field("sql").value];
  const response = await request("query?explain=true", { method: "POST", body, signal });
  // A row can look like a plan or an error, so only the last line is taken for one.
  let [characters, last] = [0, ""];
  for await (const line of linesOf(response)) {
    if (last && (rows.length === MOST_ROWS || characters > MOST_CHARACTERS)) {
      return `Stopped after the first ${counted(rows.length, "row")}. ` +
        "A shorter answer comes with its plan, and kruh query gives all rows.";
    }
    if (last) rows.push(parseRow(last));
    characters += last.length;
    last = line;
  }
  if (last.startsWith('{"error":{')) throw new Error(JSON.parse(last).error.message);
  if (!last.startsWith('{"explain":{')) {
    if (last) rows.push(parseRow(last));
    throw new Error("the answer broke off");
  }
  showPlan(JSON.parse(last).explain);
  return `${counted(rows.length, "row")} in ${grouped(Math.round(performance.now() - began))} ms`;
}

/** @type {typeof readAnswer} */
async function readTables(rows, signal) {
  /** @type {TableSize[]} */
  const tables = await (await request("tables", { signal })).json();
  for (const table of tables) rows.push(parseRow(JSON.stringify(table)));
  return counted(tables.length, "table");
}

/** @param {string} [outcome] */
export function clearQuery(outcome) {
  queries.cancel();
  field("stop").disabled = true;
  show("outcome", outcome ? html("p", {}, quiet(outcome)) : null);
  show("rows");
  show("plan");
}

/** @param {typeof readAnswer} read */
async function fillResults(read) {
  clearQuery("Running…");
  field("stop").disabled = false;
  /** @type {Row[]} */
  const rows = [];
  const signal = queries.begin();
  const outcome = await read(rows, signal).then((text) => html("p", {}, quiet(text)), failure);
  if (signal.aborted) return;
  // Hanging up ends the work on rows that will not be shown.
  queries.cancel();
  field("stop").disabled = true;
  show("outcome", outcome);
  show("rows", rows.length > 0 && resultGrid(rows));
}

export const runQuery = () => fillResults(readAnswer);
export const listTables = () => fillResults(readTables);
