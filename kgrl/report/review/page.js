// The page's state and its event handlers.

const getElement = (id) => document.getElementById(id);
const data = JSON.parse(getElement("data").textContent);
const CARD_BATCH_SIZE = 100;
const LABEL_BY_KEY = { a: "accept", r: "reject", u: "unsure", x: "" };
const OFFSET_BY_KEY = { j: 1, k: -1 };
const listRecords = readListRecords(data.cards.flatMap((card) => card.facts));
const undoStack = [];
let matchingCards = [];
let earlierRecords = [];
let refreshTimer;

const getRenderedCards = () => matchingCards.slice(0, getElement("cards").childElementCount);

// Reads the storage, which another tab may have changed, and updates everything that displays it.
function refreshRecords() {
  earlierRecords = loadRecords(data.cards, listRecords);
  getRenderedCards().forEach(renderRecord);
  const total = data.cards.length;
  const [accepted, rejected, unsure] = Object.keys(CAPTIONS).map((label) => {
    const count = data.cards.filter((card) => card.record.label === label).length;
    document.querySelector(`#progress .${label}`).style.width = `${(100 * count) / total}%`;
    return count;
  });
  const displayed = matchingCards.length < total ? `${matchingCards.length} of ${total}` : total;
  const remaining = total - accepted - rejected - unsure;
  const counts = `${displayed} shown · ${accepted} accepted · ${rejected} rejected · ${unsure} unsure · ${remaining} to review`;
  if (getElement("counts").textContent !== counts) getElement("counts").textContent = counts; // It is a live region.
  getElement("download").disabled = !data.cards.some((card) => hasContent(card.record));
  getElement("undo").disabled = undoStack.length === 0;
  getElement("unsaved").hidden = unsavedRecords.size === 0;
  getElement("earlier").hidden = earlierRecords.length === 0;
  getElement("earlier-count").textContent = earlierRecords.length;
}

function updateCard(card, changes) {
  loadRecords(data.cards, listRecords);
  const time = Math.max(Date.now(), card.record.time + 1);
  buildRecords(card, { ...changes, time, isDownloaded: false }).forEach(saveRecord);
  refreshRecords();
}

function setLabel(card, label) {
  loadRecords(data.cards, listRecords);
  if (card.record.label !== label) undoStack.push({ card, label, previousLabel: card.record.label });
  updateCard(card, { label });
}

// Reverts this tab's latest label, unless another tab has replaced it, and shows its card.
function undoLabel() {
  if (!undoStack.length) return;
  const { card, label, previousLabel } = undoStack.pop();
  refreshRecords();
  if (card.record.label === label) updateCard(card, { label: previousLabel });
  if (!matchingCards.includes(card)) {
    getElement("search").value = getElement("relation").value = "";
    getElement("label").value = "all";
    applyFilters();
  }
  focusCard(card);
}

function handleLabelClick(card, label, event) {
  // After a pointer click, Space must scroll and not press the button again. A double click must not clear the label.
  if (event.detail) card.element.focus({ preventScroll: true });
  setLabel(card, card.record.label === label && event.detail < 2 ? "" : label);
}

function renderNextBatch() {
  const renderedCount = getElement("cards").childElementCount;
  const batch = matchingCards.slice(renderedCount, renderedCount + CARD_BATCH_SIZE);
  getElement("cards").append(...batch.map((card) => renderCard(card, handleLabelClick, (note) => updateCard(card, { note }))));
  getElement("more").hidden = renderedCount + batch.length >= matchingCards.length;
  stackOverflowingPaths();
}

function applyFilters() {
  const relation = getElement("relation").value;
  const labelFilter = getElement("label").value;
  matchingCards = searchCards(data.cards, getElement("search").value).filter(
    (card) =>
      (!relation || card.facts.some((fact) => fact.names[1] === relation)) &&
      (labelFilter === "all" || (card.record.label || "unlabeled") === labelFilter),
  );
  getElement("cards").replaceChildren();
  getElement("empty").hidden = matchingCards.length > 0;
  renderNextBatch();
  refreshRecords();
  scrollTo(0, 0);
}

function downloadRecords(records, fileName) {
  const link = document.createElement("a");
  link.href = URL.createObjectURL(new Blob(["\ufeff", data.header, ...records.map(formatRecord)], { type: "text/csv" }));
  link.download = fileName;
  link.click();
  for (const record of records) saveRecord({ ...record, isDownloaded: true });
  refreshRecords();
}

function downloadLabels() {
  refreshRecords();
  downloadRecords(data.cards.flatMap((card) => buildRecords(card, {})).filter(hasContent), "marks.csv");
}

const getViewportTop = () => Math.max(0, document.querySelector("header").getBoundingClientRect().bottom);

// Returns whether the heading of `card` is fully visible, or the card is tall and fills the middle of the viewport.
function isOnScreen(card) {
  const top = getViewportTop();
  const heading = card.element.querySelector("h2").getBoundingClientRect();
  const box = card.element.getBoundingClientRect();
  const middle = (top + innerHeight) / 2;
  return (heading.top >= top && heading.bottom <= innerHeight) || (box.top <= middle && middle <= box.bottom);
}

function focusCard(card) {
  if (!card) return;
  while (!getRenderedCards().includes(card)) renderNextBatch();
  const header = document.querySelector("header");
  const headerHeight = getComputedStyle(header).position === "sticky" ? header.offsetHeight : 0;
  document.documentElement.style.scrollPaddingTop = `${headerHeight}px`;
  card.element.focus({ preventScroll: true });
  card.element.scrollIntoView({ block: card.element.offsetHeight > innerHeight - headerHeight ? "start" : "nearest" });
}

function focusFirstCardOnScreen() {
  focusCard(getRenderedCards().find(isOnScreen) ?? matchingCards[0]);
}

function focusSearch() {
  getElement("search").focus();
  getElement("search").select();
}

// Handles a key in the search field, a filter or a note, where letters are text.
function handleFieldKey(event, card) {
  const exitKeys = { search: ["Escape", "Enter", "ArrowDown"], textarea: ["Escape", "Enter"] }[event.target.type] ?? ["Escape"];
  if (event.isComposing || !exitKeys.includes(event.key)) return;
  event.preventDefault();
  if (card) focusCard(card);
  else focusFirstCardOnScreen();
}

function handleCardKey(key, card) {
  if (!card || !isOnScreen(card)) return focusFirstCardOnScreen(); // Selects only: a label needs a second key press.
  if (key === "n") return card.element.querySelector(".note").focus();
  if (key in LABEL_BY_KEY) setLabel(card, LABEL_BY_KEY[key]);
  if (key !== "x") focusCard(matchingCards[matchingCards.indexOf(card) + (OFFSET_BY_KEY[key] ?? 1)]);
}

function handleKeyDown(event) {
  const card = getRenderedCards().find(({ element }) => element.contains(event.target));
  if (event.target.matches("input, select, textarea")) return handleFieldKey(event, card);
  const key = event.key.toLowerCase();
  if (event.altKey || ((event.ctrlKey || event.metaKey) && (key !== "z" || event.shiftKey))) return;
  const pressesButton = event.target.matches("button") && (key === "enter" || key === " ");
  if (pressesButton && !event.repeat && (!card || isOnScreen(card))) return;
  if (!(pressesButton || key in LABEL_BY_KEY || key in OFFSET_BY_KEY || ["n", "z", "/"].includes(key))) return;
  event.preventDefault();
  if (event.repeat && !(key in OFFSET_BY_KEY)) return;
  if (key === "z") undoLabel();
  else if (key === "/") focusSearch();
  else handleCardKey(key, card);
}

const relationNames = new Set(data.cards.flatMap((card) => card.facts.map((fact) => fact.names[1])));
for (const name of [...relationNames].sort()) getElement("relation").add(new Option(name, name));
for (const id of ["completeness", "constraint", "warning"]) getElement(id).textContent = data[id];
for (const id of ["search", "relation", "label"]) getElement(id).oninput = applyFilters;
getElement("more").onclick = renderNextBatch;
getElement("undo").onclick = undoLabel;
getElement("download").onclick = downloadLabels;
getElement("download-earlier").onclick = () => downloadRecords(earlierRecords, "earlier-marks.csv");
document.onkeydown = handleKeyDown;
window.onresize = stackOverflowingPaths;
window.onstorage = window.onfocus = () => {
  clearTimeout(refreshTimer); // A download in another tab sends one event for each record.
  refreshTimer = setTimeout(refreshRecords, 50);
};
window.onbeforeunload = (event) => {
  if ([...unsavedRecords.values()].some((record) => !record.isDownloaded)) event.preventDefault();
};
loadRecords(data.cards, listRecords);
applyFilters();
