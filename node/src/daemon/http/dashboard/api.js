// Requests to this node, and the token for them. The types follow proto/src/report.rs.

/**
 * @typedef {{id: string, address: string, up: boolean, leaving: boolean, zone: string | null,
 *   release: string | null, records: number, shards: number, keeps: number}} NodeStatus
 * @typedef {{zone: string, nodes: number, up: number, needed_by: number}} ZoneStatus
 * @typedef {{cluster: string, healthy: boolean, replicas: number, copies: number,
 *   nodes: NodeStatus[], problems: string[], work: {description: string}[],
 *   zones: ZoneStatus[]}} Status
 * @typedef {{shard: string, start: number, share: number, state: string, keeper: string | null,
 *   members: string[], records: number}} ShardStatus
 * @typedef {{status: Status, shards: ShardStatus[]}} Ring
 * @typedef {{node: string, up: boolean, version: string | null}} ReplicaStatus
 * @typedef {{position: string, shard: string, routing: string, start: string, hops: string[],
 *   keeper: string, replicas: ReplicaStatus[]}} KeyLocation
 * @typedef {{table: string, rows: number, bytes: number}} TableSize
 * @typedef {{plan: string, nodes: number, rounds: number, rows_read: number, bytes: number,
 *   depth?: number, steps?: string[], warnings?: string[]}} Explain
 */

const TOKEN = "kruh-token";

export const session = {
  hasToken: () => sessionStorage.getItem(TOKEN) !== null,
  /** @param {string} token */
  begin: (token) => sessionStorage.setItem(TOKEN, token),
  end: () => sessionStorage.removeItem(TOKEN),
  /** @type {(cause: string) => void} */
  onRefused: () => {},
};

export class Refusal extends Error {
  /** @param {number} status @param {string} message */
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

/** @type {(path: string, options: RequestInit) => Promise<Response>} */
export async function request(path, options) {
  const token = sessionStorage.getItem(TOKEN);
  const headers = new Headers(token ? { Authorization: `Bearer ${token}` } : {});
  const response = await fetch(`v1/${path}`, { ...options, headers, cache: "no-store" })
    .catch((cause) => Promise.reject(new Error("this node does not answer", { cause })));
  if (response.ok) return response;
  // A proxy's errors are not JSON.
  const body = await response.json().catch(() => null);
  const message = body?.error?.message ?? `HTTP status ${response.status}`;
  if (response.status === 401 && token === sessionStorage.getItem(TOKEN)) {
    session.onRefused(message);
  }
  throw new Refusal(response.status, message);
}

/** Requests of which only the latest counts, so that a slow answer never replaces a newer one. */
export class Latest {
  #controller = new AbortController();

  cancel() {
    this.#controller.abort();
  }

  begin() {
    this.cancel();
    this.#controller = new AbortController();
    return this.#controller.signal;
  }
}
