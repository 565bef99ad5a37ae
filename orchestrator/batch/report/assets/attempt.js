// One attempt, or two side by side. The address says which, so that any turn has a link.
const CHOICES_BESIDE = 300;
const LEFT_OUT = "Left out to keep this page small.";
let blobs;
let chosenFile;
let panes = [];
let place = {};
let loading = 0;

async function fetched(path) {
  // Chromium breaks off its requests whenever a container's network interface comes or goes.
  const reply = await fetch(path).catch(() => fetch(path));
  if (!reply.ok) throw new Error(await reply.text());
  return reply;
}

async function detailsOf(row) {
  if (served) return fetched(`attempts/${row.key}`).then((reply) => reply.json(), (error) => ({ problem: error.message }));
  blobs ??= JSON.parse($("evidence").textContent);
  if (!(row.index in blobs)) return { problem: LEFT_OUT };
  const bytes = Uint8Array.from(atob(blobs[row.index]), (character) => character.charCodeAt(0));
  return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("deflate"))).json();
}

class Pane {
  constructor(row, details, isFirst) {
    Object.assign(this, { row, details, files: details.files ?? [], hits: [], hit: -1, error: -1, parts: {} });
    this.node = $("pane").content.firstElementChild.cloneNode(true);
    for (const part of this.node.querySelectorAll("[data-part]")) {
      this.parts[part.dataset.part] = part;
      if (isFirst) part.id = part.dataset.part;
    }
    const linkTo = (turn) => address({ attempt: row.key, beside: isFirst ? place.beside : place.attempt, turn });
    this.conversation = new Conversation(details.conversation ?? { note: details.problem }, linkTo);
    this.errors = this.conversation.turns.filter(wentWrong);
    this.fill();
    this.listen();
    this.showFile(chosenFile);
  }

  fill() {
    const { row, parts, details } = this;
    const reward = row.reward !== undefined && make("span", { class: "badge cancelled" }, `reward ${row.reward}`);
    const role = row.role && make("span", { class: "dim" }, ` (${row.role})`);
    const marks = row.marks.filter((mark) => mark !== row.role).map(badge);
    parts["attempt-title"].append(make("span", {}, badge(row.outcome), marks, late(row), reward, name(row), role));
    parts.reason.textContent = details.reason ?? row.reason;
    parts.reason.className = row.outcome;
    const facts = row.time ? { Time: row.time, Cost: row.cost, ...details.facts } : { Started: details.facts?.Started };
    parts.facts.append(...Object.entries(facts).map(([label, value]) => make("span", {}, `${label} `, make("b", {}, value))));
    parts.turns.append(this.conversation.render());
    parts.timeline.append(...this.conversation.timeline((id) => this.toTurn(id)));
    parts["next-error"].append(`Next error (${number(this.errors.length)})`, make("kbd", {}, " e"));
    parts["next-error"].hidden = !this.errors.length;
    const tab = ({ name, title }) => make("button", { role: "tab", "data-file": name, click: () => this.showFile((chosenFile = name)) }, title);
    parts.tabs.append(...[{ name: "", title: "Overview" }, ...this.files].map(tab));
  }

  listen() {
    const { parts } = this;
    for (const input of [parts.find, parts["find-system"]]) input.addEventListener("input", () => this.search());
    parts.find.addEventListener("keydown", (event) => event.key === "Enter" && this.toHit(this.hit + (event.shiftKey ? -1 : 1)));
    parts["next-error"].addEventListener("click", () => this.nextError());
    parts.last.addEventListener("click", () => this.toTurn(this.conversation.main.at(-1)?.id));
    parts.unfold.addEventListener("click", () => {
      const open = parts.unfold.ariaPressed !== "true";
      parts.unfold.ariaPressed = open;
      for (const text of this.conversation.texts) if (text.folds && text.turn.source !== "system") text.paint(open);
      for (const thread of parts.turns.querySelectorAll("details")) thread.open = open;
    });
    parts.tabs.addEventListener("keydown", ({ key, target }) => {
      const { firstChild, lastChild } = parts.tabs;
      const tab = { ArrowRight: target.nextSibling ?? firstChild, ArrowLeft: target.previousSibling ?? lastChild }[key];
      tab?.focus();
      tab?.click();
    });
  }

  showFile(name) {
    const { parts, row } = this;
    const file = this.files.find((each) => each.name === name);
    for (const tab of parts.tabs.children) {
      const chosen = tab.dataset.file === (file?.name ?? "");
      Object.assign(tab, { ariaSelected: chosen, tabIndex: chosen ? 0 : -1 });
      if (chosen) parts.file.ariaLabel = tab.textContent;
    }
    parts.source.textContent = file ? `${row.folder}/${file.name}` : row.folder;
    if (!file) {
      const ways = { toTurn: (id) => this.toTurn(id), toFile: (other) => this.showFile(other) };
      parts.file.replaceChildren(make("div", {}, this.details.problem ?? findings(row, this.details, this.conversation, ways)));
      parts.file.scrollTop = 0;
      return;
    }
    parts.file.replaceChildren(make("pre", {}, file.name.endsWith(".diff") ? diffLines(file.text) : file.text || "(empty)"));
    requestAnimationFrame(() => (parts.file.scrollTop = file.end ? parts.file.scrollHeight : 0));
    if (!file.omitted) return;
    const loadAll = async () => {
      Object.assign(file, { text: await (await fetched(`attempts/${row.key}/${file.name}`)).text(), omitted: 0 });
      this.showFile(name);
    };
    const rest = served ? make("button", { type: "button", class: "link", click: loadAll }, "Load all of") : "The whole file is";
    parts.source.prepend(`The ${file.end ? "first" : "last"} ${number(file.omitted)} bytes are left out. `, rest, " ");
  }

  reveal(node, block) {
    for (let thread = node; (thread = thread.parentNode.closest("details")); ) thread.open = true;
    this.parts.turns.querySelector(".current")?.classList.remove("current");
    node.classList.add("current");
    node.scrollIntoView({ block });
  }

  toTurn(id) {
    const node = this.conversation.nodes.get(id);
    if (node) this.reveal(node, "start");
  }

  nextError() {
    if (this.errors.length) this.toTurn(this.errors[(this.error = (this.error + 1) % this.errors.length)].id);
  }

  search(fromTurn) {
    this.hits = this.conversation.search(this.parts.find.value, this.parts["find-system"].checked);
    this.parts.hits.textContent = this.parts.find.value && "No match";
    this.toHit(Math.max(0, this.hits.findIndex(({ text }) => text.turn.id === fromTurn)));
  }

  toHit(index) {
    if (!this.hits.length) return;
    // A text that was unfolded only to show a match is folded again.
    this.unfolded?.paint(false);
    const { text, at } = this.hits[(this.hit = (index + this.hits.length) % this.hits.length)];
    this.unfolded = text.open ? null : text;
    text.paint(true);
    this.reveal(text.node.querySelectorAll("mark")[at], "center");
    this.parts.hits.textContent = `${number(this.hit + 1)} of ${number(this.hits.length)}`;
  }

  // Take the place of the pane that showed this attempt a moment ago, as the reader had left it.
  replace(old) {
    const { scrollTop, scrollHeight, clientHeight } = old.parts.turns;
    const keys = (pane) => [...pane.parts.turns.querySelectorAll("details")].map((node) => [node.querySelector("b").textContent, node]);
    const [openThreads, fileTop] = [new Set(keys(old).filter(([, node]) => node.open).map(([id]) => id)), old.parts.file.scrollTop];
    const openTexts = new Set(old.conversation.texts.filter((text) => text.open).map((text) => text.turn.id + text.head));
    const focused = Object.keys(old.parts).find((part) => old.parts[part] === document.activeElement);
    old.node.replaceWith(this.node);
    for (const [id, node] of keys(this)) node.open = openThreads.has(id);
    for (const text of this.conversation.texts) if (openTexts.has(text.turn.id + text.head)) text.paint(true);
    this.parts["find-system"].checked = old.parts["find-system"].checked;
    if ((this.parts.find.value = old.parts.find.value)) this.search(old.hits[old.hit]?.text.turn.id);
    this.parts[focused]?.focus({ preventScroll: true });
    this.parts.file.scrollTop = fileTop;
    this.parts.turns.scrollTop = scrollTop + clientHeight >= scrollHeight - 20 ? this.parts.turns.scrollHeight : scrollTop;
  }
}

function go(to) {
  const hash = address(to);
  if (hash !== location.hash) history.pushState(null, "", hash);
  return followAddress();
}

async function followAddress() {
  const wanted = (place = Object.fromEntries(new URLSearchParams(location.hash.slice(1))));
  const shown = [wanted.attempt, wanted.beside].map((key) => rowsByKey.get(key)).filter(Boolean);
  if (!shown.length) return $("attempt").close();
  if (!$("attempt").open || String(shown.map((row) => row.key)) !== String(panes.map((pane) => pane.row.key))) {
    loading += 1;
    const details = await Promise.all(shown.map(detailsOf)).finally(() => (loading -= 1));
    if (place !== wanted) return;
    panes = shown.map((row, index) => new Pane(row, details[index], index === 0));
    $("panes").replaceChildren(...panes.map((pane) => pane.node));
    fillNavigation(shown);
    if (!$("attempt").open) $("attempt").showModal();
  }
  if (wanted.turn) panes[0].toTurn(wanted.turn);
  if (!wanted.find) return;
  panes[0].parts.find.value = wanted.find;
  panes[0].parts["find-system"].checked = Boolean(wanted.system);
  panes[0].search(wanted.turn);
}

function fillNavigation([row, beside]) {
  const words = (each) =>
    [each.role, each.heldOut && `generation ${each.generation}`, repeated && `#${each.repeat + 1}`, each.outcome].filter(Boolean).join(" · ");
  const siblings = rows.filter((other) => other.id === row.id);
  const button = (each) =>
    make("button", { click: () => go({ attempt: each.key, beside: beside?.key }), "aria-pressed": each === row }, words(each));
  const hadFocus = $("siblings").contains(document.activeElement);
  $("siblings").replaceChildren(...(siblings.length > 1 ? siblings.map(button) : []));
  if (hadFocus) $("siblings").querySelector("[aria-pressed=true]")?.focus();

  const option = (each) => make("option", { value: each.key }, `${each.id.slice(0, 80)} · ${words(each)}`);
  const group = (label, members) => members.length > 0 && make("optgroup", { label }, members.map(option));
  const others = new Set([beside ?? [], state.matches.slice(0, CHOICES_BESIDE), rows.slice(0, CHOICES_BESIDE)].flat());
  const choices = [
    make("option", { value: "" }, beside ? "One attempt" : "Side by side with…"),
    group("This task", siblings.filter((each) => each !== row)),
    group("Other tasks", [...others].filter((each) => each.id !== row.id)),
  ];
  $("beside").replaceChildren(...choices.filter(Boolean));
  $("beside").value = beside?.key ?? "";
  $("difference").hidden = !beside;
  $("back").ariaDisabled = !neighbour(-1);
  $("forward").ariaDisabled = !neighbour(1);
}

function neighbour(step) {
  const index = state.matches.findIndex((row) => row.key === place.attempt);
  return index < 0 ? undefined : state.matches[index + step];
}

const turnOver = (step) => neighbour(step) && go({ attempt: neighbour(step).key, beside: place.beside });

function toFirstDifference() {
  // The workspace's path has the attempt's id in it.
  const act = (turn, pane) =>
    JSON.stringify([turn?.error, turn?.tools.length ? turn.tools.map((tool) => [tool.name, tool.input]) : turn?.text]).replaceAll(pane.row.folder.split("/").at(-1), "");
  const calls = panes.map((pane) => pane.conversation.main.filter(isCall));
  const longer = calls[0].length > calls[1].length ? calls[0] : calls[1];
  const index = longer.findIndex((_, at) => act(calls[0][at], panes[0]) !== act(calls[1][at], panes[1]));
  panes.forEach((pane, side) => pane.toTurn((calls[side][index] ?? calls[side].at(-1))?.id));
}

addEventListener("hashchange", followAddress);
$("back").addEventListener("click", () => turnOver(-1));
$("forward").addEventListener("click", () => turnOver(1));
$("difference").addEventListener("click", toFirstDifference);
$("beside").addEventListener("change", () => go({ attempt: place.attempt, beside: $("beside").value }));
$("close").addEventListener("click", () => $("attempt").close());
$("attempt").addEventListener("close", () => {
  // The event comes late, and by then another attempt may be on its way.
  if ($("attempt").open || loading || !place.attempt) return;
  place = {};
  history.pushState(null, "", location.pathname);
});
document.addEventListener("keydown", (event) => {
  if (!$("attempt").open || event.target.matches("input, select") || event.ctrlKey || event.metaKey || event.altKey) return;
  const pane = panes.find(({ node }) => node.contains(event.target)) ?? panes[0];
  const action = { n: () => turnOver(1), p: () => turnOver(-1), e: () => pane.nextError(), "/": () => pane.parts.find.focus() }[event.key];
  if (!action) return;
  event.preventDefault();
  action();
});

