// Builds the page from elements and text nodes, so that no data is ever read as markup.

/** @typedef {Node | string | false | null | undefined} Child */
/** @typedef {Record<string, string | number>} Attributes */

/** @type {(parent: Element, attributes: Attributes, children: Child[]) => Element} */
function filled(parent, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) parent.setAttribute(name, String(value));
  for (const child of children) if (child) parent.append(child);
  return parent;
}

/** @type {(tag: string, attributes?: Attributes, ...children: Child[]) => Element} */
export const html = (tag, attributes = {}, ...children) =>
  filled(document.createElement(tag), attributes, children);

/** @type {(tag: string, attributes?: Attributes, ...children: Child[]) => Element} */
export const svg = (tag, attributes = {}, ...children) =>
  filled(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

/** @param {string} id */
export const byId = (id) => /** @type {HTMLElement} */ (document.getElementById(id));

/** @param {string} id */
export const field = (id) => /** @type {HTMLInputElement} */ (byId(id));

/**
 * Gives an element this content by changing only what differs, so that a refresh keeps the focus,
 * selected text, tooltips and scrolling.
 * @param {string} id
 * @param {Child[]} children
 */
export function show(id, ...children) {
  patchChildren(byId(id), filled(html("div"), {}, children));
}

/** @type {(shown: Element, wanted: Element) => void} */
function patchChildren(shown, wanted) {
  const [olds, news] = [[...shown.childNodes], [...wanted.childNodes]];
  for (const extra of olds.slice(news.length)) extra.remove();
  news.forEach((next, index) => {
    const old = olds[index];
    if (!old) return shown.append(next);
    if (old.isEqualNode(next)) return;
    const areAlike = old instanceof Element && next instanceof Element &&
      old.tagName === next.tagName;
    if (!areAlike) return old.replaceWith(next);
    for (const name of old.getAttributeNames()) {
      if (!next.hasAttribute(name)) old.removeAttribute(name);
    }
    for (const { name, value } of next.attributes) old.setAttribute(name, value);
    patchChildren(old, next);
  });
}

/** @typedef {{title: string, isNumeric?: boolean}} Column */

/** @type {(label: string, columns: Column[], rows: Child[][]) => Element} */
export function grid(label, columns, rows) {
  /** @type {(tag: string, cells: Child[]) => Element} */
  const row = (tag, cells) =>
    html("tr", {}, ...cells.map((cell, at) => html(tag, alignments[at], cell)));
  const alignments = columns.map((column) => ({ class: column.isNumeric ? "number" : "text" }));
  const head = html("thead", {}, row("th", columns.map((column) => column.title)));
  const body = html("tbody", {}, ...rows.map((cells) => row("td", cells)));
  const scrolling = { class: "scrolls", tabindex: 0, role: "group", "aria-label": label };
  return html("div", scrolling, html("table", {}, head, body));
}

/** @param {string} text */
export const quiet = (text) => html("span", { class: "quiet" }, text);

/** @param {unknown} error */
export const messageOf = (error) => error instanceof Error ? error.message : String(error);

/** @param {unknown} error */
export const failure = (error) => html("p", { class: "notice bad" }, messageOf(error));

/** @param {number} number */
export const grouped = (number) => number.toLocaleString("en");

/** @type {(number: number, noun: string) => string} */
export const counted = (number, noun) => `${grouped(number)} ${noun}${number === 1 ? "" : "s"}`;

/**
 * Megabytes of text would freeze the page.
 * @type {(text: string, length: number) => Node}
 */
export const shortened = (text, length) =>
  text.length <= length
    ? new Text(text)
    : html("span", {}, text.slice(0, length), quiet(`… and ${grouped(text.length - length)} more`));

/** @type {(id: string, action: () => void) => void} */
export function onSubmit(id, action) {
  byId(id).addEventListener("submit", (event) => {
    event.preventDefault();
    action();
  });
}
