// The cohort's two views: the reliance chart and the list of stays.
const KIND_COLOURS = { value: PRIMARY_COLOUR, measuring: ACCENT_COLOUR, static: "#5aae61" };
const GROUP_COLOURS = ["#1f77b4", "#ff7f0e", "#2ca02c", "#d62728", "#9467bd", "#8c564b"];
const ROWS_PER_PAGE = 25;

// Draw the view's heading, followed by the result's warnings.
function drawHeader(builder, report, heading) {
  builder.addParagraph(heading, { size: 17, bold: true, className: "heading" });
  for (const warning of report.warnings) builder.addParagraph(warning, { fill: INCREASE_COLOUR, className: "warning" });
}

// Draw a bar for each item and group. Each item links to the list of stays, sorted by its effect.
function drawRelianceChart(builder, report, state) {
  const audit = report.audits[state.output];
  const groups = audit.by[state.by];
  const items = audit.rankings[state.by];
  const isGrouped = groups.length > 1;
  drawHeader(builder, report, `${formatCount(report.total)} series, by ${report.method}`);
  if (!items.length) return builder.addParagraph("The model gives every series the same prediction: it relies on nothing.");
  builder.addParagraph(`${audit.words} Choose a feature to list the stays by its effect.`);
  const left = Math.min(findMax(items.map(item => measureText(audit.items[item]))) + 16, 0.4 * builder.width);
  const maxValue = findMax(items.flatMap(item => groups.map(group => group.mean[item] + group.margin[item]))) || 1;
  const scaleX = value => left + (builder.width - left - 70) * Math.max(value, 0) / maxValue;
  const getColour = (item, groupIndex) => isGrouped ? GROUP_COLOURS[groupIndex % GROUP_COLOURS.length] : KIND_COLOURS[audit.kinds[item]];
  const legendEntries = isGrouped
    ? groups.map((group, groupIndex) => [group.name, getColour(0, groupIndex)])
    : new Map(items.map(item => [audit.kinds[item], getColour(item, 0)]));
  builder.addLegend(legendEntries, left);
  const barHeight = isGrouped ? 13 : 17;
  for (const item of items) {
    const name = audit.items[item];
    const lines = wrapText(name, left - 12);
    const height = Math.max(barHeight * groups.length + 7, 17 * lines.length + 4);
    const parent = builder.addLink(buildHash({ view: "stays", sort: `effect ${name}` }), `List the stays by the effect of ${name}`);
    builder.addRect(0, builder.y, builder.width, height, "white", parent);
    builder.addTextLines(lines, left - 8, builder.y + height / 2, { anchor: "end", fill: LINK_COLOUR, parent });
    groups.forEach(({ mean, margin }, groupIndex) => {
      const top = builder.y + height / 2 + (groupIndex - groups.length / 2) * barHeight;
      const middle = top + barHeight / 2;
      builder.addRect(left, top, scaleX(mean[item]) - left, barHeight - 1, getColour(item, groupIndex), parent);
      builder.addPolyline([[scaleX(mean[item] - margin[item]), middle], [scaleX(mean[item] + margin[item]), middle]], "#999", 1.5, parent);
      builder.addText(mean[item], scaleX(mean[item] + margin[item]) + 6, middle, { size: 12, fill: MUTED_COLOUR, parent });
    });
    builder.y += height;
  }
}

// Return { label, getValue(stay) } for each value of the URL's `sort` parameter.
function buildSortKeys(report, output) {
  const { subject } = report.outputs[output];
  const computeError = ({ label, last }) => label === null ? null : +(label - last).toPrecision(3);
  const sortKeys = {
    span: { label: `range of the ${subject}`, getValue: stay => stay.outputs[output].span },
    last: { label: `last ${subject}`, getValue: stay => stay.outputs[output].last },
    peak: { label: `highest ${subject}`, getValue: stay => stay.outputs[output].peak },
    ...report.labelled && {
      label: { label: "label", getValue: stay => stay.outputs[output].label },
      error: { label: "label minus prediction", getValue: stay => computeError(stay.outputs[output]) },
    },
    steps: { label: "steps", getValue: stay => stay.steps },
    id: { label: "id", getValue: stay => stay.id },
  };
  report.audits[output].items.forEach((name, item) => {
    sortKeys[`effect ${name}`] = { label: `effect of ${name}`, getValue: stay => stay.outputs[output].effects[item] };
  });
  return sortKeys;
}

// Return the stays that match `state.search`, sorted by `state.sort`. Null values come last in both orders.
function listStays(report, state) {
  const { getValue } = buildSortKeys(report, state.output)[state.sort];
  const sign = state.order === "up" ? 1 : -1;
  const compareValues = state.sort === "id" ? new Intl.Collator("en", { numeric: true }).compare : (a, b) => a - b;
  const compareNullsLast = (a, b) => a === null || b === null ? (a === null) - (b === null) : sign * compareValues(a, b);
  const query = state.search.toLowerCase();
  const matchesQuery = stay => stay.id.toLowerCase().includes(query) || stay.outputs[state.output].reason.toLowerCase().includes(query);
  return report.index.filter(matchesQuery).sort((a, b) => compareNullsLast(getValue(a), getValue(b)));
}

// Draw page `state.page` of the list of stays. Its column headers link to their sort orders.
function drawStayList(builder, report, state) {
  const stays = listStays(report, state);
  const sortKeys = buildSortKeys(report, state.output);
  const offset = (state.page - 1) * ROWS_PER_PAGE;
  const pageStays = stays.slice(offset, offset + ROWS_PER_PAGE);
  const rangeText = pageStays.length ? `${formatCount(offset + 1)} to ${formatCount(offset + pageStays.length)} of ${formatCount(stays.length)} stays` : "No stays";
  const filterText = state.search ? ` that match “${state.search}”` : "";
  const orderText = state.order === "up" ? "lowest" : "highest";
  drawHeader(builder, report, `${rangeText}${filterText}, by ${sortKeys[state.sort].label}, ${orderText} first (${report.method})`);
  if (!pageStays.length) return;

  const columns = [...new Set(["last", "peak", "span", ...report.labelled ? ["label"] : [], state.sort])].filter(key => key !== "id");
  const columnWidth = 84;
  const idWidth = Math.min(findMax(pageStays.map(stay => measureText(stay.id)), 50) + 16, 0.28 * builder.width);
  const reasonLeft = idWidth + columns.length * columnWidth + 24;
  const headers = columns.map(key => wrapText(sortKeys[key].label, columnWidth - 8, 12, true));
  const headerHeight = 15 * findMax(headers.map(lines => lines.length)) + 8;
  const headerY = builder.y + headerHeight / 2;
  columns.forEach((key, column) => {
    const order = key === state.sort && state.order === "down" ? "up" : "down";
    const parent = builder.addLink(buildHash({ sort: key, order, page: 1 }), `Sort by ${sortKeys[key].label}`);
    builder.addTextLines(headers[column], idWidth + (column + 1) * columnWidth, headerY, { size: 12, bold: true, anchor: "end", fill: LINK_COLOUR, parent });
  });
  for (const [text, x] of [["stay", 4], ["its largest move", reasonLeft]]) builder.addText(text, x, headerY, { size: 12, bold: true });
  builder.y += headerHeight;
  pageStays.forEach((stay, row) => {
    const idLines = wrapText(stay.id, idWidth - 8);
    const reasonLines = wrapText(stay.outputs[state.output].reason, builder.width - reasonLeft - 4, 13);
    const height = 16 * Math.max(idLines.length, reasonLines.length) + 10;
    const y = builder.y + height / 2;
    const parent = builder.addLink(buildHash({ view: "stay", id: stay.id }), `Stay ${stay.id}`);
    builder.addRect(0, builder.y, builder.width, height, row % 2 ? "white" : "#f3f5f7", parent);
    builder.addTextLines(idLines, 4, y, { fill: LINK_COLOUR, parent });
    columns.forEach((key, column) => {
      const value = sortKeys[key].getValue(stay) ?? "";
      const text = key.startsWith("effect") ? formatSigned(value) : value;
      builder.addText(text, idWidth + (column + 1) * columnWidth, y, { anchor: "end", bold: key === state.sort, parent });
    });
    builder.addTextLines(reasonLines, reasonLeft, y, { size: 13, parent });
    builder.y += height;
  });
}
