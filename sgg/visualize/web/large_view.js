// The large view of one graph: its photo, all its relations and objects, and the minimum score.

const scoreOf = (scores, row) => scores ? [element("span", {className: "score"}, scores[row].toFixed(3))] : [];
const highlighted = (isMarked, parts) => element(isMarked ? "mark" : "span", {}, parts);

function relationLine(hit, row) {
  return [highlighted(hit.rows.includes(row), triplet(hit.graph, row)), ...scoreOf(hit.graph.scores, row)];
}

// Returns an object's name with its attributes.
function described(graph, object) {
  const attributes = graph.attributes?.[object] ?? [];
  return [...objectName(graph, object), attributes.length ? ` (${attributes.join(", ")})` : ""];
}

// Returns the rows of the relations that match the search, then the others, best first.
function matchesFirst(hit) {
  return [...hit.rows, ...[...hit.graph.pairs.keys()].filter((row) => !hit.rows.includes(row))];
}

// Returns what a picture draws: the first relations of `rows`, and enough objects to name `top`.
function sceneOf(hit, rows, objects, top) {
  const scores = hit.graph.objectScores;
  const drawn = rows.slice(0, top);
  const ends = new Set([...hit.objects, ...drawn.flatMap((row) => hit.graph.pairs[row])]);
  const others = objects.filter((object) => !ends.has(object));
  if (scores) others.sort((a, b) => scores[b] - scores[a]);
  return {
    rows: drawn,
    objects: others.slice(0, Math.max(top - ends.size, 0)),
    markedRows: hit.rows,
    markedObjects: hit.objects.filter((object) => objects.includes(object)).slice(0, top),
  };
}

// Fills the dialog with a hit, and returns the function that shows it for an object (or null) and
// a minimum score. `choose` is called with the object that the user picks, or null for none.
function largeView(hit, top, choose) {
  const {graph} = hit;
  const figure = picture(graph, {rows: []}, "var(--tallest)");
  const caption = element("p", {id: "drawn", className: "quiet"});
  byId("title").textContent = graph.id;
  byId("stage").replaceChildren(figure, caption, ...diagram(graph));
  byId("slider").hidden = !graph.scores;
  let chosen = null, pinned = null, alone = null, scene = null;

  const toggle = (object) => choose(object === chosen ? null : object);
  figure.onclick = (event) => {
    const object = event.target.closest("[data-object]")?.dataset.object;
    toggle(object === undefined ? null : Number(object));
  };
  const objectButtons = graph.labels.map((_, object) => element("button",
    {className: "button", onclick: () => toggle(object)},
    highlighted(hit.objects.includes(object), described(graph, object)), " ", scoreOf(graph.objectScores, object)));
  byId("objects").replaceChildren(element("div", {}, objectButtons));
  byId("all").onclick = () => {
    choose(null);
    (byId("relations").querySelector("button") ?? byId("close")).focus();
  };

  function showOnly(row) {
    if (row === alone) return;  // redrawing between the press and the release would lose a click
    alone = row;
    figure.show(row === null ? scene : {rows: [row], markedRows: hit.rows, idle: scene.idle});
  }

  function relationItem(row) {
    const button = element("button", {ariaPressed: "false"}, relationLine(hit, row));
    button.onpointermove = button.onfocus = () => showOnly(row);
    button.onpointerleave = button.onblur = () => showOnly(pinned);
    button.onclick = () => {
      pinned = pinned === row ? null : row;
      byId("relations").querySelector("[aria-pressed=true]")?.setAttribute("aria-pressed", false);
      button.ariaPressed = pinned === row;
      showOnly(pinned);
    };
    return element("li", {}, button);
  }

  return (object, least) => {
    const isNewObject = object !== chosen;
    [chosen, pinned, alone] = [object, null, null];
    const passes = (scores, row) => !scores || scores[row] >= least;
    const own = matchesFirst(hit).filter((row) => chosen === null || graph.pairs[row].includes(chosen));
    const rows = own.filter((row) => passes(graph.scores, row));
    const objects = [...graph.labels.keys()].filter((each) => each === chosen || passes(graph.objectScores, each));
    scene = {...sceneOf(hit, rows, objects, top), idle: objects};
    if (chosen !== null) Object.assign(scene, {objects: [], markedObjects: [chosen]});
    figure.show(scene);

    const some = (part, all, noun) => (part.length < all.length ? `${part.length} of ` : "") + counted(all.length, noun);
    caption.textContent = rows.length > top
      ? `Arrows show the first ${top}. Choose a relation or an object to see its own.`
      : "Choose a relation or an object to see it alone.";
    byId("least").value = least;
    byId("least-shown").value = least.toFixed(2);
    byId("listed").textContent = some(rows, own, "relation") + (chosen === null ? "" : ` of ${graph.names[chosen]}`);
    byId("chosen").hidden = chosen === null;
    byId("about").replaceChildren(...chosen === null ? [] : [...described(graph, chosen), " ", ...scoreOf(graph.objectScores, chosen)]);
    byId("relations").replaceChildren();
    for (const row of rows) byId("relations").append(relationItem(row));
    byId("objects-listed").textContent = some(objects, graph.labels, "object");
    const passing = new Set(objects);
    objectButtons.forEach((button, each) => Object.assign(button, {hidden: !passing.has(each), ariaPressed: each === chosen}));
    if (isNewObject && chosen !== null) {
      byId("lists").scrollTop = 0;
      byId("all").focus({preventScroll: true});
    }
    if (byId("lists").contains(document.activeElement)) document.activeElement.scrollIntoView({block: "nearest"});
  };
}
