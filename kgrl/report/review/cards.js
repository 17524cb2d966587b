// The DOM of a card.

const CAPTIONS = { accept: "Accept", reject: "Reject", unsure: "Unsure" };

// String children become text nodes, so user text is never parsed as HTML.
function createElement(tag, className, ...children) {
  const element = document.createElement(tag);
  element.className = className;
  element.append(...children.flatMap((child) => (typeof child === "string" ? insertBreakOpportunities(child) : child)));
  return element;
}

// Lets a long id, such as an IRI, wrap after its separators. Browsers otherwise treat it as one word.
function insertBreakOpportunities(text) {
  if (!/\S{25}/.test(text)) return text;
  return text.split(/(?<=[_/#,;|])/).flatMap((part) => [part, document.createElement("wbr")]);
}

function renderSource(source) {
  const extra = source.extra.map((text) => createElement("div", "extra", text));
  return createElement("div", "", createElement("div", "location", `${source.file}:${source.line}`), ...extra);
}

function renderPath(path) {
  const chain = createElement("div", "chain", createElement("bdi", "entity", path.entities[0]));
  path.steps.forEach((step, index) => {
    const sources = createElement("div", "sources", ...step.sources.map(renderSource));
    const children = [createElement("bdi", "relation", step.relation), createElement("span", "arrow"), sources];
    chain.append(createElement("div", step.reversed ? "step reversed" : "step", ...children), createElement("bdi", "entity", path.entities[index + 1]));
  });
  return createElement("div", "path", chain, createElement("div", path.above_base_rate ? "statistics" : "statistics warning", path.details));
}

function renderFact(card) {
  const [{ names, ids }, equivalentFact] = card.facts;
  const [head, relation, tail] = names;
  const lines = [head, tail].flatMap((name, index) => (card.descriptions[index] ? `${name}: ${card.descriptions[index]}` : []));
  if (ids.some((id, index) => id !== names[index])) lines.push(ids.join(" · "));
  if (equivalentFact) lines.push(`One mark also covers: ${equivalentFact.names.join(" · ")}`);
  const [headTypes, tailTypes] = card.types.map((types) => (types ? [" ", createElement("bdi", "types", types)] : []));
  const heading = createElement("h2", "", createElement("bdi", "", head), ...headTypes, " ", createElement("span", "relation", `${relation}\u00a0→`), " ", createElement("bdi", "", tail), ...tailTypes);
  return createElement("div", "fact", heading, ...lines.map((line) => createElement("p", "description", line)));
}

function renderCard(card, onLabelClick, onNoteInput) {
  const gauge = createElement("div", "gauge", card.percent);
  gauge.style.setProperty("--confidence", card.confidence);
  gauge.title = "Confidence: the chance that this is a true fact";
  const buttons = Object.entries(CAPTIONS).map(([label, caption]) => {
    const button = createElement("button", label, caption);
    button.onclick = (event) => onLabelClick(card, label, event);
    return button;
  });
  const note = Object.assign(createElement("textarea", "note"), { rows: 1, placeholder: "Note", ariaLabel: "Note" });
  note.oninput = () => onNoteInput(note.value);
  const header = createElement("div", "card-header", gauge, renderFact(card), createElement("div", "buttons", ...buttons));
  const remarks = card.remarks.map((text) => createElement("div", "path warning", text));
  card.element = createElement("article", "", header, ...card.paths.map(renderPath), ...remarks, note);
  card.element.tabIndex = -1;
  renderRecord(card);
  return card.element;
}

function renderRecord({ element, record }) {
  element.className = record.label;
  for (const button of element.querySelectorAll("button")) button.ariaPressed = button.className === record.label;
  const note = element.querySelector(".note");
  if (note.value !== record.note) note.value = record.note;
}

// Stacks each path that is too wide for one row. All widths are read before any class is set, to lay out only twice.
function stackOverflowingPaths() {
  const chains = [...document.querySelectorAll(".chain")];
  for (const chain of chains) chain.parentElement.classList.remove("overflowing");
  const overflowingChains = chains.filter((chain) => chain.scrollWidth > chain.clientWidth);
  for (const chain of overflowingChains) chain.parentElement.classList.add("overflowing");
}
