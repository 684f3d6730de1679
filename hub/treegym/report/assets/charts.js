// Charts as SVG, drawn at the width they are given so that their text keeps its size.

const MARGIN = { left: 44, right: 10, top: 8, bottom: 22 };

function chart(label, height, draw) {
  const holder = h("div", { class: "chart", style: `height:${height}px` });
  const observer = new ResizeObserver(() => {
    if (!holder.isConnected) return observer.disconnect();
    const width = Math.max(180, holder.clientWidth);
    holder.replaceChildren(s("svg", { width, height, role: "img", "aria-label": label }, draw(width, height)));
  });
  observer.observe(holder);
  return holder;
}

const scale = (low, high, from, to) => (value) =>
  high === low ? (from + to) / 2 : from + ((value - low) / (high - low)) * (to - from);

// Round values that cover low to high.
function ticks(low, high, wanted, smallest = 0) {
  if (high - low <= 1e-6 * Math.abs(high)) [low, high] = low ? [Math.min(0, low), Math.max(0, high)] : [0, 1];
  const rough = (high - low) / wanted;
  const power = 10 ** Math.floor(Math.log10(rough));
  const step = Math.max(smallest, power * [1, 2, 5, 10].find((factor) => factor * power >= rough * 0.999));
  const first = Math.floor(low / step + 1e-9);
  return Array.from({ length: Math.ceil(high / step - 1e-9) - first + 1 }, (_, i) => (first + i) * step);
}

function yAxis(marks, width, height, format) {
  const y = scale(marks[0], marks.at(-1), height - MARGIN.bottom, MARGIN.top);
  const rules = marks.map((mark) => [
    s("line", { class: "rule", x1: MARGIN.left, x2: width - MARGIN.right, y1: y(mark), y2: y(mark) }),
    s("text", { x: MARGIN.left - 7, y: y(mark) + 4, "text-anchor": "end" }, format(mark)),
  ]);
  return [y, rules];
}

const xLabel = (x, height, text) => s("text", { x, y: height - 5, "text-anchor": "middle" }, text);
const SHARE_MARKS = [0, 0.25, 0.5, 0.75, 1];

// bars: [{label, value, tip, tone}]
function barChart(label, bars, { shares = false } = {}) {
  return chart(label, 160, (width, height) => {
    const marks = shares ? SHARE_MARKS : ticks(0, Math.max(...bars.map((bar) => bar.value)), 4, 1);
    const [y, rules] = yAxis(marks, width, height, shares ? percent : number);
    const slot = (width - MARGIN.left - MARGIN.right) / bars.length;
    const thickness = Math.min(44, slot * 0.8);
    const every = Math.ceil((8 + 7 * Math.max(...bars.map((bar) => bar.label.length))) / slot);
    return [rules, bars.map((bar, i) => {
      const middle = MARGIN.left + slot * (i + 0.5);
      const tall = bar.value && Math.max(1.5, y(0) - y(bar.value));
      return s("g", tooltip(() => bar.tip),
        s("rect", { x: middle - slot / 2, width: slot, height, fill: "transparent" }),
        s("rect", { class: `solid ${bar.tone ?? "good"}`, x: middle - thickness / 2, y: y(0) - tall, width: thickness, height: tall, rx: 2 }),
        i % every === 0 && xLabel(middle, height, bar.label));
    })];
  });
}

// lines: [{name, tone, points: [[x, y]]}], with whole numbers for x.
function lineChart(label, lines, { shares = false, xName = "step", height = 160 } = {}) {
  const format = shares ? percent : number;
  const [xs, ys] = [0, 1].map((axis) => lines.flatMap((line) => line.points.map((point) => point[axis])));
  const [first, last] = [Math.min(...xs), Math.max(...xs)];
  const drawing = chart(label, height, (width) => {
    const marks = shares ? SHARE_MARKS : ticks(Math.min(...ys), Math.max(...ys), height > 200 ? 6 : 4);
    const [y, rules] = yAxis(marks, width, height, format);
    const x = scale(first, last, MARGIN.left + 6, width - MARGIN.right - 6);
    const nearest = (line, at) => line.points.reduce((a, b) => (Math.abs(x(b[0]) - at) < Math.abs(x(a[0]) - at) ? b : a));
    const describe = (event) => lines.map((line) => {
      const [at, value] = nearest(line, event.clientX - event.target.getBoundingClientRect().left);
      return `${line.name} at ${xName} ${count(at)}: ${format(value)}`;
    }).join("\n");
    const xMarks = first === last ? [first] : ticks(first, last, width / 60, 1).filter((at) => at >= first && at <= last);
    return [
      rules,
      xMarks.map((at) => xLabel(x(at), height, number(at))),
      lines.map(({ tone, points }) => s("g", { class: tone },
        s("polyline", { class: "stroke", points: points.map(([at, value]) => `${x(at)},${y(value)}`).join(" ") }),
        points.length <= 16 && points.map(([at, value]) => s("circle", { class: "solid", cx: x(at), cy: y(value), r: 3 })))),
      s("rect", { width, height, fill: "transparent", ...tooltip(describe) }),
    ];
  });
  return [drawing, lines.length > 1 && legend(lines.map((line) => [line.name, line.tone]))];
}

// rows: [{name, tone, value, interval}], each a dot on the one reward scale.
function rangeChart(label, rows, ends) {
  const values = [...ends, ...rows.flatMap((row) => [row.value, ...(row.interval ?? [])])];
  return chart(label, 26 * rows.length + 20, (width, height) => {
    const x = scale(Math.min(...values), Math.max(...values), 96, width - 58);
    return [
      ends.map((end) => [s("line", { class: "rule", x1: x(end), x2: x(end), y2: height - 18 }), xLabel(x(end), height, number(end))]),
      rows.map((row, i) => s("g", { class: row.tone, transform: `translate(0 ${26 * i + 13})` },
        s("text", { y: 4 }, row.name),
        s("line", { class: "rule", x1: 96, x2: width - 58 }),
        row.interval && s("line", { class: "stroke", x1: x(row.interval[0]), x2: x(row.interval[1]), style: "stroke-width:6;opacity:.35" }),
        s("circle", { class: "solid", cx: x(row.value), r: 5 }),
        s("text", { x: width, y: 4, "text-anchor": "end" }, number(row.value)))),
    ];
  });
}
