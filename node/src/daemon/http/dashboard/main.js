// Keeps the ring fresh, signs in and out, and connects the controls.

import { Latest, request, session } from "./api.js";
import { byId, failure, field, messageOf, onSubmit, show } from "./dom.js";
import { clearLookup, lookUp, showLocation } from "./lookup.js";
import { clearQuery, listTables, runQuery } from "./query.js";
import { drawRing } from "./ring.js";
import { showHealth, showNodes, showStatus } from "./status.js";
import { view } from "./view.js";

const REFRESH_MS = 1500;
/** An answer that takes longer is still awaited, but the page says that it is behind. */
const LATE_MS = 5000;
const GIVE_UP_MS = 20_000;

const refreshes = new Latest();
let refreshedAt = new Date();

/**
 * Runs `action` later, unless `signal` is aborted by then.
 * @type {(delay: number, signal: AbortSignal, action: () => void) => number}
 */
const after = (delay, signal, action) => setTimeout(() => signal.aborted || action(), delay);

/** @param {string | null} cause */
function markStale(cause) {
  document.body.classList.toggle("stale", cause !== null);
  byId("stale").hidden = cause === null;
  if (cause === null) return;
  const age = view.ring ? `This is the cluster as of ${refreshedAt.toLocaleString()}` : "No data";
  showHealth("bad", view.ring ? "Out of date" : "No answer");
  show("stale", `${age}: ${cause}. Still trying.`);
}

async function refresh() {
  const signal = refreshes.begin();
  if (document.hidden || !byId("sign-in").hidden) return;
  const late = after(LATE_MS, signal, () => markStale("this node is slow to answer"));
  try {
    const limited = AbortSignal.any([signal, AbortSignal.timeout(GIVE_UP_MS)]);
    const ring = await (await request("ring", { signal: limited })).json();
    [view.ring, refreshedAt] = [ring, new Date()];
    markStale(null);
    byId("main").hidden = false;
    showStatus(ring);
    select(view.selected);
    showLocation();
  } catch (error) {
    if (!signal.aborted) markStale(messageOf(error));
  }
  clearTimeout(late);
  after(REFRESH_MS, signal, refresh);
}

/** @param {string | null} selected */
function select(selected) {
  view.selected = selected;
  drawRing();
  showNodes();
}

/** @param {number} step */
function selectNextShard(step) {
  const shards = view.ring?.shards ?? [];
  const at = shards.findIndex((shard) => shard.shard === view.selected);
  select(shards.at((at < 0 ? Math.min(step, 0) : at + step) % shards.length)?.shard ?? null);
}

/**
 * Leaves nothing on the page that the token gave access to.
 * @param {string | null} refusal
 */
function signOut(refusal) {
  show("refusal", refusal !== null && session.hasToken() && failure(refusal));
  session.end();
  refreshes.cancel();
  view.ring = null;
  clearLookup();
  clearQuery();
  select(null);
  markStale(null);
  for (const id of ["health", "summary", "zones", "notices"]) show(id);
  document.title = "Sign in · Kruh";
  byId("main").hidden = byId("sign-out").hidden = true;
  byId("sign-in").hidden = false;
  byId("token").focus();
}

function signIn() {
  session.begin(field("token").value.trim());
  field("token").value = "";
  byId("sign-in").hidden = true;
  byId("sign-out").hidden = false;
  refresh();
}

session.onRefused = signOut;
onSubmit("sign-in", signIn);
onSubmit("lookup", lookUp);
onSubmit("query", runQuery);
byId("sign-out").addEventListener("click", () => signOut(null));
byId("stop").addEventListener("click", () => clearQuery("Stopped."));
byId("tables").addEventListener("click", listTables);
byId("key").addEventListener("input", () => field("key").value || clearLookup());
byId("sql").addEventListener("keydown", (event) => {
  if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) byId("run").click();
});
byId("ring").addEventListener("keydown", ({ key }) => {
  if (key === "ArrowRight") selectNextShard(1);
  if (key === "ArrowLeft") selectNextShard(-1);
  if (key === "Escape") select(null);
});
byId("main").addEventListener("click", ({ target }) => {
  const clicked = /** @type {Element} */ (target).closest("[data-select], #ring");
  const chosen = clicked?.getAttribute("data-select") ?? null;
  if (clicked) select(chosen === view.selected ? null : chosen);
});
document.addEventListener("visibilitychange", refresh);

byId("sign-out").hidden = !session.hasToken();
refresh();
