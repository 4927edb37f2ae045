// The graphs that match a whole query: the port of `exact_matches` in sgg/query/matching.py.

const MAX_STEPS = 10_000;
const MAX_MARKED = 10;

// Returns `reading`, which says how the text was understood, and the `hits`, the best first.
// A hit has its `graph`, the `rows` of relations and the `objects` that match, and in `alone`
// those objects that match by more than a relation.
function searchGraphs(text, graphs) {
  let query;
  try {
    query = parse(text);
  } catch (error) {
    if (error instanceof QueryError) return {hits: [], reading: error.message};
    throw error;
  }
  const pattern = patternOf(query);
  const hits = graphs.map((graph) => hitIn(graph, pattern)).filter(Boolean);
  return {hits: hits.sort((a, b) => b.score - a.score), reading: `Understood as: ${queryText(query)}`};
}

const keysOfNames = {};

// Returns the page's labels, attributes or predicates whose keys pass a test.
function namesWhere(kind, keysOf, test) {
  keysOfNames[kind] ??= ENGLISH.names[kind].map((name) => keysOf(name));
  return new Set(ENGLISH.names[kind].filter((_, place) => test(keysOfNames[kind][place])));
}

function patternOf({objects, relations}) {
  const having = (kind, keysOf, key) => namesWhere(kind, keysOf, (keys) => keys.includes(key));
  const constraints = relations.map(({subject, predicate, object}) => {
    const [key, isSwapped] = predicateKey(predicate);
    const [predicates, swapped] = [isSwapped, !isSwapped].map(
      (way) => namesWhere("predicates", predicateKey, ([own, ownWay]) => own === key && ownWay === way),
    );
    return {rows: [subject, object], predicates, swapped};
  });
  for (const [row, {attributes}] of objects.entries()) {
    constraints.push(...attributes.map((name) => ({rows: [row], attributes: having("attributes", attributeKeys, attributeKey(name))})));
    if (!constraints.some((constraint) => constraint.rows.includes(row))) constraints.push({rows: [row]});
  }
  const labels = objects.map(({label}) => having("labels", labelKeys, labelKey(label)));
  return {labels, counts: objects.map(({count}) => count), constraints};
}

// Returns the places in a graph that fit one constraint, the best first.
function matchesOf(graph, constraint, labels) {
  const [first, last] = [constraint.rows[0], constraint.rows.at(-1)].map((row) => (object) => labels[row].has(graph.labels[object]));
  const found = [];
  if (constraint.predicates) {
    graph.pairs.forEach(([s, o], row) => {
      const name = graph.predicates[row], score = graph.scores?.[row] ?? 1;
      if (constraint.predicates.has(name) && first(s) && last(o) && s !== o) found.push({objects: [s, o], score, row});
      if (constraint.swapped.has(name) && first(o) && last(s) && s !== o) found.push({objects: [o, s], score, row});
    });
  } else {
    for (const object of [...graph.labels.keys()].filter(first)) {
      const score = graph.objectScores?.[object] ?? 1;
      if (!constraint.attributes) found.push({objects: [object], score});
      else graph.attributes?.[object].forEach((name, place) => {
        const own = graph.attributeScores?.[object][place] ?? 1;
        if (constraint.attributes.has(name)) found.push({objects: [object], score: own * score});
      });
    }
  }
  return found.sort((a, b) => b.score - a.score);
}

function hitIn(graph, {labels, counts, constraints}) {
  if (!labels.every((names) => graph.labels.some((label) => names.has(label)))) return null;
  const choices = constraints.map((constraint) => matchesOf(graph, constraint, labels));
  for (const [row, count] of counts.entries()) {
    const fitting = constraints.flatMap(({rows}, place) => rows.includes(row)
      ? [new Set(choices[place].map((match) => match.objects[rows.indexOf(row)]))] : []);
    if ([...fitting[0]].filter((object) => fitting.every((set) => set.has(object))).length < count) return null;
  }
  if (new Set(choices.flat().flatMap((match) => match.objects)).size < labels.length) return null;

  let best = null, bestTotal = -1, steps = 0;
  function extend(chosen, bound, total) {
    const depth = chosen.length;
    if (depth === choices.length) {
      [best, bestTotal] = [chosen, total];
      return;
    }
    const {rows} = constraints[depth], ahead = choices.slice(depth + 1).reduce((sum, [match]) => sum + match.score, 0);
    for (const match of choices[depth]) {
      steps += 1;
      if (total + match.score + ahead <= bestTotal || (best && steps > MAX_STEPS)) return;
      const more = new Map([...rows.map((row, end) => [row, match.objects[end]]), ...bound]);
      const fits = rows.every((row, end) => more.get(row) === match.objects[end]);
      if (fits && new Set(more.values()).size === more.size) extend([...chosen, match], more, total + match.score);
    }
  }
  extend([], new Map(), 0);
  if (!best) return null;

  // Each match of a query's only constraint is a whole answer.
  const marked = constraints.length === 1 ? choices[0].slice(0, MAX_MARKED) : best;
  const objectsOf = (matches) => unique(matches.flatMap((match) => match.objects));
  return {
    graph,
    score: bestTotal,
    rows: unique(marked.flatMap((match) => match.row ?? [])),
    objects: objectsOf(marked),
    alone: objectsOf(marked.filter((match) => match.row === undefined)),
  };
}
