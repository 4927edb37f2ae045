// The JavaScript port of sgg/query/words.py and tagger.py. Their word lists and rules come as data.

const ENGLISH = JSON.parse(byId("english").textContent);
const SETS = Object.fromEntries(Object.entries(ENGLISH.sets).map(([name, words]) => [name, new Set(words)]));
const MAPS = Object.fromEntries(Object.entries(ENGLISH.maps).map(([name, pairs]) => [name, new Map(Object.entries(pairs))]));
const regex = (source, flags = "") => new RegExp(source, `u${flags}`);
const PLURALS = ENGLISH.plurals.map(([pattern, base]) => [regex(pattern), base]);
const PARTICIPLE = regex(ENGLISH.participle_ending);
const RULES = ENGLISH.rules.map(([before, targets, after, tag]) => [regex(`(?:${before})$`), targets, regex(`^(?:${after})`), tag]);

const split = (text) => text.split(/[\p{White_Space}\x1c-\x1f]+/u).filter(Boolean);
const withoutEnd = (text, end) => text.endsWith(end) ? text.slice(0, text.length - end.length) : text;
const lastWord = (phrase) => phrase.slice(phrase.lastIndexOf(" ") + 1);
const undoubled = (stem) => stem.replace(/([bdgmnprt])\1$/, "$1");
const stem = (verb) => undoubled(withoutEnd(verb, "e"));
const squeezed = (phrase) => phrase.replace(/[ -]/g, "");

function tokens(text) {
  const plain = text.normalize("NFC").toLowerCase().replaceAll("’", "'");
  return split(plain).join(" ").match(regex(ENGLISH.token, "g")) ?? [];
}

function singular(phrase) {
  const word = lastWord(phrase), start = withoutEnd(phrase, word);
  if (MAPS.irregular_nouns.has(word)) return start + MAPS.irregular_nouns.get(word);
  for (const [pattern, base] of PLURALS) {
    const found = pattern.exec(word);
    if (found) return start + word.slice(0, found.index) + base.replace("{}", () => found[1]);
  }
  return phrase;
}

function verbForm(word, verbs) {
  if (MAPS.irregular_verbs.has(word)) return [MAPS.irregular_verbs.get(word), "E"];
  if (verbs.has(word)) return [word, "V"];
  for (const [ending, tag, replacements] of ENGLISH.endings) {
    if (!word.endsWith(ending)) continue;
    const start = withoutEnd(word, ending);
    const base = [...replacements.map((end) => start + end), undoubled(start)].find((each) => verbs.has(each));
    if (base !== undefined) return [base, tag];
  }
  return null;
}

function baseVerb(word) {
  const form = verbForm(word, SETS.all_verbs);
  if (form) return form[0];
  if (PARTICIPLE.test(word)) return undoubled(word.replace(/ied$/, "yed").replace(/(ing|ed)$/, ""));
  return SETS.prepositions.has(word) ? word : singular(word);
}

function basePredicate(predicate) {
  const all = tokens(predicate), kept = all.filter((word) => !SETS.fillers.has(word));
  const words = kept.length ? kept : all;
  if (!words.length) return [predicate, false];
  const same = (name) => MAPS.same_predicates.get(name) ?? name;
  const joined = `${same(baseVerb(words[0]))} ${same(words.slice(1).join(" "))}`.trim();
  const whole = MAPS.same_predicates.get(words.join(" ")) ?? same(joined);
  const inverse = MAPS.inverses.get(whole.replaceAll(" ", "_"));
  if (inverse) return [inverse, true];
  const agent = withoutEnd(whole, " by");
  const isPassive = agent !== whole && !SETS.intransitives.has(agent) && !agent.includes(" ");
  return isPassive && !SETS.prepositions.has(agent) ? [agent, true] : [whole, false];
}

function predicateKey(predicate) {
  const [base, isSwapped] = basePredicate(predicate), [verb, ...rest] = base.split(" ");
  return [[stem(verb), ...rest].join(" "), isSwapped];
}

function labelKey(label) {
  const key = squeezed(singular(tokens(label).join(" "))) || label;
  return MAPS.same_labels.get(key) ?? key;
}

function labelKeys(label) {
  const keys = [labelKey(label)];
  while (MAPS.kinds.has(keys.at(-1))) keys.push(MAPS.kinds.get(keys.at(-1)));
  return [...keys, "something"];
}

function attributeKey(attribute) {
  const words = tokens(attribute);
  const text = words.map((word, place) => place ? word : stem(baseVerb(word))).join(" ");
  return squeezed(MAPS.same_attributes.get(words.join(" ")) ?? text) || attribute;
}

const attributeKeys = (attribute) => attribute.split(" and ").map(attributeKey);

// Returns the text's words, with each known phrase as one, and a tag for each.
function tagWords(text) {
  const rest = split(tokens(text).join(" ").replace(regex(ENGLISH.opening), ""));
  const words = [];
  let tags = "";
  while (rest.length) {
    let length = Math.min(rest.length, ENGLISH.longest), tag;
    while (!(tag = length > 1 ? phraseTag(rest.slice(0, length)) : wordTag(rest[0]))) length -= 1;
    const phrase = rest.splice(0, length).join(" ");
    if (tag === "-") continue;
    words.push(phrase);
    tags += tag;
  }
  for (const [before, targets, after, tag] of RULES) {
    for (let place = 0; place < tags.length; place++) {
      const [start, end] = [tags.slice(0, place), tags.slice(place + 1)];
      if (targets.includes(tags[place]) && after.test(end) && before.test(start)) tags = start + tag + end;
    }
  }
  return [words, tags];
}

function phraseTag(words) {
  const phrase = words.join(" "), closed = MAPS.closed.get(phrase);
  if (SETS.nouns.has(singular(phrase))) return nounTag(phrase);
  const withBaseVerb = [withoutEnd(baseVerb(words[0]), "e"), ...words.slice(1)].join(" ");
  if (SETS.predicates.has(withBaseVerb) && !closed) return "P";
  if (closed === "-" && SETS.labels.has(singular(words[0]))) return null;
  return closed ?? (SETS.adjectives.has(phrase) ? "A" : null);
}

function wordTag(word) {
  if (MAPS.closed.has(word)) return MAPS.closed.get(word);
  const isNoun = SETS.nouns.has(singular(word));
  if (MAPS.counts.has(word) || (/^[1-9][0-9]?$/.test(word) && !isNoun)) return "Q";
  if (nounTag(word) === "M") return "M";
  let [base, form] = verbForm(word, SETS.verbs) ?? [word, ""];
  if (!form && PARTICIPLE.test(word)) form = word.endsWith("ing") ? "G" : "E";
  if (form === "G") return isNoun ? "J" : "G";
  if (form === "E" && !SETS.plain_adjectives.has(word)) return isNoun ? "V" : "E";
  if (SETS.adjectives.has(word) && (form !== "V" || !SETS.common_verbs.has(base))) {
    return isNoun || !(SETS.plain_adjectives.has(word) || SETS.colours.has(word)) ? "L" : "A";
  }
  if (form) return isNoun || (SETS.noun_verbs.has(base) && !SETS.own_verbs.has(base)) ? form : "F";
  return !isNoun && regex(ENGLISH.adjective_ending).test(word) ? "A" : nounTag(word);
}

function nounTag(phrase) {
  if (labelKeys(phrase).includes("person")) return "M";
  return singular(phrase) === phrase ? "N" : "U";
}
