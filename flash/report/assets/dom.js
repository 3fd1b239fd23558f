"use strict";
// Strings only ever become text nodes here, so nothing that a model wrote is parsed as HTML.

function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) node.addEventListener(name.slice(2), value);
    else if (name === "style") Object.assign(node.style, value);
    else node.setAttribute(name, value);
  }
  node.append(...children.flat(Infinity).filter((child) => child != null && child !== false));
  return node;
}

const html = (tag, attributes, ...children) =>
  fill(document.createElement(tag), attributes, children);

const svg = (tag, attributes, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

const refill = (node, ...children) => (node.replaceChildren(), fill(node, {}, children));

const section = (id, title, ...children) =>
  html("section", { id }, html("h2", {}, title), children);

const note = (...text) => html("p", { class: "note" }, text);

// Its content is made when it is first opened.
function folded(title, content) {
  const details = html("details", {}, html("summary", {}, title));
  details.addEventListener("toggle", () => fill(details, {}, [content()]), { once: true });
  return details;
}

function table(header, rows) {
  const line = (tag, cells) =>
    html(
      "tr",
      {},
      cells.map((cell) => html(tag, {}, cell)),
    );
  const body = [header.length > 0 && line("th", header), rows.map((row) => line("td", row))];
  return html("div", { class: "scrolls" }, html("table", {}, body));
}

const colour = (index) => `var(--run-${index % 8})`;

const runLabel = (run) =>
  html("span", { class: "run" }, html("i", { style: { background: run.colour } }), run.name);

function number(value) {
  if (value == null) return "n/a";
  const size = Math.abs(value);
  if (size !== 0 && (size < 1e-3 || size >= 1e7))
    return Number(value.toPrecision(3)).toExponential();
  return value.toLocaleString(
    "en",
    size >= 1000 ? { maximumFractionDigits: 0 } : { maximumSignificantDigits: 4 },
  );
}

const signed = (value) => (value > 0 ? "+" : "") + value.toFixed(3);

const count = (amount, noun) => `${number(amount)} ${noun}${amount === 1 ? "" : "s"}`;

function duration(seconds) {
  if (seconds < 60) return `${seconds.toFixed(1)} s`;
  return seconds < 3600 ? `${(seconds / 60).toFixed(1)} min` : `${(seconds / 3600).toFixed(1)} h`;
}

const lastPart = (path) => String(path).split("/").pop();
