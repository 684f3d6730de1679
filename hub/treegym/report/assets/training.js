// The page of a training run: its curves, one step's token tree, and some recent rollouts.

const LEADING_CURVES = ["loss", "entropy", "grad_norm", "logprob_gap"];

function trainingPage(data) {
  const { curves, settings } = data;
  const { reward, eval_reward, eval_success, raw_tokens, tree_tokens } = curves;
  const lastStep = settings.steps + (settings.warm_start?.steps ?? 0);
  const progress = absent(data.step) ? "no step yet" : `step ${count(data.step)}${lastStep ? ` of ${count(lastStep)}` : ""}`;
  const lines = (...specs) => specs.filter(([, , curve]) => curve).map(([name, tone, { points }]) => ({ name, tone, points }));
  const rewards = lines(["Training", "good", reward], ["Evaluation", "second", eval_reward]);
  const tokens = lines(["One sequence at a time", "faint", raw_tokens], ["Token tree", "good", tree_tokens]);
  const others = [...new Set([...LEADING_CURVES, ...Object.keys(curves)])]
    .filter((name) => curves[name] && !["reward", "eval_reward", "raw_tokens", "tree_tokens"].includes(name));
  const smoothing = reward?.averaged_over > 1 && `Each point is the mean of ${count(reward.averaged_over)} steps`;
  const tasks = taskSection(data, null);
  return [
    masthead("training", data.names.join(", ") || "Training run", [data.model, progress], data.step < lastStep && chip("Unfinished", "warn")),
    data.warnings.length > 0 && h("section", { class: "card verdict warn" }, h("ul", {}, data.warnings.map((warning) => h("li", {}, warning)))),
    rewards.length > 0 && tiles(
      reward && ["Training reward", number(reward.last), `from ${number(reward.first)}`],
      eval_reward && ["Evaluation reward", number(eval_reward.last), `from ${number(eval_reward.first)}`],
      eval_success && ["Solved in evaluation", percent(eval_success.last), `from ${percent(eval_success.first)}`],
      curves.entropy && ["Entropy", number(curves.entropy.last), `from ${number(curves.entropy.first)}`],
      tree_tokens?.sum > 0 && raw_tokens?.sum > tree_tokens.sum && ["Tree training", `${(raw_tokens.sum / tree_tokens.sum).toFixed(1)}×`, `fewer tokens: ${number(raw_tokens.sum - tree_tokens.sum)} saved`]),
    rewards.length > 0 ? card("Reward", smoothing || "By step", lineChart("Reward", rewards, { height: 260 })) : aside("Curves appear after the first step."),
    data.tree?.segments.length > 0 && treeCard(data.tree),
    others.length + tokens.length > 0 && h("h2", {}, "Curves"),
    grid("fill",
      tokens.length > 0 && card("Tokens a step", `Now ${number(tree_tokens?.last)}`, lineChart("Tokens a step", tokens, { height: 120 })),
      others.map((name) => card(words(name), `Now ${number(curves[name].last)}`, lineChart(name, lines([name, "good", curves[name]]), { height: 120 })))),
    tasks.length > 0 && [h("h2", {}, "Recent rollouts"), tasks],
  ];
}
