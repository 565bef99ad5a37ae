// A trajectory as a conversation, and as a timeline.

// A long text shows its start and its end until it is unfolded.
class FoldedText {
  constructor(text, style, turn) {
    this.text = text.trimEnd();
    this.turn = turn;
    this.node = make("div", { class: `text ${style}` });
    this.head = turn.source === "system" ? firstLines(this.text, 1, 160) : firstLines(this.text, 7, 700);
    this.tail = turn.source === "system" ? "" : lastLines(this.text, 5, 500);
    this.folds = this.text.length > this.head.length + this.tail.length + 120;
    this.paint(false, null);
  }

  paint(open, pattern = this.pattern) {
    Object.assign(this, { open, pattern });
    const toggle = (label) => make("button", { type: "button", class: "fold", click: () => this.toggle() }, label);
    if (open || !this.folds) return this.node.replaceChildren(...marked(this.text, pattern), this.folds ? toggle("Fold") : "");
    const middle = this.text.slice(this.head.length, this.text.length - this.tail.length);
    const lines = middle.split("\n").length - 2;
    const hidden = lines > 1 ? count(lines, "more line") : count(middle.length, "more character");
    this.node.replaceChildren(...marked(this.head, pattern), toggle(`Show ${hidden}`), ...marked(this.tail, pattern));
  }

  toggle() {
    this.paint(!this.open);
    this.node.querySelector(".fold").focus({ preventScroll: this.open });
  }
}

const wentWrong = (turn) => Boolean(turn.error) || turn.tools.some((tool) => tool.failed);
const isCall = (turn) => turn.seconds !== undefined;
const stepOf = (turn) => Number(turn.id.slice(turn.id.lastIndexOf(".") + 1));

class Conversation {
  // `linkTo` gives the address of a turn.
  constructor({ threads = [], note = "" }, linkTo) {
    for (const thread of threads) {
      thread.turns = thread.turns.map((turn) => ({ at: 0, tools: [], ...turn, kind: thread.kind }));
      thread.turns.forEach((turn, index) => {
        // The time until the next call is the tools', with any calls that they made.
        const next = thread.turns[index + 1];
        if (isCall(turn) && turn.tools.length && next && stepOf(next) === stepOf(turn) + 1)
          turn.toolSeconds = Math.max(0, next.at - turn.at - turn.seconds);
      });
    }
    Object.assign(this, { threads, note, linkTo, texts: [], nodes: new Map(), begun: new Map() });
    this.main = threads[0]?.turns ?? [];
    this.turns = threads.flatMap((thread) => thread.turns).sort((a, b) => a.at - b.at);
    const known = new Set(this.turns.map((turn) => turn.id));
    for (const thread of threads.slice(1)) {
      const parent = known.has(thread.parent) ? thread.parent : "";
      (this.begun.get(parent) ?? this.begun.set(parent, []).get(parent)).push(thread);
    }
  }

  render() {
    const hint = served || !this.note.includes("left out") ? "" : " `orchestrator view` shows all of it.";
    const note = this.note ? this.note + hint : this.threads.length ? "" : "No model call was recorded.";
    return make("div", {}, note && make("p", { class: "gap" }, note), this.list(this.main), this.others(""));
  }

  list(turns) {
    return turns.map((turn, index) => {
      const missing = stepOf(turn) - (index ? stepOf(turns[index - 1]) : 0) - 1;
      return [missing > 0 && make("p", { class: "gap" }, `${count(missing, "turn")} left out`), this.turn(turn)];
    });
  }

  others(parent) {
    return (this.begun.get(parent) ?? []).map((thread) => {
      const last = thread.turns.at(-1);
      const calls = count(thread.turns.filter(isCall).length, "call");
      const gist = make("span", { class: "dim" }, `${calls} · ${(last?.error || last?.text || "").slice(0, 200)}`);
      const style = thread.turns.some(wentWrong) ? "thread wrong" : "thread";
      const summary = make("summary", {}, make("b", {}, thread.id), gist);
      return make("details", { class: style, "data-kind": thread.kind }, summary, this.list(thread.turns));
    });
  }

  turn(turn) {
    const text = (content, style) => {
      if (!content) return null;
      this.texts.push(new FoldedText(content, style, turn));
      return this.texts.at(-1).node;
    };
    const tool = ({ name, input, output, failed }) => {
      const title = make("div", { class: "name" }, text(name, "title"), failed && badge("failed"));
      const given = text(input, "code");
      const none = make("p", { class: "gap" }, output === undefined ? "No result reached the model." : "No output.");
      return make("div", { class: failed ? "tool wrong" : "tool" }, title, given, text(output, "code output") ?? none);
    };
    const facts = [
      `at ${duration(turn.at)}`,
      turn.note,
      turn.model,
      isCall(turn) && `model ${duration(turn.seconds)}`,
      turn.toolSeconds !== undefined && `tools ${duration(turn.toolSeconds)}`,
      turn.tokens && `${number(turn.tokens[0])} in, ${number(turn.tokens[1])} out`,
      turn.usd && `$${turn.usd.toFixed(4)}`,
    ];
    const link = make("a", { href: this.linkTo(turn.id), title: "A link to this turn" }, turn.id);
    const heading = make("header", {}, link, make("b", {}, turn.source), facts.filter(Boolean).join(" · "));
    const node = make(
      "div",
      { class: `turn ${turn.source}${wentWrong(turn) ? " wrong" : ""}`, "data-turn": turn.id },
      heading,
      text(turn.reasoning, "reasoning"),
      text(turn.text, "said"),
      text(turn.error, "fault"),
      turn.tools.map(tool),
      this.others(turn.id),
    );
    this.nodes.set(turn.id, node);
    return node;
  }

  // Each match as its text and its number there.
  search(query, inSystem) {
    const pattern = patternFor(query);
    return this.texts.flatMap((text) => {
      const matches = inSystem || text.turn.source !== "system" ? matchesIn(text.text, pattern) : [];
      if (matches.length || text.pattern) text.paint(text.open, matches.length ? pattern : null);
      return matches.map((_, at) => ({ text, at }));
    });
  }

  timeline(choose) {
    const calls = this.turns.filter(isCall);
    const total = calls.reduce((end, turn) => Math.max(end, turn.at + turn.seconds + (turn.toolSeconds ?? 0)), 0);
    const lanes = new Map();
    const add = (lane, turn, from, seconds, wrong, what) => {
      const title = `${turn.id}: ${what}, ${duration(seconds)}, at ${duration(from)}`;
      const bar = make("i", { class: wrong ? "wrong" : "", title, click: () => choose(turn.id) });
      bar.style.left = `${(100 * from) / (total || 1)}%`;
      bar.style.width = `${(100 * seconds) / (total || 1)}%`;
      (lanes.get(lane) ?? lanes.set(lane, []).get(lane)).push(bar);
    };
    for (const turn of calls) {
      const lane = turn.kind === "main" ? "model" : ["subagent", "safety", "review"].includes(turn.kind) ? turn.kind : "other";
      add(lane, turn, turn.at, turn.seconds, turn.kind === "main" ? turn.error : wentWrong(turn), turn.error ?? turn.model);
      if (turn.kind !== "main" || !turn.tools.length) continue;
      const names = turn.tools.map((tool) => tool.name).join(", ");
      add("tools", turn, turn.at + turn.seconds, turn.toolSeconds ?? 0, wentWrong(turn), names);
    }
    if (!calls.length) return [];
    const marks = [0, 0.25, 0.5, 0.75, 1].map((share) => make("span", {}, duration(total * share)));
    const drawn = [...lanes].map(([lane, bars]) => [make("span", {}, lane), make("div", { class: `lane ${lane}` }, bars)]);
    return [...drawn.flat(), make("span", {}), make("div", { class: "axis" }, marks)];
  }
}

