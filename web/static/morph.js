// Makes an element like another by the fewest changes, so that focus, scrolling and what was typed stay.

const keyOf = (node) => node.getAttribute?.("id") ?? node.getAttribute?.("data-api") ?? null;
const isAlike = (node, other) => node.nodeName === other.nodeName && keyOf(node) === keyOf(other);
/** What a script owns, and what someone is in the middle of. */
const IN_USE = "[data-own], dialog[open], form[aria-busy], form:has([data-refusal])";
/** The reader's doing, or a script's. */
const KEPT = new Set(["open", "style"]);

export function morph(node, fresh) {
  if (node.nodeType !== Node.ELEMENT_NODE) {
    if (node.nodeValue !== fresh.nodeValue) node.nodeValue = fresh.nodeValue;
    return;
  }
  if (node.matches(IN_USE)) return;
  for (const name of new Set([...node.getAttributeNames(), ...fresh.getAttributeNames()])) {
    const value = fresh.getAttribute(name);
    if (KEPT.has(name) || value === node.getAttribute(name)) continue;
    if (value !== null) node.setAttribute(name, value);
    else if (name !== "tabindex") node.removeAttribute(name);
  }
  const wanted = [...fresh.childNodes];
  const spare = [...node.childNodes];
  const twins = wanted.map((child) => {
    const index = spare.findIndex((old) => isAlike(old, child));
    return index < 0 ? undefined : spare.splice(index, 1)[0];
  });
  spare.forEach((old) => old.remove());
  wanted.forEach((child, index) => {
    const [twin, there] = [twins[index], node.childNodes[index] ?? null];
    if (twin) morph(twin, child);
    if (twin !== there) node.insertBefore(twin ?? child, there);
  });
}
