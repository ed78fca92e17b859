const AXIS = { gridcolor: "#eceef1", zerolinecolor: "#d5dae0", automargin: true, title: { standoff: 8 } };
const TEMPLATE = {
  layout: {
    font: { family: "system-ui, sans-serif", color: "#1d2733" },
    colorway: PALETTE,
    height: 360,
    margin: { l: 10, r: 10, t: 36, b: 10 },
    legend: { orientation: "h", x: 0, y: 1, yanchor: "bottom" },
    hovermode: "closest",
    hoverlabel: { namelength: -1 },
    xaxis: AXIS,
    yaxis: AXIS,
  },
};

const CONFIG = { responsive: true, displaylogo: false, modeBarButtons: [["toImage", "zoom2d", "pan2d", "resetScale2d"]] };
const MOST_BARS = 5000;

// The slices of each lane that the range shows. Neighbours too narrow to tell apart become one bar.
function visibleBars({ lanes, names, colours, msPerTick }, [from, to]) {
  const traces = {};
  for (const [name, color] of Object.entries(colours)) {
    const style = { type: "bar", orientation: "h", width: 0.8, marker: { color }, textposition: "inside" };
    const labels = { insidetextanchor: "middle", textangle: 0, hovertemplate: "%{customdata}<br>%{x:.4~g} ms" };
    traces[name] = { name, base: [], x: [], y: [], text: [], customdata: [], ...style, ...labels };
  }
  const pixel = (to - from) / 1100;
  const narrow = pixel * Math.max(1, (1100 * lanes.length) / MOST_BARS);
  lanes.forEach(([steps, lengths, numbers], lane) => {
    let open = null;
    const close = () => {
      if (!open) return;
      const [name, kind] = names[open.number];
      const trace = traces[kind];
      const length = open.end - open.start;
      trace.base.push(open.start);
      trace.x.push(open.count > 1 ? open.busy : length > 4 * pixel ? length - pixel / 2 : length);
      trace.y.push(lane);
      trace.text.push(open.count === 1 && length > 7 * pixel * name.length ? name : "");
      trace.customdata.push(open.count > 1 ? `${open.count} slices, such as ${name}` : name);
    };
    let tick = 0;
    steps.forEach((step, n) => {
      const start = (tick += step) * msPerTick;
      const length = lengths[n] * msPerTick;
      if (start + length < from || start > to) return;
      if (open && start + length - open.start < narrow) {
        if (length > open.longest) Object.assign(open, { longest: length, number: numbers[n] });
        Object.assign(open, { end: start + length, busy: open.busy + length, count: open.count + 1 });
      } else {
        close();
        open = { start, end: start + length, busy: length, longest: length, number: numbers[n], count: 1 };
      }
    });
    close();
  });
  return Object.values(traces);
}

for (const element of document.querySelectorAll(".figure")) {
  const { data, layout, slices } = JSON.parse(element.firstElementChild.textContent);
  element.style.height = `${layout.height ?? TEMPLATE.layout.height}px`;
  const whole = slices && [...layout.xaxis.range];
  Plotly.newPlot(element, slices ? visibleBars(slices, whole) : data, { template: TEMPLATE, ...layout }, CONFIG);
  if (slices) {
    element.on("plotly_relayout", () => {
      const range = element.layout.xaxis.autorange ? whole : element.layout.xaxis.range;
      const xaxis = { ...element.layout.xaxis, range: [...range], autorange: false };
      Plotly.react(element, visibleBars(slices, range), { ...element.layout, xaxis }, CONFIG);
    });
  }
}

function sortBy(heading) {
  const body = heading.closest("table").tBodies[0];
  const sign = heading.ariaSort === "ascending" ? -1 : 1;
  const entries = [...body.rows].map((row) => {
    const cell = row.cells[heading.cellIndex];
    return { row, text: cell.textContent, order: Number(cell.dataset.order) };
  });
  const collator = new Intl.Collator(undefined, { numeric: true });
  // Empty cells stay last either way, and text goes after numbers.
  entries.sort(
    (a, b) =>
      !a.text - !b.text ||
      isNaN(a.order) - isNaN(b.order) ||
      sign * (isNaN(a.order) ? collator.compare(a.text, b.text) : a.order - b.order),
  );
  for (const other of heading.parentElement.cells) other.removeAttribute("aria-sort");
  heading.ariaSort = sign > 0 ? "ascending" : "descending";
  for (const { row } of entries) body.append(row);
}

for (const heading of document.querySelectorAll("th")) {
  heading.addEventListener("click", () => sortBy(heading));
  const cells = [...heading.closest("table").rows].map((row) => row.cells[heading.cellIndex]);
  if (cells.some((cell) => "order" in cell.dataset)) for (const cell of cells) cell.classList.add("number");
}
