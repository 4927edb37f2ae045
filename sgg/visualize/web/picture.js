// A photo with its boxes and arrows. It is laid out at its size on the screen, so the lettering
// stays legible at any width.

const BOX_UNITS = 1000;
const TAG_HEIGHT = 18;
const LONGEST_TAG = 26;
const FEW = 4;  // arrows, whose predicates are written even where there is no room

const byId = (id) => document.getElementById(id);
const counted = (n, noun) => `${n.toLocaleString("en")} ${noun}${n === 1 ? "" : "s"}`;
const clamp = (value, low, high) => Math.max(low, Math.min(value, high));

function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  for (const child of children.flat()) made.append(child);
  return made;
}

function shape(tag, attributes, ...children) {
  const made = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  for (const child of children.flat()) made.append(child);
  return made;
}

const ruler = document.createElement("canvas").getContext("2d");
ruler.font = "12px system-ui, sans-serif";

// Returns the text with its middle cut out if it is long, and the size of a tag that holds it.
function measured(text) {
  const letters = [...text];
  if (letters.length > LONGEST_TAG) letters.splice(LONGEST_TAG - 9, letters.length - LONGEST_TAG + 1, "…");
  text = letters.join("");
  return {text, width: ruler.measureText(text).width + 8, height: TAG_HEIGHT};
}

function overlap(a, b) {
  const across = Math.min(a.x + a.width, b.x + b.width) - Math.max(a.x, b.x);
  const down = Math.min(a.y + a.height, b.y + b.height) - Math.max(a.y, b.y);
  return Math.max(across, 0) * Math.max(down, 0);
}

// Returns the tag at the first of these corners that is free, or else at the least covered.
function bestSpot(tag, corners, bounds, taken) {
  let best = null;
  for (const [x, y] of corners) {
    const spot = {
      ...tag,
      x: clamp(x, 0, bounds.width - tag.width),
      y: clamp(y, 0, bounds.height - tag.height),
    };
    spot.covered = taken.reduce((sum, other) => sum + overlap(spot, other), 0);
    if (!best || spot.covered < best.covered) best = spot;
    if (!best.covered) break;
  }
  return best;
}

// Returns corners for a tag on rings round a point, nearest first.
function around([x, y], tag) {
  return [1, 2, 3, 4, 5, 6].flatMap((ring) => [0, 4, 2, 6, 1, 3, 5, 7].map((eighth) => [
    x - tag.width / 2 + 1.5 * ring * TAG_HEIGHT * Math.sin(eighth * Math.PI / 4),
    y - tag.height / 2 - 1.1 * ring * TAG_HEIGHT * Math.cos(eighth * Math.PI / 4),
  ]));
}

const centre = (area) => [area.x + area.width / 2, area.y + area.height / 2];

// Returns an object's name after a patch of its colour.
function objectName(graph, object) {
  const dot = element("span", {className: "dot"});
  dot.style.background = graph.colours[object];
  return [dot, graph.names[object]];
}

function triplet(graph, row) {
  const [subject, object] = graph.pairs[row];
  return [...objectName(graph, subject), ` ${graph.predicates[row]} `, ...objectName(graph, object)];
}

function diagram(graph) {
  if (!graph.diagram) return [];
  // The markup is sgg's own drawing, whose names an XML library has escaped.
  const drawn = element("div", {className: "diagram", innerHTML: graph.diagram});
  return [element("details", {}, element("summary", {}, "Diagram"), drawn)];
}

const resizing = new ResizeObserver((entries) => {
  for (const {target} of entries) target.isConnected ? target.redraw() : resizing.unobserve(target);
});

// Returns the figure of a graph. Its method `show` changes the scene, which has:
//   rows           the relations to draw as arrows
//   objects        the objects to name, besides the arrows' ends
//   idle           objects that only get a faint box
//   markedRows, markedObjects   those to highlight
function picture(graph, scene, tallest) {
  // A very thin photo is stretched, or it would have no room for a name.
  const ratio = clamp(graph.size[0] / graph.size[1], 0.4, 5);
  const layer = shape("svg", {role: "img", "aria-label": `Scene graph of ${graph.id}`});
  const frame = element("div", {className: "picture"}, layer);
  Object.assign(frame.style, {aspectRatio: ratio, width: `calc(${tallest} * ${ratio})`});
  const figure = element("figure", {}, frame);
  const warn = (text) => figure.append(element("figcaption", {className: "alert"}, text));
  if (graph.note) warn(graph.note);
  if (graph.photo) {
    const photo = element("img", {alt: "", loading: "lazy", src: graph.photo});
    photo.onerror = () => {
      photo.remove();
      warn("This photo is a file in the page's own folder, and is not here.");
    };
    frame.prepend(photo);
  }
  frame.redraw = () => layer.replaceChildren(
    ...overlay(graph, scene, {width: frame.clientWidth, height: frame.clientHeight}),
  );
  resizing.observe(frame);
  figure.show = (next) => {
    scene = next;
    frame.redraw();
  };
  return figure;
}

function overlay(graph, {rows, objects = [], idle = [], markedRows = [], markedObjects = []}, bounds) {
  const named = new Set([...markedObjects, ...rows.flatMap((row) => graph.pairs[row]), ...objects]);
  const areas = new Map([...named, ...idle].map((object) => {
    const [x, y, right, bottom] = graph.boxes[object].map(
      (value, side) => clamp(value / BOX_UNITS, 0.003, 0.997) * (side % 2 ? bounds.height : bounds.width),
    );
    return [object, {x, y, width: Math.max(right - x, 1), height: Math.max(bottom - y, 1)}];
  }));
  const size = (object) => areas.get(object).width * areas.get(object).height;
  const smallestFirst = [...areas.keys()].sort((a, b) => size(a) - size(b));
  const [boxes, lines, tags, taken] = [[], [], [], []];

  // A tag that has an anchor may stray from it, on a dotted line. Any other may be left out.
  function addTag(tag, corners, anchor, colour, attributes) {
    const spot = bestSpot(tag, anchor ? [...corners, ...around(anchor, tag)] : corners, bounds, taken);
    if (!anchor && spot.covered) return;
    const [x, y] = centre(spot);
    taken.push(spot);
    if (anchor && !corners.some(([left, top]) => Math.hypot(left - spot.x, top - spot.y) < 1)) {
      lines.push(shape("path", {class: "arrow", d: `M${anchor}L${x},${y}`, stroke: colour, "stroke-dasharray": 2}));
    }
    tags.push(shape("g", attributes,
      shape("rect", {x: spot.x, y: spot.y, width: spot.width, height: spot.height, rx: 3, fill: colour}),
      shape("text", {x, y}, tag.text)));
  }

  for (const object of smallestFirst) {
    const area = areas.get(object), colour = graph.colours[object];
    const state = markedObjects.includes(object) ? "marked" : named.has(object) ? "" : "idle";
    // The smallest box lies on top, and so takes the click.
    boxes.unshift(shape("g", {class: `object ${state}`, "data-object": object},
      shape("title", {}, graph.names[object]),
      named.has(object) ? shape("rect", {...area, class: "halo"}) : [],
      shape("rect", {...area, class: "box", stroke: colour})));
    if (!named.has(object)) continue;
    const tag = measured(graph.names[object]), bottom = area.y + area.height;
    const corners = [area.y - TAG_HEIGHT, area.y, bottom, bottom - TAG_HEIGHT].flatMap(
      (y) => [[area.x, y], [area.x + area.width - tag.width, y]],
    );
    const attributes = {class: `tag ${state}`, "data-object": object};
    addTag(tag, corners, [area.x, area.y], colour, attributes);
  }

  const pairs = new Map();
  for (const row of rows) {
    const key = String(graph.pairs[row]);
    pairs.set(key, [...pairs.get(key) ?? [], row]);
  }
  for (const own of pairs.values()) {
    const [subject, object] = graph.pairs[own[0]], colour = graph.colours[subject];
    const stateOf = (some) => some.some((row) => markedRows.includes(row)) ? "marked" : "";
    const {path, head, at} = arrow(centre(areas.get(subject)), centre(areas.get(object)));
    lines.push(shape("g", {class: `arrow ${stateOf(own)}`},
      shape("path", {class: "halo", d: path + head}),
      shape("path", {d: path + head, fill: "none", stroke: colour, "stroke-width": 2})));
    taken.push({x: at(1)[0] - 8, y: at(1)[1] - 8, width: 16, height: 16});  // keeps the head in sight
    for (const row of own) {
      const tag = measured(graph.predicates[row]);
      const corners = [0.5, 0.35, 0.65, 0.2].map(at).map(([x, y]) => [x - tag.width / 2, y - TAG_HEIGHT / 2]);
      const isNeeded = rows.length <= FEW || (markedRows.length <= FEW && markedRows.includes(row));
      addTag(tag, corners, isNeeded && at(0.5), colour, {class: `predicate ${stateOf([row])}`});
    }
  }
  return [...boxes, ...lines, ...tags];
}

// Returns a curve that bends to its left, so that two opposite arrows lie apart.
function arrow([x1, y1], [x2, y2]) {
  const length = Math.hypot(x2 - x1, y2 - y1), bend = Math.max(0.18 * length, 45 - length / 2);
  const [dx, dy] = length ? [(x2 - x1) / length, (y2 - y1) / length] : [1, 0];
  const [x, y] = [(x1 + x2) / 2 + bend * dy, (y1 + y2) / 2 - bend * dx];
  const back = Math.atan2(y - y2, x - x2);
  const barb = (turn) => [x2 + 10 * Math.cos(back + turn), y2 + 10 * Math.sin(back + turn)];
  const between = (t, a, b, c) => (1 - t) ** 2 * a + 2 * t * (1 - t) * b + t ** 2 * c;
  return {
    path: `M${x1},${y1}Q${x},${y} ${x2},${y2}`,
    head: `M${barb(0.45)}L${x2},${y2}L${barb(-0.45)}`,
    at: (t) => [between(t, x1, x, x2), between(t, y1, y, y2)],
  };
}
