// SVG drawing primitives. Each view is one SVG, so that it can be exported whole. Names and ids are inserted only as textContent.
const getElement = id => document.getElementById(id);
const PRIMARY_COLOUR = "#1f3b57", ACCENT_COLOUR = "#e08214", GRID_COLOUR = "#e3e6e9";
const TEXT_COLOUR = "#1b2733", MUTED_COLOUR = "#55626e", LINK_COLOUR = "#1a5a96";
const INCREASE_COLOUR = "#c0392b", DECREASE_COLOUR = "#2166ac";
const FONT_FAMILY = "system-ui, sans-serif", FONT_SIZE = 14;
const measuringContext = document.createElement("canvas").getContext("2d");

const findMax = (values, initial = -Infinity) => values.reduce((a, b) => Math.max(a, b), initial);
const findMin = values => values.reduce((a, b) => Math.min(a, b), Infinity);
const clampValue = (value, min, max) => Math.min(Math.max(value, min), max);
const formatSigned = value => (value > 0 ? "+" : "") + value;
const formatCount = count => count.toLocaleString("en");

function setAttributes(node, attributes) {
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  return node;
}

// Return the width of `text`, in pixels.
function measureText(text, size = FONT_SIZE, bold = false) {
  measuringContext.font = `${bold ? "bold " : ""}${size}px ${FONT_FAMILY}`;
  return measuringContext.measureText(text).width;
}

// Split `text` into lines of at most `maxWidth` pixels. A wider word is split between characters, never truncated.
function wrapText(text, maxWidth, size = FONT_SIZE, bold = false) {
  const fitsWidth = line => measureText(line.trimEnd(), size, bold) <= maxWidth;
  const lines = [""];
  for (const word of text.split(/(?<= )/)) {
    for (const token of fitsWidth(word) ? [word] : [...word]) {
      if (lines.at(-1) && !fitsWidth(lines.at(-1) + token)) lines.push("");
      lines[lines.length - 1] += token;
    }
  }
  return lines;
}

// Return about `targetCount` axis ticks in [low, high], spaced by 1, 2 or 5 times a power of ten.
function computeTicks(low, high, targetCount) {
  const minSpacing = (high - low || 1) / targetCount;
  const power = 10 ** Math.floor(Math.log10(minSpacing));
  const spacing = power * [1, 2, 5, 10].find(factor => factor * power >= minSpacing);
  const first = Math.ceil(low / spacing - 1e-9);
  return Array.from({ length: Math.floor(high / spacing + 1e-9) - first + 1 }, (_, i) => +((first + i) * spacing).toPrecision(10));
}

// An SVG that is laid out from top to bottom. `y` is the top of the next element.
class SvgBuilder {
  constructor(width) {
    this.svg = document.createElementNS(getElement("picture").namespaceURI, "svg");
    this.width = width;
    this.y = 0;
    this.background = this.addElement("rect", { width, fill: "white" });
  }

  addElement(tag, attributes, parent = this.svg) {
    return parent.appendChild(setAttributes(document.createElementNS(this.svg.namespaceURI, tag), attributes));
  }

  // Add one line of text, vertically centred on `y`.
  addText(text, x, y, { size = FONT_SIZE, bold = false, fill = TEXT_COLOUR, anchor = "start", parent } = {}) {
    const style = { "font-size": size, "font-weight": bold ? "bold" : "normal", "text-anchor": anchor };
    // XML cannot represent most control characters.
    this.addElement("text", { x, y: y + 0.35 * size, fill, ...style }, parent).textContent = String(text).replace(/[\0-\x1f]/g, " ");
  }

  // Add several lines of text, vertically centred on `y`.
  addTextLines(lines, x, y, options = {}) {
    const lineHeight = 1.15 * (options.size ?? FONT_SIZE);
    lines.forEach((line, i) => this.addText(line, x, y + (i - (lines.length - 1) / 2) * lineHeight, options));
  }

  // Add wrapped text at `this.y`, and advance `this.y` past it.
  addParagraph(text, { size = 15, bold = false, fill = TEXT_COLOUR, className = "paragraph" } = {}) {
    const parent = this.addElement("g", { class: className });
    for (const line of wrapText(text, this.width - 16, size, bold)) {
      this.addText(line, 4, this.y + 0.7 * size, { size, bold, fill, parent });
      this.y += 1.4 * size;
    }
    this.y += 6;
  }

  addRect(x, y, width, height, fill, parent) {
    return this.addElement("rect", { x, y, width: Math.max(width, 0), height, fill }, parent);
  }

  addPolyline(points, stroke, strokeWidth = 1, parent) {
    this.addElement("polyline", { points: points.join(" "), stroke, fill: "none", "stroke-width": strokeWidth }, parent);
  }

  addLink(href, label) {
    return this.addElement("a", { href, "aria-label": label });
  }

  // Add a legend of [name, colour] `entries` at `this.y`, and advance `this.y` past it.
  addLegend(entries, left) {
    let x = left;
    for (const [name, colour] of entries) {
      const width = measureText(name, 13) + 36;
      if (x > left && x + width > this.width) [x, this.y] = [left, this.y + 20];
      this.addRect(x, this.y + 4, 12, 12, colour);
      this.addText(name, x + 17, this.y + 10, { size: 13 });
      x += width;
    }
    this.y += 26;
  }

  // Set the final height, and return the <svg> element.
  buildSvg() {
    const height = Math.ceil(this.y + 8);
    this.background.setAttribute("height", height);
    return setAttributes(this.svg, { id: "picture", width: this.width, height, viewBox: `0 0 ${this.width} ${height}`, "font-family": FONT_FAMILY });
  }
}

// Download the current view as `name`.`format`, where `format` is "png" or "svg".
async function downloadImage(name, format) {
  const svg = getElement("picture").cloneNode(true);
  svg.querySelector("#cursor")?.remove();
  let blob = new Blob([new XMLSerializer().serializeToString(svg)], { type: "image/svg+xml" });
  if (format === "png") {
    const image = Object.assign(new Image(), { src: URL.createObjectURL(blob) });
    await image.decode();
    const scale = Math.min(2, 16000 / image.height); // Browsers limit the height of a canvas.
    const canvas = Object.assign(document.createElement("canvas"), { width: image.width * scale, height: image.height * scale });
    canvas.getContext("2d").drawImage(image, 0, 0, canvas.width, canvas.height);
    blob = await new Promise(resolve => canvas.toBlob(resolve));
  }
  Object.assign(document.createElement("a"), { href: URL.createObjectURL(blob), download: `${name}.${format}` }).click();
}
