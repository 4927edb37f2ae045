// The gallery: its search box and cards. The address holds all state, so that it survives a
// reload, a link and Back.

const STEP = 24;  // cards
const TYPING_PAUSE = 1500;  // milliseconds, after which more letters are a new step for Back
const SUGGESTED = 6;

const settings = JSON.parse(byId("settings").textContent);
const graphs = byId("graphs").textContent.split("\n").filter(Boolean).map((line) => JSON.parse(line));
const dialog = byId("view");

let state = {};  // q, photo, object, least
let hits = [];  // as `searchGraphs` returns them
let view = null;

function stateOfAddress() {
  const given = new URLSearchParams(location.hash.slice(1));
  return {
    q: given.get("q") ?? "",
    photo: given.get("photo"),
    object: /^\d+$/.test(given.get("object")) ? given.get("object") - 1 : null,
    least: clamp(Number(given.get("least")) || 0, 0, 1),
  };
}

function address({q, photo, object, least}) {
  const parts = new URLSearchParams();
  if (q) parts.set("q", q);
  if (photo !== null) parts.set("photo", photo);
  if (object !== null) parts.set("object", object + 1);
  if (least) parts.set("least", least);
  return `#${parts}`;
}

// Shows a changed state, as a new step for Back or in place of this one.
function go(changes, {isNewStep = false} = {}) {
  const next = {...state, ...changes};
  if (isNewStep) history.pushState({opensView: next.photo !== null}, "", address(next));
  else history.replaceState(history.state, "", address(next));
  show(next);
}

function show(next) {
  const last = state;
  state = next;
  if (byId("search").value !== state.q) byId("search").value = state.q;
  if (state.q !== last.q) search();
  if (state.q !== last.q || state.photo !== last.photo) open(last.photo);
  view?.(state.object < view.objects ? state.object : null, state.least);
  document.title = [state.photo, state.q.trim(), "Scene graphs"].filter(Boolean).join(" – ");
}

// A page of search results marks what that search found.
function plainHit(graph) {
  const rows = graph.found ?? [];
  return {graph, rows, objects: [...new Set(rows.flatMap((row) => graph.pairs[row]))], alone: []};
}

const folded = (text) => text.normalize("NFKC").toLowerCase();

function search() {
  const text = state.q.trim(), byIdOnly = /^id:/i.test(text);
  const part = folded(byIdOnly ? text.slice(3).trim() : text);
  const named = graphs.filter((graph) => folded(graph.id).includes(part));
  let reading = "", hint = [];
  if (!text || byIdOnly) {
    hits = named.map(plainHit);
    if (settings.query) reading = `The results of the search “${settings.query}”, the best first.`;
  } else {
    ({hits, reading} = searchGraphs(text, graphs));
    if (!hits.length && named.length) {
      hits = named.map(plainHit);
      reading = "No graph has that, but these have it in their ids.";
    } else if (named.length) {
      hint = [`It is also in ${counted(named.length, "id")}.`, searchLink(`id:${text}`)];
    } else if (!hits.length) {
      // For "man riding" and "riding".
      const whole = [`${text} something`, `something ${text} something`].find((q) => searchGraphs(q, graphs).hits.length);
      const links = (whole ? [whole] : completions(text)).map(searchLink);
      hint = [links.length ? "No graph matches. Try:" : "No graph matches.", ...links];
    }
  }
  byId("reading").textContent = reading;
  byId("hint").replaceChildren(...hint);
  byId("count").textContent = (text ? `${hits.length.toLocaleString("en")} of ` : "") + counted(graphs.length, "graph");
  byId("cards").replaceChildren();
  scrollTo(0, 0);
  showMore();
}

// Returns the search with its last word, which may be half typed, made into each name that fits.
function completions(text) {
  const [, start, word] = text.match(/^(.*\s)?(\S+)$/s), begun = folded(word);
  const place = (name) => folded(name).indexOf(begun);
  const names = unique(Object.values(ENGLISH.names).flat()).filter((name) => place(name) >= 0);
  if (names.some((name) => folded(name) === begun)) return [];
  names.sort((a, b) => place(a) - place(b));
  return names.slice(0, SUGGESTED).map((name) => (start ?? "") + name);
}

function link(changes, text) {
  const made = element("a", {href: address({...state, ...changes})}, text);
  made.onclick = (event) => {
    if (event.ctrlKey || event.metaKey || event.shiftKey) return;
    event.preventDefault();
    go(changes, {isNewStep: true});
    if (!made.isConnected) byId("search").focus();
  };
  return made;
}

function searchLink(q) {
  return link({q, photo: null, object: null}, q);
}

// Adds cards, and returns the first of them.
function showMore() {
  const shown = byId("cards").childElementCount, cards = hits.slice(shown, shown + STEP).map(card);
  byId("cards").append(...cards);
  byId("more").hidden = shown + STEP >= hits.length;
  return cards[0];
}

function card(hit) {
  const {graph} = hit, rows = matchesFirst(hit), listed = rows.slice(0, Math.max(settings.top, hit.rows.length));
  // A search leaves only its matches in the picture, where they would be lost among the others.
  const scene = sceneOf(hit, hit.objects.length ? hit.rows : rows, [...graph.labels.keys()], settings.top);
  const figure = picture(graph, hit.objects.length ? {...scene, objects: []} : scene, "420px");
  figure.onclick = (event) => {
    const object = event.target.closest("[data-object]")?.dataset.object;
    go({photo: graph.id, object: object === undefined ? null : Number(object)}, {isNewStep: true});
  };
  const unlisted = rows.length - listed.length;
  return element("article", {},
    element("h2", {}, link({photo: graph.id, object: null}, graph.id)),
    figure,
    element("ul", {},
      hit.alone.map((object) => element("li", {}, element("mark", {}, described(graph, object)), scoreOf(graph.objectScores, object))),
      listed.map((row) => element("li", {}, relationLine(hit, row)))),
    element("p", {className: "quiet"}, rows.length ? unlisted ? `and ${counted(unlisted, "more relation")}` : "" : "no relations"));
}

// An address cannot hold half a surrogate pair, which the name of a file can.
const hasId = (id) => (graph) => graph.id === id || graph.id.toWellFormed?.() === id;
const placeOf = (id) => hits.findIndex((hit) => hasId(id)(hit.graph));

function open(lastPhoto) {
  const place = state.photo === null ? -1 : placeOf(state.photo);
  const graph = state.photo === null ? null : hits[place]?.graph ?? graphs.find(hasId(state.photo));
  if (!graph) {
    view = null;
    if (state.photo !== null) byId("hint").replaceChildren(`This page has no photo “${state.photo}”.`);
    if (!dialog.open) return;
    dialog.close();
    const last = placeOf(lastPhoto);
    if (last < byId("cards").childElementCount + 4 * STEP) while (last >= byId("cards").childElementCount) showMore();
    (byId("cards").children[last]?.querySelector("a") ?? byId("search")).focus();
    return;
  }
  view = largeView(hits[place] ?? plainHit(graph), settings.top, (object) => go({object}));
  view.objects = graph.labels.length;
  for (const [name, step] of [["previous", -1], ["next", 1]]) {
    const neighbour = place < 0 ? null : hits[place + step];
    // A disabled button would drop the focus.
    byId(name).ariaDisabled = !neighbour;
    byId(name).onclick = () => neighbour && go({photo: neighbour.graph.id, object: null});
  }
  if (!dialog.open) dialog.showModal();
  if (!dialog.contains(document.activeElement)) byId("close").focus();
  byId("lists").scrollTop = 0;
}

function close() {
  if (history.state?.opensView) history.back();
  else go({photo: null, object: null});
}

let typedAt = -Infinity, waiting = null;
function typed() {
  const q = byId("search").value, isEdit = q.startsWith(state.q) || (q && state.q.startsWith(q));
  waiting = null;
  if (q === state.q) return;
  go({q, photo: null, object: null}, {isNewStep: !isEdit || performance.now() - typedAt > TYPING_PAUSE});
  typedAt = performance.now();
}

// On a large page, keys that were pressed during one search are taken together in the next.
byId("search").oninput = () => graphs.length > 5000 ? waiting ??= setTimeout(typed, 150) : typed();
byId("search").onchange = () => { typedAt = -Infinity; };
byId("more").onclick = () => showMore().querySelector("a").focus();
byId("least").oninput = () => show({...state, least: Number(byId("least").value)});
byId("least").onchange = () => go({});
byId("close").onclick = close;
dialog.oncancel = (event) => {
  event.preventDefault();
  if (event.cancelable) close();
};
// A browser may close the dialog without asking.
dialog.onclose = () => view && !dialog.open && close();
dialog.onclick = (event) => event.target === dialog && close();
dialog.onkeydown = (event) => {
  const name = {ArrowLeft: "previous", ArrowRight: "next"}[event.key];
  const isPlain = !(event.altKey || event.ctrlKey || event.metaKey);
  if (name && isPlain && !event.target.closest("input, details")) byId(name).click();
};
history.scrollRestoration = "manual";  // or Back would scroll away from the card that has the focus
addEventListener("popstate", () => {
  typedAt = -Infinity;
  show(stateOfAddress());
});
show(stateOfAddress());
