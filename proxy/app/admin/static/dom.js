// Elements from values. A string becomes a text node and is never parsed, so names from clients stay text.

/** `h("a.button", {href}, "Open")`. Attributes are optional; those named `on…` are listeners. */
export const h = (selector, ...rest) => build("http://www.w3.org/1999/xhtml", selector, rest);
export const svg = (selector, ...rest) => build("http://www.w3.org/2000/svg", selector, rest);

/** Replaces an element's children. Arrays are flattened, and `null`, `undefined` and `false` left out. */
export function fill(element, ...children) {
  element.replaceChildren(...children.flat(Infinity).filter(isGiven));
  return element;
}

const isGiven = (value) => value != null && value !== false;

function build(namespace, selector, rest) {
  const [tag, ...classes] = selector.split(".");
  const element = document.createElementNS(namespace, tag);
  element.classList.add(...classes);
  const attributes = rest[0]?.constructor === Object ? rest.shift() : {};
  for (const [name, value] of Object.entries(attributes)) {
    if (!isGiven(value)) continue;
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else if (name === "style")
      Object.assign(element.style, value); // the policy forbids the attribute
    else element.setAttribute(name, value === true ? "" : value);
  }
  return fill(element, rest);
}
