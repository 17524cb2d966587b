// Labels and notes in localStorage, one entry for each fact, so that tabs and versions of a page share them.
"use strict";

// The key is this prefix and the fact's CSV row of ids and names. All local pages may share one storage, and the names
// distinguish graphs that have the same ids. Changing the key or the record loses reviews that are in progress.
const RECORD_PREFIX = "kgrl-fact-";
// Earlier pages stored one array of [row, label] for each list of suggestions. Those entries are read, never written.
const LIST_PREFIX = "kgrl-marks-";
const EMPTY_RECORD = { label: "", note: "", time: 0 };
const unsavedRecords = new Map();

const splitRow = (row) => row.match(/"(?:[^"]|"")*"/g);
const getRowIds = (row) => splitRow(row).slice(0, 3).join();

function getRowEntities(row) {
  const [head, , tail, headName, , tailName] = splitRow(row);
  return [head + headName, tail + tailName];
}

// Returns [key without `prefix`, parsed value] for each valid entry whose key starts with `prefix`.
function readEntries(prefix) {
  const entries = [];
  let keys = [];
  try {
    keys = Object.keys(localStorage).filter((key) => key.startsWith(prefix));
  } catch {} // A browser may deny storage to a local file. `saveRecord` reports that.
  for (const key of keys) {
    try {
      entries.push([key.slice(prefix.length), JSON.parse(localStorage.getItem(key))]);
    } catch {} // One corrupt entry must not hide the others.
  }
  return entries;
}

// Returns the labels of earlier pages by row. A list that shares an entity with `facts` counts as this page's.
function readListRecords(facts) {
  const pageEntities = new Set(facts.flatMap((fact) => getRowEntities(fact.row)));
  const records = new Map();
  for (const [, list] of readEntries(LIST_PREFIX).filter(([, value]) => Array.isArray(value))) {
    const sharesEntity = list.some(([row]) => getRowEntities(row).some((entity) => pageEntities.has(entity)));
    for (const [row, label] of list) {
      const record = { ...EMPTY_RECORD, row, key: "", label, page: sharesEntity ? location.pathname : "" };
      if (records.has(row) && records.get(row).label !== label) {
        // Lists have no timestamps, so neither label is known to be the later one.
        Object.assign(record, { label: "unsure", note: "Accepted on one earlier page and rejected on another." });
      }
      records.set(row, record);
    }
  }
  return records;
}

// Sets each card's `record` to the latest one of its facts. Returns the records that were made on this page, are on
// none of `cards`, and have not been downloaded.
function loadRecords(cards, listRecords) {
  const records = new Map([...listRecords, ...readEntries(RECORD_PREFIX), ...unsavedRecords]);
  const latestFirst = (first, second) => second.time - first.time;
  const ownRecords = [...records.values()].filter((record) => record?.page === location.pathname).sort(latestFirst);
  const ownRecordsByIds = Map.groupBy(ownRecords, (record) => getRowIds(record.row));
  for (const card of cards) {
    const candidates = [];
    for (const fact of card.facts) {
      fact.rowIds ??= getRowIds(fact.row);
      // On the same page, the ids alone identify a fact, so that a label outlasts the renaming of an entity.
      candidates.push(records.get(fact.row), ownRecordsByIds.get(fact.rowIds)?.[0]);
      ownRecordsByIds.delete(fact.rowIds);
    }
    card.record = candidates.filter(Boolean).sort(latestFirst)[0] ?? EMPTY_RECORD;
  }
  return [...ownRecordsByIds.values()].map(([record]) => record).filter((record) => hasContent(record) && !record.isDownloaded);
}

const hasContent = (record) => Boolean(record.label || record.note.trim());

// Returns a record for each fact of `card`, with `changes` applied.
const buildRecords = (card, changes) => card.facts.map(({ row, key }) => ({ ...card.record, row, key, page: location.pathname, ...changes }));

function saveRecord(record) {
  try {
    localStorage.setItem(RECORD_PREFIX + record.row, JSON.stringify(record));
    unsavedRecords.delete(record.row);
  } catch {
    unsavedRecords.set(record.row, record);
  }
}

// Returns `record` as a CSV line. An apostrophe stops a spreadsheet from parsing the note as a formula, number or date.
function formatRecord(record) {
  const note = record.note.replace(/[\s\p{Cc}]+/gu, " ").trim().replace(/^(?=[-=+@'0-9])/, "'");
  return `${record.row},"${record.key}","${note.replaceAll('"', '""')}","${record.label}"\n`;
}
