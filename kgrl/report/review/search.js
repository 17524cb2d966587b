// Token search over the cards. Text is normalized to " token token ", so that a substring test matches whole tokens.

// Letters that Unicode does not decompose into a base letter and an accent.
const BASE_LETTERS = { ß: "ss", æ: "ae", œ: "oe", ø: "o", ł: "l", đ: "d", ð: "d", þ: "th", ı: "i", ħ: "h", ς: "σ" };
const APOSTROPHES = /['’‘ʼʻ`´]/g;
// In scripts without spaces between words, each character is a token.
const UNSPACED_CHARACTER = /[\p{sc=Han}\p{sc=Hiragana}\p{sc=Katakana}\p{sc=Thai}]/gu;
const QUERY_PART = /["“”„«»]([^"“”„«»]*)["“”„«»]|[^"“”„«»]+/g;

function tokenize(text) {
  const unaccented = text.replace(APOSTROPHES, " ").normalize("NFKD").replace(/\p{M}/gu, "").toLowerCase();
  const folded = unaccented.replace(/[^\0-\x7f]/g, (letter) => BASE_LETTERS[letter] ?? letter);
  return folded.replace(UNSPACED_CHARACTER, " $& ").match(/[\p{L}\p{N}]+/gu) ?? [];
}

// Returns "| tokens | tokens |" for `fields`. A field with an apostrophe is also indexed without it.
function indexFields(fields) {
  const variants = new Set([...new Set(fields)].flatMap((field) => [field, field.replace(APOSTROPHES, "")]));
  return `| ${[...variants].map((field) => tokenize(field).join(" ")).join(" | ")} |`;
}

function indexCard(card) {
  const getStepFields = (step) => [...step.ids, step.relation, ...step.sources.flatMap((source) => [source.file, ...source.extra])];
  const pathFields = card.paths.flatMap((path) => [...path.entities, ...path.steps.flatMap(getStepFields)]);
  const fact = indexFields(card.facts.flatMap(({ names, ids }) => [...names, ...ids]));
  return { fact, all: fact + indexFields([...card.types, ...card.descriptions, ...pathFields]) };
}

// Returns the substrings that a card's index must contain: one for each quoted phrase, and one for each other token.
// A token that is in none of `texts` matches as a prefix, unless it is a number.
function parseQuery(query, texts) {
  return [...query.matchAll(QUERY_PART)].flatMap(([part, phrase]) => {
    const tokens = tokenize(part);
    if (phrase !== undefined) return tokens.length ? [` ${tokens.join(" ")} `] : [];
    return tokens.map((token) => (/^\d+$/.test(token) || texts.some((text) => text.includes(` ${token} `)) ? ` ${token} ` : ` ${token}`));
  });
}

// Returns the `cards` that match `query`, best first. Ties keep their order, which is by confidence.
function searchCards(cards, query) {
  const tokens = tokenize(query);
  if (!tokens.length) return cards;
  const texts = cards.map((card) => (card.index ??= indexCard(card)).all + indexFields([card.record.note]));
  const terms = parseQuery(query, texts);
  const bigrams = tokens.slice(1).map((token, index) => ` ${tokens[index]} ${token}${/^\d+$/.test(token) ? " " : ""}`);
  const countMatches = (text, patterns) => patterns.filter((pattern) => text.includes(pattern)).length;
  const matches = cards.flatMap((card, index) => {
    if (countMatches(texts[index], terms) < terms.length) return [];
    const { fact } = card.index;
    const isExactField = fact.includes(`| ${tokens.join(" ")} |`);
    return { card, scores: [Number(isExactField), countMatches(fact, terms), countMatches(fact, bigrams), countMatches(texts[index], bigrams)] };
  });
  matches.sort((first, second) => first.scores.map((score, index) => second.scores[index] - score).find(Boolean) ?? 0);
  return matches.map((match) => match.card);
}
