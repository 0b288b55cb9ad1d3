// The detail view of one stay: its prediction, each episode's story and waterfall, and a heatmap of the method's scores.
// A palette has the RGB colours of the largest positive and negative scores.
const IMPORTANCE_PALETTE = [[98, 0, 150], [27, 120, 55]], DIRECTION_PALETTE = [[165, 15, 21], [18, 73, 132]];
const MIN_ROW_HEIGHT = 18, MIN_COLUMN_WIDTH = 4;

// Draw the view for the times from `state.from` to `state.to`. `view` holds the data and scales that its panels share.
function drawStay(builder, report, state, stay) {
  const output = stay.outputs[state.output];
  const maxStep = output.prediction.length - 1;
  const getTime = step => +(stay.origin + step * report.step).toPrecision(10);
  const findStep = (time, fallback) => time === "" ? fallback : clampValue(Math.floor((time - stay.origin) / report.step + 1e-9), 0, maxStep);
  const formatStep = step => stay.times?.[step] ?? `${report.unit} ${getTime(step)}`;
  const firstStep = findStep(state.from, 0);
  const lastStep = Math.max(findStep(state.to, maxStep), firstStep);
  const stepCount = lastStep - firstStep + 1;
  const names = stay.features.map(feature => report.features[feature].name);
  const left = Math.min(findMax(names.map(name => measureText(name, 13)), 60) + 14, 0.34 * builder.width);
  const right = builder.width - 14;
  const scaleX = step => left + (right - left) * (step - firstStep + 0.5) / stepCount;
  const { subject } = report.outputs[state.output];
  const view = { report, state, stay, output, subject, names, firstStep, lastStep, stepCount, left, right, scaleX, getTime, formatStep };

  drawHeader(builder, report, `${output.heading} (by ${report.method})`);
  if (stay.facts.length) builder.addParagraph(stay.facts.join("  ·  "), { fill: MUTED_COLOUR, className: "facts" });
  drawPrediction(builder, view);
  output.stories.forEach(story => builder.addParagraph(story, { className: "story" }));
  output.accounts.forEach((attribution, index) => {
    builder.y += 10;
    builder.addParagraph(`${attribution.start === null ? "At" : `${index + 1}.`} ${attribution.story}`, { className: "story" });
    drawWaterfall(builder, view, attribution);
  });
  drawHeatmap(builder, view);
}

function drawTimeAxis(builder, { stay, report, firstStep, lastStep, left, right, scaleX, getTime }) {
  const style = { size: 12, fill: MUTED_COLOUR, anchor: "middle" };
  const times = computeTicks(getTime(firstStep), getTime(lastStep), Math.min((right - left) / 70, lastStep - firstStep || 1));
  for (const time of times) builder.addText(time, scaleX((time - stay.origin) / report.step), builder.y + 10, style);
  builder.addText(stay.axis, (left + right) / 2, builder.y + 26, style);
  builder.y += 40;
}

// Draw the prediction and any expected prediction as lines, over a numbered band for each episode.
function drawPrediction(builder, view) {
  const { report, output, firstStep, lastStep, left, right, scaleX } = view;
  const curves = [[output.expected, ACCENT_COLOUR, 1], [output.prediction, PRIMARY_COLOUR, 2]].filter(([values]) => values);
  const expectedEntry = ["expected, knowing which tests were made but not their results", ACCENT_COLOUR];
  builder.addLegend([[view.subject, PRIMARY_COLOUR], ...output.expected ? [expectedEntry] : []], left);
  const top = builder.y, height = 150;
  const visibleValues = curves.flatMap(([values]) => values.slice(firstStep, lastStep + 1));
  const low = report.bounded ? 0 : findMin(visibleValues);
  const high = findMax(visibleValues, low + (report.bounded ? 0.01 : 1e-9));
  const scaleY = value => top + 22 + (height - 22) * (high - value) / (high - low);
  output.accounts.forEach(({ start, end, ends: [[before], [after]] }, index) => {
    const startX = scaleX(Math.max(start, firstStep)), endX = scaleX(Math.min(end, lastStep));
    if (start === null || startX >= endX) return;
    const colour = after > before ? INCREASE_COLOUR : DECREASE_COLOUR;
    builder.addRect(startX, top, Math.max(endX - startX, 2), height, colour).setAttribute("fill-opacity", 0.12);
    builder.addText(index + 1, (startX + endX) / 2, top + 10, { bold: true, fill: colour, anchor: "middle" });
  });
  for (const tick of computeTicks(low, high, 4)) {
    builder.addPolyline([[left, scaleY(tick)], [right, scaleY(tick)]], GRID_COLOUR);
    builder.addText(tick, left - 8, scaleY(tick), { size: 12, fill: MUTED_COLOUR, anchor: "end" });
  }
  for (const [values, colour, strokeWidth] of curves) {
    const points = values.slice(firstStep, lastStep + 1).map((value, i) => [scaleX(firstStep + i).toFixed(1), scaleY(value).toFixed(1)]);
    builder.addPolyline(points, colour, strokeWidth);
  }
  builder.addElement("circle", { cx: scaleX(lastStep), cy: scaleY(output.prediction[lastStep]), r: 3, fill: PRIMARY_COLOUR });
  builder.y += height;
  drawTimeAxis(builder, view);
}

// Draw an attribution's terms, from the prediction at `start`, or a typical patient's if that is null, to that at `end`.
function drawWaterfall(builder, view, { start, end, ends: [before, after], rows }) {
  const cumulative = rows.reduce((sums, [, , value]) => [...sums, sums.at(-1) + value], [before[0]]);
  const left = 0.42 * builder.width;
  const low = findMin(cumulative);
  const range = findMax(cumulative) - low || 1;
  const scaleX = value => left + 12 + (builder.width - left - 90) * (value - low) / range;
  const parent = builder.addElement("g", { class: "waterfall" });
  // Both functions return the y of the row's centre.
  const addRowLabel = (label, bold) => {
    const lines = wrapText(label, left - 16, 13, bold);
    const height = 15 * lines.length + 5;
    builder.addTextLines(lines, left, builder.y + height / 2, { size: 13, bold, anchor: "end", parent });
    builder.y += height;
    return builder.y - height / 2;
  };
  const addEndpoint = (label, [value, text]) => {
    const y = addRowLabel(label, true);
    builder.addElement("circle", { cx: scaleX(value), cy: y, r: 4, fill: PRIMARY_COLOUR }, parent);
    builder.addText(text, scaleX(value) + 9, y, { size: 13, bold: true, parent });
    return y;
  };
  const rowCentres = [addEndpoint(start === null ? "a typical patient" : view.formatStep(start), before)];
  rows.forEach(([kind, label, value, text], index) => {
    const y = addRowLabel(label, false);
    const [barLeft, barRight] = [scaleX(cumulative[index]), scaleX(cumulative[index + 1])].sort((a, b) => a - b);
    const signColour = value > 0 ? INCREASE_COLOUR : DECREASE_COLOUR;
    builder.addRect(barLeft, y - 7, Math.max(barRight - barLeft, 1), 14, ["others", "rest"].includes(kind) ? "#9aa5af" : signColour, parent);
    builder.addText(text, barRight + 6, y, { size: 13, parent });
    rowCentres.push(y);
  });
  rowCentres.push(addEndpoint(view.formatStep(end), after));
  cumulative.forEach((sum, index) => builder.addPolyline([[scaleX(sum), rowCentres[index]], [scaleX(sum), rowCentres[index + 1]]], "#777", 0.7, parent));
  builder.y += 6;
}

// Return a cell's CSS colour, on a square-root scale from white at 0 to that of `palette` at `maxMagnitude`.
function computeCellColour(value, maxMagnitude, palette) {
  const intensity = Math.sqrt(Math.abs(value) / maxMagnitude);
  return `rgb(${palette[value > 0 ? 0 : 1].map(channel => Math.round(255 + (channel - 255) * intensity))})`;
}

// Return the heatmap's row for `stay.features[index]`. `cellIndices` maps each visible measured step to its index in the
// feature's arrays, and `peakSteps` maps each column to its step with the largest magnitude.
function buildHeatmapRow({ state, stay, output, names, firstStep, lastStep }, index, findColumn) {
  const cellIndices = new Map(), peakSteps = new Map();
  const getValue = step => output[state.colour][index][cellIndices.get(step)];
  let step = 0, maxMagnitude = 0, peakStep;
  for (const [cellIndex, gap] of stay.gaps[index].entries()) {
    step += gap;
    if (step < firstStep || step > lastStep) continue;
    cellIndices.set(step, cellIndex);
    const column = findColumn(step), magnitude = Math.abs(getValue(step));
    if (!peakSteps.has(column) || magnitude > Math.abs(getValue(peakSteps.get(column)))) peakSteps.set(column, step);
    if (peakStep === undefined || magnitude > maxMagnitude) [peakStep, maxMagnitude] = [step, magnitude];
  }
  return { index, name: names[index], cellIndices, peakSteps, peakStep, maxMagnitude, getValue };
}

// Draw a row for each feature, by descending peak magnitude. A column that covers several steps shows their largest magnitude.
function drawHeatmap(builder, view) {
  const { report, state, firstStep, stepCount, left, right, names } = view;
  const legend = report.outputs[state.output].colours[state.colour];
  const columnCount = Math.min(stepCount, Math.floor((right - left) / MIN_COLUMN_WIDTH));
  const columnWidth = (right - left) / columnCount;
  const findColumn = step => Math.floor((step - firstStep) * columnCount / stepCount);
  const rows = names.map((_, index) => buildHeatmapRow(view, index, findColumn)).sort((a, b) => b.maxMagnitude - a.maxMagnitude);
  const maxMagnitude = rows[0]?.maxMagnitude ?? 0;
  const downsamplingNote = columnCount < stepCount ? " A column shows the strongest of its steps." : "";
  builder.y += 14;
  builder.addParagraph(`${legend.title}: ${legend.colours}. The darkest is ${maxMagnitude}. Grey was not measured.${downsamplingNote}`, { className: "legend" });
  if (!rows.length) return builder.addParagraph("Nothing was measured.");
  const parent = builder.addElement("g", { id: "heatmap", tabindex: 0, role: "application", "aria-label": "The scores. The arrow keys move through them." });
  for (const row of rows) {
    const lines = wrapText(row.name, left - 10, 13);
    Object.assign(row, { y: builder.y, height: Math.max(MIN_ROW_HEIGHT, 15 * lines.length + 2) });
    builder.addTextLines(lines, left - 8, row.y + row.height / 2, { size: 13, anchor: "end" });
    builder.addRect(left, row.y, right - left, row.height - 1, "#d9d9d9", parent);
    for (const [column, step] of row.peakSteps) {
      const fill = computeCellColour(row.getValue(step), maxMagnitude || 1, legend.is_direction ? DIRECTION_PALETTE : IMPORTANCE_PALETTE);
      const x = Math.round(left + column * columnWidth);
      builder.addRect(x, row.y, Math.round(left + (column + 1) * columnWidth) - x, row.height - 1, fill, parent);
    }
    builder.y += row.height;
  }
  drawTimeAxis(builder, view);
  attachCursor(builder, view, parent, rows, { columnWidth, columnCount, findColumn });
}

// Return the lines of the tooltip for the cell of `row` at `step`.
function describeCell({ report, stay, output, formatStep, subject }, row, step) {
  const expectedText = output.expected ? ` (expected ${output.expected[step]})` : "";
  const lines = [`${formatStep(step)}: ${subject} ${output.prediction[step]}${expectedText}`];
  const cellIndex = row.cellIndices.get(step);
  if (cellIndex === undefined) return [...lines, `${row.name}: not measured`];
  lines.push(`${row.name}: ${stay.values[row.index][cellIndex]} ${report.features[stay.features[row.index]].unit}`.trim());
  lines.push(`score: ${output.score[row.index][cellIndex]}`);
  return output.direction ? [...lines, `direction: ${formatSigned(output.direction[row.index][cellIndex])}`] : lines;
}

// Add a cell cursor with a tooltip, which both the pointer and the keyboard move. It starts at the largest magnitude.
function attachCursor(builder, view, heatmap, rows, { columnWidth, columnCount, findColumn }) {
  const cursor = builder.addElement("rect", { id: "cursor", fill: "none", stroke: "black", "stroke-width": 2, visibility: "hidden", "pointer-events": "none" });
  const tooltip = getElement("tooltip");
  const position = { row: 0, step: rows[0].peakStep ?? view.firstStep };
  function showCursor() {
    const row = rows[position.row];
    setAttributes(cursor, { x: view.left + findColumn(position.step) * columnWidth, y: row.y, width: columnWidth, height: row.height - 1, visibility: "visible" });
    Object.assign(tooltip, { textContent: describeCell(view, row, position.step).join("\n"), hidden: false });
    const bounds = cursor.getBoundingClientRect();
    const fitsOnRight = bounds.right + 8 + tooltip.offsetWidth < document.documentElement.clientWidth;
    tooltip.style.left = `${scrollX + (fitsOnRight ? bounds.right + 8 : Math.max(bounds.left - 8 - tooltip.offsetWidth, 0))}px`;
    tooltip.style.top = `${scrollY + Math.min(bounds.bottom + 4, innerHeight - tooltip.offsetHeight - 4)}px`;
  }
  function hideCursor() {
    cursor.setAttribute("visibility", "hidden");
    tooltip.hidden = true;
  }
  heatmap.addEventListener("pointermove", event => {
    const point = new DOMPoint(event.clientX, event.clientY).matrixTransform(builder.svg.getScreenCTM().inverse());
    const column = clampValue(Math.floor((point.x - view.left) / columnWidth), 0, columnCount - 1);
    position.row = Math.max(rows.findLastIndex(row => row.y <= point.y), 0);
    position.step = rows[position.row].peakSteps.get(column) ?? view.firstStep + Math.ceil(column * view.stepCount / columnCount);
    showCursor();
  });
  heatmap.addEventListener("keydown", event => {
    const offsetsByKey = { ArrowLeft: [0, -1], ArrowRight: [0, 1], ArrowUp: [-1, 0], ArrowDown: [1, 0], Home: [0, -Infinity], End: [0, Infinity] };
    if (event.key === "Escape") hideCursor();
    if (!Object.hasOwn(offsetsByKey, event.key) || event.altKey) return;
    event.preventDefault();
    const [rowOffset, stepOffset] = offsetsByKey[event.key];
    position.row = clampValue(position.row + rowOffset, 0, rows.length - 1);
    position.step = clampValue(position.step + stepOffset, view.firstStep, view.lastStep);
    showCursor();
    cursor.scrollIntoView({ block: "nearest" });
    showCursor(); // The tooltip's position depends on the scroll offset.
  });
  heatmap.addEventListener("focus", showCursor);
  for (const eventType of ["pointerleave", "blur"]) heatmap.addEventListener(eventType, hideCursor);
}
