// The first tab of an attempt: all that may explain its outcome, each with a way to the whole.
const FINDINGS_OF_A_KIND = 5;
const LOOP = 3;

function diffLines(diff) {
  let inHunk = false;
  return diff.split(/(?<=\n)/).map((line) => {
    inHunk = line.startsWith("@@") || (inHunk && !line.startsWith("diff "));
    const style = inHunk ? { "+": "added", "-": "removed", "@": "hunk" }[line[0]] : "heading";
    return style ? make("span", { class: style }, line) : line;
  });
}

// Items with the same words as one, the latest first. Each item is a turn and its words.
function grouped(items) {
  const groups = new Map();
  for (const [turn, words] of items) {
    const times = (groups.get(words)?.times ?? 0) + 1;
    groups.delete(words);
    groups.set(words, { turn, words, times });
  }
  return [...groups.values()].reverse();
}

function findings(row, { files, criteria }, conversation, { toTurn, toFile }) {
  const fileNamed = (name) => files.find((file) => file.name === name);
  const section = (title, ...content) => make("div", { class: "finding" }, make("h3", {}, title), content);
  const link = (label, click) => make("button", { type: "button", class: "link", click }, label);

  const list = (title, groups, style = "wrong") => {
    const item = ({ turn, words, times }) =>
      make("div", { class: `item ${style}` }, link(turn.id, () => toTurn(turn.id)), times > 1 && make("b", {}, `${number(times)} times`), make("pre", {}, words));
    const rest = groups.length - FINDINGS_OF_A_KIND;
    const more = rest > 0 && make("p", { class: "gap" }, `And ${number(rest)} more.`);
    return groups.length > 0 && section(title, groups.slice(0, FINDINGS_OF_A_KIND).map(item), more);
  };
  const part = (name, lines) => {
    const file = fileNamed(name);
    if (!file) return null;
    const whole = file.text.trimEnd();
    const text = (file.end ? lastLines : firstLines)(whole, lines, lines * 160);
    const more = (text.length < whole.length || file.omitted > 0) && link("Show all", () => toFile(name));
    return section([file.title, more], make("pre", {}, name.endsWith(".diff") ? diffLines(text) : text));
  };

  const own = conversation.turns.filter(isCall);
  const runs = own.flatMap((turn) => turn.tools.map((tool) => [turn, tool]));
  const asked = (tool) => `${tool.name} ${firstLines(tool.input, 2, 200)}`;
  const gist = (output) => (output.length > 500 ? `${output.slice(0, 200)}\n…\n${lastLines(output, 4, 280)}` : output);
  const failures = runs.filter(([, tool]) => tool.failed).map(([turn, tool]) => [turn, `${asked(tool)}\n${gist(tool.output.trim())}`]);
  const errors = own.filter((turn) => turn.error).map((turn) => [turn, `${turn.model ?? ""}: ${turn.error}`]);
  const loops = grouped(runs.map(([turn, tool]) => [turn, `${tool.name} ${tool.input}`]))
    .filter(({ times }) => times >= LOOP)
    .sort((a, b) => b.times - a.times)
    .map((group) => ({ ...group, words: firstLines(group.words, 3, 300) }));
  const lastCall = conversation.main.findLast(isCall);
  const unanswered = (lastCall?.tools ?? []).filter((tool) => tool.output === undefined).map((tool) => [lastCall, asked(tool)]);
  const finished = row.outcome !== "unfinished";
  const broke = row.outcome === "error" || row.crashed;
  const early = broke && !own.length;
  const unchanged = finished && !broke && own.length > 0 && !fileNamed("patch.diff");

  const found = [
    early && [part("build.log", 20), part("setup.log", 20)],
    list("Model calls that went wrong", grouped(errors)),
    list(finished ? "It ended during this tool call" : "Running now", grouped(unanswered), finished ? "wrong" : ""),
    Object.entries(criteria).map(([title, text]) => section(title, make("pre", {}, text))),
    part("check.log", 14),
    list("Tool calls that failed", grouped(failures)),
    list("Tool calls that were repeated", loops, ""),
    part("answer.txt", 8),
    unchanged ? section("Diff", make("p", { class: "gap" }, "The attempt has no diff.")) : part("patch.diff", 24),
    broke && part("server.log", 12),
    !own.length && part("task.txt", 8),
  ];
  return found.flat().some(Boolean) ? found : make("p", { class: "gap" }, "Nothing stands out.");
}

