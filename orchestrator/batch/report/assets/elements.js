// Task text is untrusted. It reaches the page only as text nodes, through `make`, `append` and `textContent`.
const $ = (id) => document.getElementById(id);
const number = (value) => value.toLocaleString("en");
const count = (value, noun) => `${number(value)} ${noun}${value === 1 ? "" : "s"}`;
const served = Boolean(document.body.dataset.version);
let rows = [];
let rowsByKey = new Map();
let repeated = false;

function make(tag, attributes, ...children) {
  const element = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") element.addEventListener(name, value);
    else element.setAttribute(name, value);
  }
  // A list may be longer than a call's arguments can be.
  for (const child of children.flat(Infinity)) if (child || child === 0) element.append(child);
  return element;
}

const badge = (word) => make("span", { class: `badge ${word}` }, word);
const late = (row) => (row.timedOut ? [make("span", { class: "badge timeout" }, "out of time")] : []);
const name = (row) => (repeated ? `${row.id} #${row.repeat + 1}` : row.id);
const address = (place) => `#${new URLSearchParams(Object.entries(place).filter(([, value]) => value))}`;
const patternFor = (text) => (text ? new RegExp(text.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&"), "gi") : null);

function duration(seconds) {
  if (seconds < 59.95) return `${seconds.toFixed(1)}s`;
  const whole = Math.round(seconds);
  return `${Math.floor(whole / 60)}m ${String(whole % 60).padStart(2, "0")}s`;
}

const MARKS_IN_A_TEXT = 500;

function matchesIn(text, pattern) {
  const found = [];
  for (const match of pattern ? text.matchAll(pattern) : []) if (found.push(match) === MARKS_IN_A_TEXT) break;
  return found;
}

function marked(text, pattern) {
  let end = 0;
  const parts = matchesIn(text, pattern).flatMap((match) => {
    const before = text.slice(end, match.index);
    end = match.index + match[0].length;
    return [before, make("mark", {}, match[0])];
  });
  return [...parts, text.slice(end)];
}

const firstLines = (text, lines, length) => text.slice(0, length).split("\n").slice(0, lines).join("\n");
const lastLines = (text, lines, length) => text.slice(-length).split("\n").slice(-lines).join("\n");

