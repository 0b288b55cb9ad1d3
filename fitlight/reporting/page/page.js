// Routing, controls and startup. The URL hash holds the whole view state, so Back, reloading and shared links restore the view.
const DEFAULT_STATE = { view: "cohort", id: "", output: "", by: "", sort: "span", order: "down", search: "", page: "1", colour: "score", from: "", to: "" };
// Block 0 is the report, and the others hold the details of `report.blockSize` stays each.
const encodedBlocks = getElement("report").textContent.split("\n");
const decodedBlocks = new Map();
let report, latestRenderId = 0;

// Return a cached promise of the JSON in `encodedBlocks[index]`.
function decodeBlock(index) {
  if (!decodedBlocks.has(index)) {
    const bytes = Uint8Array.from(atob(encodedBlocks[index]), char => char.charCodeAt(0));
    decodedBlocks.set(index, new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("deflate"))).json());
  }
  return decodedBlocks.get(index);
}

const parseHash = () => ({ ...DEFAULT_STATE, ...Object.fromEntries(new URLSearchParams(location.hash.slice(1))) });

// Return the current hash with `changes` applied, and default values omitted.
// Changing the view resets the stay and its time range. Changing the list's order or filter resets its page.
function buildHash(changes) {
  const stayReset = "view" in changes ? { id: "", from: "", to: "" } : {};
  const pageReset = ["sort", "order", "search", "output"].some(name => name in changes) ? { page: "1" } : {};
  const state = { ...parseHash(), ...stayReset, ...pageReset, ...changes };
  const names = Object.keys(DEFAULT_STATE).filter(name => String(state[name]) !== DEFAULT_STATE[name]);
  return `#${new URLSearchParams(names.map(name => [name, state[name]]))}`;
}

// Return the state in the hash, with defaults for invalid values, and with `output` as an index.
function readState() {
  const state = parseHash();
  const validateChoice = (name, choices) => choices.includes(state[name]) ? state[name] : DEFAULT_STATE[name];
  const validateNumber = name => Number.isFinite(+state[name]) ? state[name] : "";
  const output = Math.max(report.outputs.findIndex(({ name }) => name === state.output), 0);
  return {
    ...state, output, from: validateNumber("from"), to: validateNumber("to"), page: Math.max(parseInt(state.page) || 1, 1),
    view: validateChoice("view", ["cohort", "stays", "stay"]),
    by: Object.hasOwn(report.audits[output].by, state.by) ? state.by : "",
    sort: validateChoice("sort", Object.keys(buildSortKeys(report, output))),
    colour: validateChoice("colour", Object.keys(report.outputs[output].colours)),
  };
}

function createElement(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

// Return a labelled `input` that is bound to the hash parameter `name`.
function createField(label, name, input, value) {
  Object.assign(input, { id: name, value, onchange: () => { location.hash = buildHash({ [name]: input.value }); } });
  return createElement("label", {}, `${label} `, input);
}

// Return a labelled <select> of [value, text] `options` that is bound to the hash parameter `name`.
function createSelect(label, name, options, value) {
  return createField(label, name, createElement("select", {}, ...options.map(([key, text]) => new Option(text, key))), value);
}

// Return a link that applies `changes` to the hash, or plain text if `changes` is falsy.
function createNavigationLink(id, text, changes) {
  return changes ? createElement("a", { id, href: buildHash(changes) }, text) : createElement("span", { className: "note" }, text);
}

// Return the control elements of `state.view`. `stay` is the details of the displayed stay, if there is one.
function createControls(state, stay) {
  const outputOptions = report.outputs.map(({ name }) => [name, name]);
  const controls = outputOptions.length > 1 ? [createSelect("Output", "output", outputOptions, report.outputs[state.output].name)] : [];
  const stays = state.view === "cohort" ? [] : listStays(report, state);
  if (state.view === "cohort") {
    const groupings = Object.keys(report.audits[state.output].by).map(by => [by, { "": "nothing", alarm: `true and false alarms at ${report.threshold}` }[by] ?? by]);
    if (groupings.length > 1) controls.push(createSelect("Compare by", "by", groupings, state.by));
  } else if (state.view === "stays") {
    controls.push(
      createSelect("Sort by", "sort", Object.entries(buildSortKeys(report, state.output)).map(([key, { label }]) => [key, label]), state.sort),
      createSelect("Order", "order", [["down", "highest first"], ["up", "lowest first"]], state.order),
      createNavigationLink("previous", "← Previous page", state.page > 1 && { page: state.page - 1 }),
      createNavigationLink("next", "Next page →", state.page * ROWS_PER_PAGE < stays.length && { page: state.page + 1 }),
    );
  } else if (stay) {
    const index = stays.findIndex(({ id }) => id === state.id);
    const getNeighbourState = offset => index >= 0 && stays[index + offset] && { view: "stay", id: stays[index + offset].id };
    controls.push(
      createNavigationLink("previous", "← Previous stay (P)", getNeighbourState(-1)),
      createNavigationLink("next", "Next stay (N) →", getNeighbourState(1)),
    );
    if (report.outputs[state.output].colours.direction) controls.push(createSelect("Colour by", "colour", [["score", "score"], ["direction", "direction"]], state.colour));
    for (const [label, name] of [[`From ${report.unit}`, "from"], ["to", "to"]]) {
      controls.push(createField(label, name, createElement("input", { type: "number", step: "any" }), state[name]));
    }
  }
  return controls;
}

const describeIncludedStays = () => report.index.length < report.total
  ? `This page holds the ${formatCount(report.index.length)} of ${formatCount(report.total)} stays that ${report.chosen}.`
  : `This page holds all ${formatCount(report.total)} stays.`;

// Return the message for an id or a search that matches no stay, or else "".
function describeMissingStay(state, stay) {
  if (state.view === "stay" && !stay) return `No stay has the id “${state.id}”. ${describeIncludedStays()}`;
  if (state.view === "stays" && !listStays(report, state).length) return `No stay has “${state.search}” in its id or its reason. ${describeIncludedStays()}`;
  return "";
}

async function renderView() {
  const renderId = ++latestRenderId;
  const state = readState();
  const index = report.index.findIndex(({ id }) => id === state.id);
  const stay = state.view === "stay" && index >= 0 && (await decodeBlock(1 + Math.floor(index / report.blockSize)))[index % report.blockSize];
  if (renderId !== latestRenderId) return; // A newer render started while the block was being decoded.
  const builder = new SvgBuilder(Math.max(document.querySelector("main").clientWidth, 720));
  const focusedId = document.activeElement?.id;
  if (state.view === "cohort") drawRelianceChart(builder, report, state);
  if (state.view === "stays") drawStayList(builder, report, state);
  if (stay) drawStay(builder, report, state, stay);
  getElement("message").textContent = describeMissingStay(state, stay);
  getElement("tooltip").hidden = true;
  getElement("picture").replaceWith(builder.buildSvg());
  getElement("controls").replaceChildren(...createControls(state, stay));
  getElement("search").value = state.search;
  for (const view of ["cohort", "stays"]) {
    getElement(`to-${view}`).href = buildHash({ view });
    getElement(`to-${view}`).toggleAttribute("aria-current", view === state.view);
  }
  if (focusedId) getElement(focusedId)?.focus({ preventScroll: focusedId !== "heatmap" });
  document.title = `${{ cohort: "What the model relies on", stays: "Stays", stay: `Stay ${state.id}` }[state.view]} · fitlight`;
  document.body.dataset.renderedHash = location.hash; // Tests wait for this attribute.
}

async function initialisePage() {
  report = await decodeBlock(0);
  DEFAULT_STATE.by = report.initialGrouping;
  const includedOutputs = report.isOutputSelected ? `only the output ${report.outputs[0].name}` : `the ${report.outputs.length} of ${report.allOutputs} outputs that vary most`;
  const outputsNote = report.outputs.length < report.allOutputs ? ` It has ${includedOutputs}.` : "";
  getElement("about").textContent = `${describeIncludedStays()}${outputsNote} It holds patient data. ${report.caveat}`;
  getElement("search-form").addEventListener("submit", event => {
    event.preventDefault();
    const search = getElement("search").value.trim();
    location.hash = buildHash(report.index.some(stay => stay.id === search) ? { view: "stay", id: search, search: "" } : { view: "stays", search });
  });
  for (const format of ["png", "svg"]) {
    getElement(`save-${format}`).addEventListener("click", () => downloadImage(document.title.split(" · fitlight")[0], format));
  }
  document.addEventListener("keydown", event => {
    const linkId = { n: "next", p: "previous" }[event.key.toLowerCase()];
    if (linkId && !event.target.matches("input, select") && !(event.ctrlKey || event.metaKey || event.altKey)) getElement(linkId)?.click();
  });
  let renderedWidth = innerWidth;
  addEventListener("resize", () => {
    if (renderedWidth === innerWidth) return;
    renderedWidth = innerWidth;
    renderView();
  });
  addEventListener("hashchange", event => {
    const [oldView, newView] = [event.oldURL, event.newURL].map(url => new URLSearchParams(new URL(url).hash.slice(1)).get("view"));
    if (oldView !== newView) scrollTo(0, 0);
    renderView();
  });
  await renderView();
}

initialisePage();
