// The sortable task table, and the chosen task's best and worst rollouts side by side.

const PAGE_ROWS = 12;
const FOLDED_AFTER = 900;
const OUTCOMES = {
  always: ["Always solved", "good"],
  mixed: ["Mixed", "second"],
  never: ["Never solved", "faint"],
  failed: ["No reward", "bad"],
};
const COLUMNS = [
  ["task_id", "Task", visible],
  ["outcome", "Outcome", (outcome) => chip(outcome, outcome === "never" ? "" : OUTCOMES[outcome][1])],
  ["mean_reward", "Mean", number],
  ["min_reward", "Worst", number],
  ["max_reward", "Best", number],
  ["solved", "Solved", (solved, task) => `${solved} / ${task.scored}`],
  ["failed", "Failed", count],
  ["mean_turns", "Turns", number],
  ["idle_reward", "Idle", number],
  ["oracle_reward", "Oracle", number],
  ["tags", "Tags", (tags) => visible(tags)],
];
const naturally = new Intl.Collator("en", { numeric: true }).compare;

// What the reader has chosen. It outlives each redrawing of a live page.
const choice = { env: null, sort: "place", rising: true, search: "", outcome: "", page: 0, task: null, shown: {} };

function taskSection(data, env) {
  const { columns, rows } = data.table;
  const tasks = rows
    .map((row, i) => ({ ...Object.fromEntries(columns.map((name, j) => [name, row[j]])), episodes: data.transcripts.episodes[i] }))
    .filter((task) => !env || task.env === env)
    .map((task) => ({ ...task, tags: task.tags?.join(", ") || null, key: JSON.stringify([task.env, task.task_id]) }));
  if (!tasks.length) return [];
  const used = COLUMNS.filter(([name]) => tasks.some((task) => !absent(task[name]) && (name !== "failed" || task.failed)));
  const listing = h("div");
  const viewer = h("div", { class: "transcripts" });
  const current = () => tasks.find((task) => task.key === choice.task) ?? tasks[0];
  const change = (changes) => {
    Object.assign(choice, { page: 0 }, changes);
    drawListing();
  };

  function heading([name, title]) {
    const sorted = choice.sort === name;
    const sort = () => {
      change({ sort: name, rising: !sorted || !choice.rising });
      listing.querySelector("th[aria-sort] button").focus();
    };
    const attributes = { class: cellClass(name), "aria-sort": sorted && (choice.rising ? "ascending" : "descending") };
    return h("th", attributes, h("button", { onclick: sort }, title));
  }

  function row(task, chosen) {
    const choose = () => {
      change({ task: task.key, page: choice.page });
      listing.querySelector("[aria-current=true]").focus();
      viewer.replaceChildren(...transcripts(task, data.transcripts));
      viewer.firstChild.scrollIntoView({ block: "nearest" });
    };
    return h("tr", selectable(task === chosen, choose), used.map(([name, , format]) =>
      h("td", { class: cellClass(name) }, absent(task[name]) ? "–" : format(task[name], task))));
  }

  function drawListing() {
    const found = tasks.filter(isWanted).sort(inChosenOrder);
    const start = PAGE_ROWS * Math.min(choice.page, Math.max(0, Math.ceil(found.length / PAGE_ROWS) - 1));
    const page = found.slice(start, start + PAGE_ROWS);
    const chosen = current();
    const turn = (text, by, allowed) => h("button", { disabled: !allowed && "", onclick: () => change({ page: choice.page + by }) }, text);
    listing.replaceChildren(
      h("div", { class: "scroll" }, h("table", { id: "tasks" },
        h("thead", {}, h("tr", {}, used.map(heading))), h("tbody", {}, page.map((task) => row(task, chosen))))),
      h("div", { class: "controls end" },
        aside(found.length ? `${count(start + 1)} to ${count(start + page.length)} of ${count(found.length)}` : "No task matches"),
        found.length > PAGE_ROWS && [turn("Previous", -1, start > 0), turn("Next", 1, start + PAGE_ROWS < found.length)]));
  }

  const filters = [["", "All tasks"], ...Object.entries(OUTCOMES).map(([name, [title]]) => [name, title])]
    .filter(([name]) => !name || tasks.some((task) => task.outcome === name));
  filters.push(["signal", "Rewards differ"], ["transcripts", "With transcripts"]);
  drawListing();
  viewer.append(...transcripts(current(), data.transcripts));
  return [
    h("section", { class: "card" },
      h("div", { class: "controls" },
        h("input", { type: "search", placeholder: "Search ids and tags", "aria-label": "Search tasks", value: choice.search, oninput: (event) => change({ search: event.target.value }) }),
        h("select", { "aria-label": "Kind of task", onchange: (event) => change({ outcome: event.target.value }) },
          filters.map(([value, title]) => h("option", { value, selected: value === choice.outcome && "" }, title)))),
      listing),
    leftOut(data),
    viewer,
  ];
}

const cellClass = (name) => ["task_id", "outcome", "tags"].includes(name) && "text";

function isWanted(task) {
  const kinds = { "": true, signal: task.signal, transcripts: task.episodes, [task.outcome]: true };
  return kinds[choice.outcome] && `${task.task_id} ${task.tags ?? ""}`.toLowerCase().includes(choice.search.toLowerCase());
}

function inChosenOrder(left, right) {
  const [a, b] = [left[choice.sort], right[choice.sort]];
  if (absent(a) || absent(b)) return absent(a) - absent(b);
  return (choice.rising ? 1 : -1) * (typeof a === "string" ? naturally(a, b) : a - b) || left.place - right.place;
}

function leftOut({ table, transcripts }) {
  const { shown, left_out, tasks_left_out, file } = transcripts;
  const sentences = [
    left_out && `This page holds ${plural(shown, "transcript")}: first the best, the worst and a failed rollout of each task, taking each kind of task in turn.`,
    left_out && `It leaves out ${count(left_out)}: ${tasks_left_out ? `every rollout of ${plural(tasks_left_out, "task")} (choose “With transcripts” to see the others), and ` : ""}rollouts between a task's best and worst. All are in ${file}.`,
    table.left_out && `The table leaves out ${plural(table.left_out, "task")}; all are in tasks.jsonl.`,
  ].filter(Boolean);
  return sentences.length > 0 && h("p", { id: "left-out", class: "soft small" }, sentences.join(" "));
}

function transcripts(task, { texts, file }) {
  const identity = JSON.stringify([task.key, task.episodes?.map((episode) => [episode.rollout, episode.reward, episode.messages.length])]);
  if (choice.shown.identity === identity) return choice.shown.nodes;
  const nodes = [h("h2", {}, `Task ${visible(task.task_id)}`)];
  if (task.episodes) {
    const ranked = [...task.episodes].sort((a, b) => (b.reward ?? -Infinity) - (a.reward ?? -Infinity) || a.rollout - b.rollout);
    const last = Math.max(1, ranked.findLastIndex((episode) => episode.reward !== null));
    nodes.push(
      h("details", {}, h("summary", {}, "The task's data"), h("pre", { class: "card" }, visible(texts[ranked[0].task]))),
      grid("wide", pane(ranked, 0, texts), ranked.length > 1 && pane(ranked, last, texts)));
  } else {
    nodes.push(aside(`Its transcripts were left out to keep this page small. They are in ${file}.`));
  }
  choice.shown = { identity, nodes };
  return nodes;
}

function pane(ranked, place, texts) {
  const episode = ranked[place];
  const rewards = ranked.map((other) => other.reward).filter((reward) => reward !== null);
  const standing = episode.reward === null ? "Failed rollout"
    : number(rewards[0]) === number(rewards.at(-1)) ? "Rollout"
    : episode.reward === rewards[0] ? "Best rollout"
    : episode.reward === rewards.at(-1) ? "Worst rollout" : "Rollout";
  const node = h("section", { class: "card pane" },
    h("div", { class: "controls" },
      h("h3", {}, standing),
      h("select", { "aria-label": "Rollout", onchange: (event) => node.replaceWith(pane(ranked, +event.target.value, texts)) },
        ranked.map((other, value) => h("option", { value, selected: value === place && "" },
          `#${other.rollout} · ${other.reward === null ? "failed" : `reward ${number(other.reward)}`}`)))),
    h("div", { class: "chips" },
      chip(episode.stop_reason.replaceAll("_", " "), episode.failure ? "bad" : ""),
      Object.entries(episode.components).map(([name, value]) => chip(`${name} ${number(value)}`, signTone(value)))),
    episode.messages.map((shown) => message(shown, texts)),
    episode.failure && h("pre", { class: "message failure" }, visible(episode.failure)));
  return node;
}

const signTone = (value) => (value > 0 ? "good" : value < 0 ? "bad" : "");

function message({ role, text, reasoning, calls = [], reward, cut, fresh }, texts) {
  const folded = (title, body) => h("details", {}, h("summary", {}, title), h("pre", {}, body));
  const body = visible(texts[text]);
  return [
    fresh && h("p", { class: "break soft small" }, "The context starts again here"),
    (body || role !== "system") && h("div", { class: role === "assistant" ? "message assistant" : "message" },
      h("div", { class: "who" }, role, reward && chip(`reward ${number(reward)}`, signTone(reward)), cut && chip("cut at the token limit", "warn")),
      !absent(reasoning) && folded("Reasoning", visible(texts[reasoning])),
      role !== "assistant" && body.length > FOLDED_AFTER
        ? folded(`${body.slice(0, 120)}… (${count(body.length)} characters)`, body)
        : body && h("pre", {}, body),
      calls.map(([name, args]) => h("pre", { class: "call" }, h("b", {}, visible(texts[name]) || "unreadable call"), " ", visible(texts[args])))),
  ];
}
