// Building and updating elements. Strings only ever become text nodes, so outside text stays text.

const SVG_TAGS = new Set(["svg", "path", "rect"]);

export const byId = (id) => document.getElementById(id);

export function el(tag, attributes = {}, ...children) {
  const node = SVG_TAGS.has(tag)
    ? document.createElementNS("http://www.w3.org/2000/svg", tag)
    : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (value != null) node.setAttribute(name, value);
  }
  node.append(...present(children));
  return node;
}

/** Makes `parent` show these children, changing only what differs, so focus, selection and scroll stay. */
export function render(parent, ...children) {
  patchChildren(parent, el("div", {}, ...children));
}

const present = (children) => children.flat(2).filter((child) => child != null && child !== false);

/** Children are matched by `data-key`, or else by their place. */
const keyed = (parent) =>
  new Map([...parent.childNodes].map((node, place) => [`${node.nodeName} ${node.dataset?.key ?? place}`, node]));

function patchChildren(parent, model) {
  const [old, wanted] = [keyed(parent), keyed(model)];
  for (const [key, node] of old) {
    if (!wanted.has(key)) node.remove();
  }
  let next = parent.firstChild;
  for (const [key, fresh] of wanted) {
    const node = old.has(key) ? patch(old.get(key), fresh) : fresh;
    if (node === next) next = node.nextSibling;
    else parent.insertBefore(node, next);
  }
}

function patch(node, model) {
  if (node.isEqualNode(model)) return node;
  if (node.nodeType === Node.TEXT_NODE) {
    node.data = model.data;
    return node;
  }
  for (const name of node.getAttributeNames()) {
    if (!model.hasAttribute(name)) node.removeAttribute(name);
  }
  for (const { name, value } of model.attributes) node.setAttribute(name, value);
  patchChildren(node, model);
  return node;
}
