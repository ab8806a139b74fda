"use strict";
// Every string from a run reaches the page through `el`, as a text node or a property. Nothing is parsed as markup.

const $ = (selector) => document.querySelector(selector);
const $$ = (selector) => [...document.querySelectorAll(selector)];

/** `el("td.muted", {title}, children...)`. The properties are optional; null and false children are left out. */
function el(name, ...content) {
  const [tag, ...classes] = name.split(".");
  const node = document.createElement(tag);
  node.classList.add(...classes.filter(Boolean));
  if (content[0]?.constructor === Object) Object.assign(node, content.shift());
  node.append(...content.flat(Infinity).filter((child) => child != null && child !== false));
  return node;
}

function tab(label, pressed, onclick) {
  const button = el("button", { onclick }, label);
  button.setAttribute("aria-pressed", pressed);
  return button;
}

function groupBy(items, key) {
  const groups = new Map();
  for (const item of items) {
    const name = key(item);
    if (!groups.has(name)) groups.set(name, []);
    groups.get(name).push(item);
  }
  return groups;
}

const mean = (values) => values.reduce((sum, value) => sum + value, 0) / values.length;
const scored = (rows) => rows.filter((row) => row.reward !== null);
const formatReward = (reward) => (reward === null ? "none" : reward.toFixed(3));
const distinct = (values) => [...new Set(values)].filter((value) => value !== null);
/** The split, or for a run with stages the training stage: its episodes have nothing to do with another's. */
const placeOf = (row) => (row.stage ? `train, ${row.stage}` : (row.split ?? "held-out"));

const report = JSON.parse($("#data").textContent);
for (const [run, entry] of report.runs.entries()) {
  const columns = Object.entries(entry.columns);
  entry.rows = entry.columns.instance_id.map((_, position) => {
    const row = { run, position };
    for (const [name, values] of columns) row[name] = values[position];
    const stage = row.split === "train" && entry.stages.find(({ first, last }) => first <= row.step && row.step <= last);
    row.stage = stage?.name ?? null;
    return row;
  });
}
const shownRun = () => report.runs[$("#run")?.value ?? 0];
const shownRows = () => shownRun().rows;
