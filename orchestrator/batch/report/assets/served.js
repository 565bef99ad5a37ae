
// What only `orchestrator view` can do: follow the run, and search all of it.
const SECONDS_BETWEEN_LOOKS = 1.5;
const ATTEMPTS_AT_A_TIME = 50;
let { version } = document.body.dataset;
let searching;

async function reloadTable() {
  const page = new DOMParser().parseFromString(await (await fetched("./")).text(), "text/html");
  const open = [...$("scoreboard").querySelectorAll("details[open] > summary")].map((summary) => summary.textContent);
  $("scoreboard").replaceWith(page.getElementById("scoreboard"));
  for (const summary of $("scoreboard").querySelectorAll("summary")) summary.parentNode.open = open.includes(summary.textContent);
  document.title = page.title;
  ({ version } = page.body.dataset);
  load(page);
}

async function refresh(pane) {
  const row = rowsByKey.get(pane.row.key);
  if (!row || pane.row.outcome !== "unfinished" || !getSelection().isCollapsed) return;
  const details = await detailsOf(row);
  const index = panes.indexOf(pane);
  const seen = JSON.stringify([row.outcome, details]);
  if (index < 0 || details.problem || seen === pane.seen) return;
  (panes[index] = Object.assign(new Pane(row, details, index === 0), { seen })).replace(pane);
}

async function follow() {
  try {
    if (!document.hidden && (await (await fetched("version")).json()) !== version) await reloadTable();
    if (!document.hidden && $("attempt").open) await Promise.all(panes.map(refresh));
    $("offline").hidden = true;
  } catch (error) {
    $("offline").textContent = `This page is no longer following the run: ${error.message}`;
    $("offline").hidden = false;
  }
  setTimeout(follow, SECONDS_BETWEEN_LOOKS * 1000);
}

function foundIn({ attempt, count: turnsFound, turns }, { text, system }) {
  const row = rowsByKey.get(attempt);
  const link = (hit) =>
    make("a", { href: address({ attempt, turn: hit.turn, find: text, system }) }, make("b", {}, hit.turn), marked(hit.text, patternFor(text)));
  const title = row ? [badge(row.outcome), make("b", {}, name(row))] : attempt;
  return make("div", {}, title, make("span", { class: "dim" }, ` · ${count(turnsFound, "turn")}`), turns.map(link));
}

async function searchOn(search) {
  const enough = $("found").childElementCount + ATTEMPTS_AT_A_TIME;
  $("more").hidden = true;
  try {
    for (let done = false; !done && $("more").hidden; ) {
      const { found, next, total } = await (await fetched(`search?${new URLSearchParams(search)}`)).json();
      if (search !== searching) return;
      $("found").append(...found.map((each) => foundIn(each, search)));
      [search.start, done] = [next, next >= total];
      const among = done ? count(total, "attempt") : `the first ${number(next)} of ${count(total, "attempt")}`;
      $("searched").textContent = `Found in ${number($("found").childElementCount)} of ${among}.`;
      $("more").hidden = done || $("found").childElementCount < enough;
    }
  } catch (error) {
    $("searched").textContent = `The search failed: ${error.message}`;
  }
}

function startSearch() {
  searching = { text: $("query").value, system: $("query-system").checked || "", start: 0 };
  $("found").replaceChildren();
  $("searched").textContent = searching.text && "Searching…";
  $("more").hidden = true;
  if (searching.text) searchOn(searching);
}

$("query").addEventListener("keydown", ({ key }) => key === "Enter" && startSearch());
$("query-system").addEventListener("change", startSearch);
$("more").addEventListener("click", () => searchOn(searching));
setTimeout(follow, SECONDS_BETWEEN_LOOKS * 1000);
