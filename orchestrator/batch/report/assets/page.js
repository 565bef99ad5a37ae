// The table of tasks.
const PAGE = 50;

const scored = (row) => !row.role && !row.earlier;
const views = [
  ["all", scored],
  ...["regressed", "improved"].map((change) => [change, (row) => scored(row) && row.change === change]),
  ...["passed", "failed", "timeout", "completed", "error", "cancelled", "unfinished"].map((outcome) => [
    outcome,
    (row) => scored(row) && row.outcome === outcome,
  ]),
  ["out of time", (row) => scored(row) && row.timedOut],
  ["held out", (row) => !row.role && row.heldOut],
  ...["rescored", "redone"].map((mark) => [mark, (row) => !row.role && row.marks.includes(mark)]),
  ...["replaced", "retried"].map((role) => [role, (row) => row.role === role]),
];

const columns = [
  { title: "Task", key: (row) => row.id, cell: (row) => [make("button", { type: "button" }, name(row))] },
  {
    title: "Outcome",
    style: "badges",
    key: (row) => row.outcome,
    cell: (row) => [...[row.outcome, row.change, ...row.marks].filter(Boolean).map(badge), ...late(row)],
  },
  { title: "Reward", style: "number", key: (row) => row.reward },
  { title: "Reason", style: "dim", key: (row) => row.reason || undefined },
  { title: "Tags", style: "dim", key: (row) => row.tags.join(", ") || undefined },
  { title: "Generation", style: "number", key: (row) => row.generation },
  { title: "Time", style: "number", key: (row) => row.seconds, cell: (row) => [row.time] },
  { title: "Cost", style: "number", key: (row) => row.usd, cell: (row) => [row.cost] },
];

const state = { view: scored, columns: [], column: null, direction: 1, page: 0, matches: [] };
const collator = new Intl.Collator("en", { numeric: true });

function order(a, b) {
  const [x, y] = [state.column.key(a), state.column.key(b)];
  // An unknown value is neither small nor large: it goes last either way.
  if (x === undefined || y === undefined) return (x === undefined) - (y === undefined);
  return state.direction * (typeof x === "number" ? x - y : collator.compare(x, y));
}

function filter(page = 0) {
  const terms = $("search").value.toLowerCase().split(/\s+/);
  state.matches = rows.filter((row) => state.view(row) && terms.every((term) => row.haystack.includes(term)));
  if (state.column) state.matches.sort(order);
  turnTo(page);
}

function turnTo(page) {
  const total = state.matches.length;
  const last = Math.max(0, Math.ceil(total / PAGE) - 1);
  state.page = Math.min(Math.max(page, 0), last);
  const first = state.page * PAGE;
  const shown = state.matches.slice(first, first + PAGE);
  $("table").tBodies[0].replaceChildren(...shown.map(tableRow));
  $("shown").textContent = total
    ? `${number(first + 1)} to ${number(first + shown.length)} of ${number(total)}`
    : "No task matches.";
  // A disabled button would drop the keyboard's focus.
  $("previous").ariaDisabled = state.page === 0;
  $("next").ariaDisabled = state.page === last;
  $("previous").hidden = $("next").hidden = last === 0;
}

function tableRow(row) {
  const cell = (column) => make("td", { class: column.style ?? "" }, ...(column.cell?.(row) ?? [column.key(row) ?? ""]));
  return make("tr", { click: () => go({ attempt: row.key }) }, ...state.columns.map(cell));
}

function heading(column) {
  const sort = ({ currentTarget }) => {
    state.direction = state.column === column ? -state.direction : 1;
    state.column = column;
    for (const cell of $("table").tHead.rows[0].cells) cell.removeAttribute("aria-sort");
    currentTarget.parentNode.ariaSort = state.direction > 0 ? "ascending" : "descending";
    filter();
  };
  const sorted = state.column === column ? { "aria-sort": state.direction > 0 ? "ascending" : "descending" } : {};
  return make("th", { scope: "col", class: column.style ?? "", ...sorted }, make("button", { click: sort }, column.title));
}

function viewButton([label, test]) {
  const choose = ({ currentTarget }) => {
    for (const button of $("views").children) button.ariaPressed = button === currentTarget;
    state.view = test;
    filter();
  };
  const size = make("span", {}, number(rows.filter(test).length));
  return make("button", { click: choose, "aria-pressed": test === state.view, "data-view": label }, label, size);
}

function load(source) {
  rows = JSON.parse(source.getElementById("rows").textContent).map((row, index) => ({
    reason: "",
    tags: [],
    marks: [],
    ...row,
    index,
    haystack: [row.id, row.reason, ...(row.tags ?? [])].join("\n").toLowerCase(),
  }));
  rowsByKey = new Map(rows.map((row) => [row.key, row]));
  repeated = rows.some((row) => row.repeat > 0);
  state.columns = columns.filter((column) => column.cell || rows.some((row) => column.key(row) !== undefined));
  $("table").tHead.replaceChildren(make("tr", {}, ...state.columns.map(heading)));
  const inUse = views.filter(([, test]) => test === scored || test === state.view || rows.some(test));
  $("views").replaceChildren(...inUse.map(viewButton));
  filter(state.page);
}

// Keys and buttons

$("search").addEventListener("input", () => filter());
$("previous").addEventListener("click", () => turnTo(state.page - 1));
$("next").addEventListener("click", () => turnTo(state.page + 1));
$("theme").addEventListener("click", () => {
  const { dataset } = document.documentElement;
  const dark = dataset.theme ? dataset.theme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
  dataset.theme = dark ? "light" : "dark";
});
$("table").tBodies[0].addEventListener("keydown", (event) => {
  const { nextSibling, previousSibling } = event.target.closest("tr");
  const row = { ArrowDown: nextSibling, ArrowUp: previousSibling }[event.key];
  if (!row) return;
  event.preventDefault();
  row.querySelector("button").focus();
});
document.addEventListener("keydown", (event) => {
  if (event.key !== "/" || event.target.matches("input") || $("attempt").open) return;
  event.preventDefault();
  $("search").focus();
});

load(document);
followAddress();
