// Names and messages come from users, so they enter the page only as text nodes and attribute values.

const SVG = new Set(["svg", "path", "rect", "title"]);

// el("a#id.class", { href }, ...children). Children may be nested lists, and falsy ones are left out.
export function el(selector, ...rest) {
  const [tagAndId, ...classes] = selector.split(".");
  const [tag, id] = tagAndId.split("#");
  const element = SVG.has(tag)
    ? document.createElementNS("http://www.w3.org/2000/svg", tag)
    : document.createElement(tag);
  if (id) element.id = id;
  if (classes.length) element.classList.add(...classes);
  const { style, ...attributes } = rest[0]?.constructor === Object ? rest.shift() : {};
  Object.assign(element.style, style);
  for (const [name, value] of Object.entries(attributes)) if (value !== false) element.setAttribute(name, value);
  for (const child of rest.flat(Infinity)) if (child) element.append(child);
  return element;
}

// Changes only what differs, so that focus, selected text and scrolling outlast a refresh.
export function update(parent, fresh) {
  fresh.forEach((node, i) => {
    const old = parent.childNodes[i];
    if (!old) parent.append(node);
    else if (old.nodeName !== node.nodeName || old.id !== node.id) old.replaceWith(node);
    else if (old.nodeType === Node.TEXT_NODE) old.data === node.data || (old.data = node.data);
    else if (old.nodeName !== "CANVAS" && !old.isEqualNode(node)) {
      for (const name of old.getAttributeNames()) {
        if (!node.hasAttribute(name) && name !== "open") old.removeAttribute(name);
      }
      for (const { name, value } of node.attributes) {
        if (name === "style") old.style.cssText = value; // the page's policy forbids the attribute
        else old.setAttribute(name, value);
      }
      update(old, [...node.childNodes]);
    }
  });
  while (parent.childNodes.length > fresh.length) parent.lastChild.remove();
}

export const byId = (id) => document.getElementById(id);
