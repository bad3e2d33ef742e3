"use strict";
// Users' text goes in through textContent and text nodes alone.
const PAGE = 20;
const KINDS = { right: "right", misplaced: "misplaced", other: "from another record", wrong: "not in the batch" };
const updates = JSON.parse(document.getElementById("data").textContent);
const filters = [...document.querySelectorAll("#filters select")];
const [list, count, previous, next] = ["records", "count", "previous", "next"].map((id) => document.getElementById(id));
let shown = [];
let first = 0;

function element(tag, text) {
  const made = document.createElement(tag);
  made.textContent = text;
  return made;
}

// Ranges count code points, as Python does. Of two that overlap, the outer one is marked.
function marked(side, text, ranges, decorate) {
  const paragraph = element("p", "");
  const characters = [...text];
  let cursor = 0;
  paragraph.dataset.side = side;
  paragraph.lang = document.getElementById("text").dataset.language;
  for (const [start, end, ...facts] of [...ranges].sort((a, b) => a[0] - b[0] || b[1] - a[1])) {
    if (start < cursor || start === end) continue;
    const span = element("span", characters.slice(start, end).join(""));
    decorate(span, ...facts);
    paragraph.append(characters.slice(cursor, start).join(""), span);
    cursor = end;
  }
  paragraph.append(characters.slice(cursor).join(""));
  return paragraph;
}

function entity(span, type, found) {
  span.className = found ? "entity found" : "entity";
  span.dataset.type = `${found ? "✓" : "✗"} ${type}`;
}

function tokens(span, kind) {
  span.className = kind;
  span.title = KINDS[kind];
}

function card([update, [truth, entities, recovered, marks, sureness, rewritten], place]) {
  const article = element("article", "");
  const facts = [update.setting, update.client, update.attack, `round ${update.round}`, sureness];
  const set = place === 0 ? update.tokens : "As for the batch's first record.";
  article.className = "record";
  article.append(
    element("header", facts.filter(Boolean).join(" · ")),
    marked("True", truth ?? "The truth was not recorded.", entities, entity),
    update.tokens === null
      ? marked("Recovered", recovered || "Nothing.", marks, tokens)
      : marked("The whole batch's tokens, in no order", set || "None.", [], tokens),
  );
  if (typeof rewritten === "string") article.append(marked("Trained on, as the defenses rewrote it", rewritten, [], entity));
  return article;
}

function turnTo(start) {
  const last = Math.min(start + PAGE, shown.length);
  first = start;
  list.replaceChildren(...shown.slice(first, last).map(card));
  count.textContent = shown.length ? `${first + 1} to ${last} of ${shown.length}` : "No record matches.";
  previous.disabled = first === 0;
  next.disabled = last === shown.length;
}

function applyFilters() {
  shown = updates
    .filter((update) => filters.every((select) => !select.value || update[select.name] === select.value))
    .sort((a, b) => (a.tokens !== null) - (b.tokens !== null))
    .flatMap((update) => update.records.map((record, place) => [update, record, place]));
  turnTo(0);
}

for (const select of filters) {
  for (const value of new Set(updates.map((update) => update[select.name]))) select.add(new Option(value, value));
  select.addEventListener("change", applyFilters);
}
for (const [button, step] of [[previous, -PAGE], [next, PAGE]]) {
  button.addEventListener("click", () => {
    turnTo(first + step);
    document.getElementById("text").scrollIntoView();
  });
}
applyFilters();
