// Charts of the last seconds, drawn as SVG at the size that the page gives them.

const SVG = document.querySelector("svg").namespaceURI;
const MARGIN = { left: 40, right: 4, top: 20, bottom: 20 };

function shape(parent, tag, attributes, text = "") {
  const node = parent.appendChild(document.createElementNS(SVG, tag));
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.textContent = text;
  return node;
}

// The least of 1, 2, 5, 10, 20 and so on that is at least `least`.
function roundStep(least) {
  const power = 10 ** Math.floor(Math.log10(Math.max(least, 1)));
  return [1, 2, 5, 10].map((factor) => factor * power).find((step) => step >= least);
}

class Chart {
  // `view` has the time `now` and the `span` of seconds before it. If `now` is in the past, `frozenAt` is the wall
  // clock's time then. `peak` is the largest value to be shown.
  constructor(svg, view, peak) {
    this.svg = svg;
    this.view = view;
    const { width, height } = svg.getBoundingClientRect();
    this.right = width - MARGIN.right;
    this.bottom = height - MARGIN.bottom;
    this.step = roundStep(peak / Math.floor(height / 50));
    this.top = this.step * Math.max(Math.ceil(peak / this.step), 2);
    svg.replaceChildren();
    this.drawAxes();
  }

  x(time) {
    return this.right - Math.min((this.view.now - time) / this.view.span, 1) * (this.right - MARGIN.left);
  }

  y(value) {
    return this.bottom - (value / this.top) * (this.bottom - MARGIN.top);
  }

  drawAxes() {
    for (let value = 0; value <= this.top; value += this.step) {
      const y = this.y(value);
      shape(this.svg, "line", { class: "grid", x1: MARGIN.left, x2: this.right, y1: y, y2: y });
      shape(this.svg, "text", { x: MARGIN.left - 6, y: y + 4, "text-anchor": "end" }, compact(value));
    }
    const { now, span, frozenAt } = this.view;
    const ticks = this.right < 600 ? 1 : span < 120 ? 6 : 5;
    for (let tick = 0; tick <= ticks; ++tick) {
      const ago = (span * tick) / ticks;
      const anchor = tick === 0 ? "end" : tick === ticks ? "start" : "middle";
      const place = { x: this.x(now - ago), y: this.bottom + 15, "text-anchor": anchor };
      const relative = tick === 0 ? "now" : `${duration(ago)} ago`;
      shape(this.svg, "text", place, frozenAt ? clockTime(frozenAt - 1000 * ago) : relative);
    }
  }

  describe(summary) {
    this.svg.setAttribute("aria-label", summary);
  }

  drawLayouts(samples) {
    const starts = samples.filter((sample, i) => sample.layout !== samples[i - 1]?.layout);
    starts.forEach((start, i) => {
      const x = this.x(start.time);
      const width = this.x(starts[i + 1]?.time ?? this.view.now) - x;
      const height = this.bottom - MARGIN.top;
      shape(this.svg, "rect", { class: `band ${start.layout}`, x, y: MARGIN.top, width, height });
    });
  }

  drawSeries(samples, valueOf, kind = "") {
    if (samples.length === 0) return;
    const points = samples.map((sample) => `${this.x(sample.time).toFixed(1)},${this.y(valueOf(sample)).toFixed(1)}`);
    const floor = [samples.at(-1), samples[0]].map((sample) => `${this.x(sample.time)},${this.bottom}`);
    shape(this.svg, "polygon", { class: "area", points: [...points, ...floor].join(" ") });
    shape(this.svg, "polyline", { class: `line ${kind}`, points: points.join(" ") });
  }

  // The label of EP's goes above its line and TP's below, so that they never meet.
  drawThreshold(layout, value, label) {
    const group = shape(this.svg, "g", { class: `threshold ${layout}` });
    const y = this.y(value);
    shape(group, "line", { x1: MARGIN.left, x2: this.right, y1: y, y2: y });
    const labelY = layout === "ep" ? y - 5 : y + 13;
    const crowded = layout === "tp" && labelY > this.bottom;
    shape(group, "text", { x: MARGIN.left + (crowded ? 130 : 6), y: crowded ? y - 5 : labelY }, label);
  }

  drawCaption(layout, label) {
    shape(this.svg, "text", { class: `caption ${layout}`, x: MARGIN.left + 6, y: MARGIN.top + 15 }, label);
  }

  // The latest first, so that those keep their labels where there is no room for all.
  drawSwitches(switches) {
    let labelled = Infinity;
    for (const { time, report } of switches.toReversed()) {
      const x = this.x(time);
      const group = shape(this.svg, "g", { class: `switch ${report.to}` });
      shape(group, "line", { x1: x, x2: x, y1: MARGIN.top - 14, y2: this.bottom });
      if (labelled - x > 44) {
        shape(group, "text", { x: x - 4, y: MARGIN.top - 5, "text-anchor": "end" }, `→ ${layoutName(report.to)}`);
      }
      labelled = x;
    }
  }

  // Says what the sample under the pointer holds.
  drawReadout(samples, describe) {
    const { pointer } = this.view;
    if (pointer?.svg !== this.svg || samples.length === 0) return;
    const sample = samples.find(({ time }) => this.x(time) >= pointer.x) ?? samples.at(-1);
    const x = this.x(sample.time);
    shape(this.svg, "line", { class: "cursor", x1: x, x2: x, y1: MARGIN.top, y2: this.bottom });
    const text = shape(this.svg, "text", { class: "readout", y: MARGIN.top + 30 }, describe(sample));
    const width = text.getComputedTextLength();
    text.setAttribute("x", x + 6 + width < this.right ? x + 6 : Math.max(x - 6 - width, 0));
  }
}
