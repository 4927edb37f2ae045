// The report's sortable table, its plot of recall against frequency, and its worst images.

const report = JSON.parse(byId("data").textContent);

function makeSortable(table) {
  const headers = [...table.tHead.rows[0].cells];
  for (const [column, header] of headers.entries()) {
    header.replaceChildren(element("button", {}, header.textContent));
    header.onclick = () => {
      const isNumeric = header.classList.contains("number");
      const descending = header.ariaSort ? header.ariaSort === "ascending" : isNumeric;
      for (const other of headers) other.ariaSort = null;
      header.ariaSort = descending ? "descending" : "ascending";
      const groups = Object.keys(GROUP_COLOURS);
      const key = (row) => {
        const text = row.cells[column].textContent;
        if (header.textContent === "group") return groups.indexOf(text);
        return isNumeric ? Number(text.replaceAll(",", "")) : text;
      };
      const order = (a, b) => typeof a === "string" ? a.localeCompare(b) : a - b;
      const rows = [...table.tBodies[0].rows].map((row) => [key(row), row]);
      rows.sort(([a], [b]) => descending ? order(b, a) : order(a, b));
      for (const [, row] of rows) table.tBodies[0].append(row);
    };
  }
}

const GROUP_COLOURS = {head: "#1668c9", body: "#1a8535", tail: "#c75b00"};
const MAX_NAMED = 150;
const MARGIN = {left: 34, right: 14, top: 12, bottom: 24};
const REACH = 30;  // from the pointer to a dot, in pixels

function drawPlot(holder) {
  const width = holder.clientWidth, height = width < 600 ? 320 : 440;
  const bounds = {width, height: height - MARGIN.bottom};
  // A predicate that training never saw stands at 0, half a power of ten before 1.
  const power = (count) => count ? Math.log10(count) : -0.5;
  const powers = report.points.map((point) => power(point.count)).sort((a, b) => a - b);
  const [low, high] = [Math.max(Math.floor(powers[0]), -0.5) - 0.15, powers.at(-1) + 0.35];
  const across = (count) => MARGIN.left + (width - MARGIN.left - MARGIN.right) * (power(count) - low) / (high - low);
  const down = (recall) => MARGIN.top + (bounds.height - MARGIN.top - 10) * (1 - recall / 100);

  const line = (d) => shape("path", {d, stroke: "#e4e7eb"});
  const text = (x, y, anchor, words) => shape("text", {x, y, "text-anchor": anchor, fill: "#3e4c59"}, words);
  const parts = [0, 20, 40, 60, 80, 100].flatMap((recall) => [
    line(`M${MARGIN.left},${down(recall)}H${width}`), text(MARGIN.left - 6, down(recall), "end", recall),
  ]);
  const ticks = [0, ...Array.from({length: 10}, (_, n) => 10 ** n)];
  for (const count of ticks.filter((tick) => low < power(tick) && power(tick) < high)) {
    const name = count.toLocaleString("en", {notation: width < 600 ? "compact" : "standard"});
    parts.push(line(`M${across(count)},0V${bounds.height}`), text(across(count), height - 12, "middle", name));
  }

  const dots = report.points.map((point) => ({...point, x: across(point.count), y: down(point.recall)}));
  const taken = dots.map(({x, y}) => ({x: x - 3, y: y - 3, width: 6, height: 6}));
  taken.push({x: 0, y: 0, width: MARGIN.left, height});
  for (const dot of dots.slice(0, MAX_NAMED)) {
    const tag = {...measured(dot.name), height: 13}, y = dot.y - 6.5;
    const spot = bestSpot(tag, [[dot.x + 3.5, y], [dot.x - 3.5 - tag.width, y]], bounds, taken);
    if (spot.covered) continue;
    taken.push(spot);
    parts.push(text(...centre(spot), "middle", tag.text));
  }
  const circles = dots.map((dot) => shape("circle",
    {cx: dot.x, cy: dot.y, r: 4, fill: GROUP_COLOURS[dot.group], opacity: 0.85},
    shape("title", {}, dot.name)));
  const ring = shape("circle", {r: 0, fill: "none", stroke: "#1f2933", "stroke-width": 2, "pointer-events": "none"});
  const plot = shape("svg", {width, height, role: "img", "aria-label": "Recall against frequency"}, parts, circles, ring);
  holder.replaceChildren(plot);

  // Rare predicates often share a place, so one choice can name several.
  const places = new Map();
  for (const dot of dots) {
    const key = `${dot.count} ${dot.recall}`;
    places.has(key) ? places.get(key).names.push(dot.name) : places.set(key, {...dot, names: [dot.name]});
  }
  const stops = [...places.values()].sort((a, b) => a.x - b.x || a.y - b.y);
  let chosen = null;
  function choose(stop) {
    chosen = stop;
    for (const [name, value] of Object.entries({cx: stop.x, cy: stop.y, r: 8})) ring.setAttribute(name, value);
    byId("dot").textContent =
      `${stop.names.join(", ")}: ${counted(stop.count, "relation")}, recall ${stop.recall.toFixed(2)}%`;
  }
  plot.onpointermove = plot.onpointerdown = (event) => {
    const {left, top} = plot.getBoundingClientRect();
    const distance = ({x, y}) => Math.hypot(left + x - event.clientX, top + y - event.clientY);
    const nearest = stops.reduce((a, b) => distance(b) < distance(a) ? b : a);
    if (distance(nearest) < REACH) choose(nearest);
  };
  holder.onkeydown = (event) => {
    const step = {ArrowLeft: -1, ArrowRight: 1}[event.key];
    if (!step || event.altKey) return;
    event.preventDefault();
    choose(stops.at((chosen ? stops.indexOf(chosen) + step : Math.min(step, 0)) % stops.length));
  };
}

function drawSide(holder, graph, marked) {
  const rows = [...graph.pairs.keys()].slice(0, report.top);
  const objects = [...graph.labels.keys()].slice(0, rows.length ? 0 : report.top);
  const scene = {rows, objects: [...objects, ...graph.alsoNamed], markedRows: rows.slice(0, marked)};
  holder.append(picture(graph, scene, "480px"), ...diagram(graph));
}

makeSortable(byId("predicates"));
byId("legend").append(...Object.entries(GROUP_COLOURS).flatMap(([group, colour]) => {
  const dot = element("span", {className: "dot"});
  dot.style.background = colour;
  return [dot, `${group} `];
}));
let plotWidth = 0;
new ResizeObserver(() => {
  if (plotWidth !== (plotWidth = byId("plot").clientWidth)) drawPlot(byId("plot"));
}).observe(byId("legend").parentNode);
for (const [index, article] of [...document.querySelectorAll("article")].entries()) {
  const {truth, prediction, missed} = report.worst[index];
  drawSide(article.querySelector(".truth"), truth, missed);
  drawSide(article.querySelector(".prediction"), prediction, 0);
}
