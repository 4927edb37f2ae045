// The JavaScript port of sgg/query/parser.py, which explains each step.

class QueryError extends Error {}

const CHUNK = regex(ENGLISH.chunk, "g");
const END = {kind: ".", words: [], tags: ""};
const unique = (items) => [...new Set(items)];
const tagged = (chunk, tags) => chunk.words.filter((_, place) => tags.includes(chunk.tags[place]));

// Returns the `objects` and `relations` that a sentence describes.
function parse(text) {
  const [words, tags] = tagWords(text);
  const refuse = (cause) => { throw new QueryError(`${cause} ${ENGLISH.example}`); };
  if (words.length > ENGLISH.max_words) refuse(`The query is over the limit of ${ENGLISH.max_words} words.`);
  if (tags.includes("!")) {
    refuse(`The query has “${words[tags.indexOf("!")]}”, but a search finds only what is there, all of it at once.`);
  }
  const query = new Reader(words, tags).read();
  if (!query.objects.length) refuse("The query names no object.");
  return query;
}

function queryText({objects, relations}) {
  const names = objects.map(({label}, row) => `${label}#${row + 1}`);
  const parts = relations.map(({subject, predicate, object}) => `${names[subject]} -[${predicate}]-> ${names[object]}`);
  const related = relations.flatMap(({subject, object}) => [subject, object]);
  for (const [row, {attributes, count}] of objects.entries()) {
    parts.push(...attributes.map((attribute) => `${names[row]} is ${attribute}`));
    if (count > 1) parts.push(`${count} or more of ${names[row]}`);
    else if (!attributes.length && !related.includes(row)) parts.push(names[row]);
  }
  return parts.join("; ");
}

class Reader {
  objects = [];
  relations = [];
  subjects = [];
  last = [];
  owners = [];
  predicate = "";
  joint = ".";

  constructor(words, tags) {
    this.chunks = [...tags.matchAll(CHUNK)].map((found) => ({
      kind: Object.keys(found.groups).find((name) => found.groups[name]) ?? found[0],
      words: words.slice(found.index, found.index + found[0].length),
      tags: found[0],
    }));
  }

  read() {
    while (this.chunks.length) {
      const chunk = this.chunks.shift();
      if (chunk.kind === "noun") this.readNoun(chunk);
      else if (chunk.kind === "link") this.readLink(chunk);
      else if (chunk.kind === "quality") {
        this.describe(chunk.tags[0] === "B" ? this.ownersOf(chunk) : this.last, tagged(chunk, "A"));
      } else if (["W", "."].includes(chunk.kind)) this.joint = chunk.kind;
      else if (["C", ","].includes(chunk.kind) && this.joint === "") this.joint = "C";
    }
    const relations = unique(this.relations.map((each) => JSON.stringify(each))).map((each) => JSON.parse(each));
    return {objects: this.objects, relations};
  }

  get next() {
    return this.chunks[0] ?? END;
  }

  readNoun(chunk) {
    if (chunk.tags === "R") return this.readPronoun();
    if (chunk.tags === "O") return this.readReciprocal();
    let row = this.object(chunk);
    while (this.next.kind === "X") {
      this.chunks.shift();
      if (this.next.kind === "noun") {
        const owner = row;
        row = this.object(this.chunks.shift());
        this.relate([owner], "have", [row]);
      }
    }
    const isJoined = this.joint === "C" && this.last.length;
    if (this.joint === "link" && this.owners.length) {
      this.relate(this.owners, this.predicate, [row]);
      this.last = [row];
    } else if (isJoined && !this.predicate) {
      this.subjects = this.last = [...this.subjects, row];
    } else if (isJoined && !this.beginsClause(chunk, row)) {
      this.relate(this.owners, this.predicate, [row]);
      this.last = [...this.last, row];
    } else {
      [this.subjects, this.last, this.predicate] = [[row], [row], ""];
    }
    this.joint = "";
  }

  beginsClause(chunk, row) {
    if (!["link", "quality"].includes(this.next.kind)) return false;
    if ("BF".includes(this.next.tags[0]) || chunk.tags === "I") return true;
    return !(this.chunks[1]?.tags === "R" || (this.isWorn(row) && this.isWorn(this.last.at(-1))));
  }

  readPronoun() {
    const {owners} = this;
    const holders = this.relations.filter((r) => owners.includes(r.object) && ["with", "have"].includes(r.predicate));
    this.relations = this.relations.filter((r) => !holders.includes(r));
    const others = [...this.objects.keys()].filter((row) => !owners.includes(row));
    const rows = holders.length ? holders.map((r) => r.subject) : this.subjects.filter((row) => others.includes(row));
    if (this.joint === "link") this.relate(owners, this.predicate, rows.length ? rows : others.slice(-1));
    this.joint = "";
  }

  readReciprocal() {
    let {owners} = this;
    if (this.joint === "link" && owners.length === 1) {
      this.objects[owners[0]].count = 1;
      owners = [owners[0], this.objects.push({...this.objects[owners[0]]}) - 1];
    }
    if (this.joint === "link") this.relate(owners.slice(0, 1), this.predicate, owners.slice(1));
    this.joint = "";
  }

  readLink(chunk) {
    const said = tagged(chunk, "FGEP"), latest = this.relations.at(-1);
    if (this.next.kind === "noun") {
      if (!this.objects.length) [this.objects, this.subjects] = [[{label: "something", attributes: [], count: 1}], [0]];
      [this.owners, this.predicate, this.joint] = [this.ownersOf(chunk), said.join(" "), "link"];
    } else if (said.join(" ") === "on" && ["with", "have"].includes(latest?.predicate)) {
      [latest.predicate, this.joint] = ["wear", ""];
    } else {
      this.describe(this.ownersOf(chunk), said.slice(0, 1));
    }
  }

  ownersOf(chunk) {
    const {last, subjects, owners, predicate, joint} = this;
    const first = chunk.tags[0], isFinite = "BF".includes(first), isWith = chunk.words[0] === "with";
    if (joint === "W") return last.length ? last : subjects;
    if (["C", "."].includes(joint) && predicate && !isFinite) return owners;
    if (this.next.tags === "R" && predicate && joint === "") return isFinite ? subjects : last;
    if (isFinite || !last.length) return subjects;
    if (chunk.words[0] === "of") return last.slice(-1);
    if (!predicate || (this.isAlive(last.at(-1)) && predicate !== "of")) return last;
    if (first === "G") return predicate === "with" && !this.isAlive(subjects[0]) ? last : subjects;
    if (isWith && SETS.prepositions.has(lastWord(predicate)) && owners.every((row) => this.isAlive(row))) return owners;
    return first === "E" || isWith ? last : owners;
  }

  object(chunk) {
    if (chunk.tags === "I" && this.subjects.length) return this.subjects[0];
    const label = singular(tagged(chunk, "N").join(" ") || (MAPS.pronouns.get(chunk.words[0]) ?? "thing"));
    const attributes = unique(tagged(chunk, "A")), taken = this.joint === "link" ? this.owners : [];
    const earlier = this.objects.findIndex((each, row) => labelKey(each.label) === labelKey(label)
      && !taken.includes(row) && attributes.every((name) => each.attributes.includes(name)));
    if (chunk.tags[0] === "T" && earlier >= 0) return earlier;
    const counts = tagged(chunk, "Q").map((word) => Number(MAPS.counts.get(word) ?? word));
    const row = this.objects.push({label, attributes, count: Math.max(...counts, 1)}) - 1;
    if (chunk.tags.includes("Z") && this.subjects[0] !== taken[0]) this.relate(this.subjects.slice(0, 1), "have", [row]);
    return row;
  }

  relate(subjects, said, objects) {
    const [predicate, isSwapped] = basePredicate(said);
    for (const subject of subjects) {
      const isContainer = said === "of" && SETS.containers.has(this.objects[subject].label);
      for (const object of objects) {
        if (isContainer) this.relations.push({subject, predicate: said, object});
        else if (subject === object) continue;
        else this.relations.push(isSwapped ? {subject: object, predicate, object: subject} : {subject, predicate, object});
      }
    }
  }

  describe(rows, attributes) {
    for (const row of rows) this.objects[row].attributes = unique([...this.objects[row].attributes, ...attributes]);
    [this.last, this.joint] = [[], ""];
  }

  isAlive(row) {
    return labelKeys(this.objects[row].label).some((key) => ["person", "animal"].includes(key));
  }

  isWorn(row) {
    const label = lastWord(this.objects[row].label);
    return labelKeys(label).includes("clothes") || SETS.accessories.has(label);
  }
}
