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

for (const element of document.querySelectorAll(".figure")) {
  const { data, layout } = JSON.parse(element.firstElementChild.textContent);
  Plotly.newPlot(element, data, { template: TEMPLATE, ...layout }, { responsive: true, displaylogo: false });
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
  const numbers = `td:nth-child(${heading.cellIndex + 1})[data-order]`;
  heading.classList.toggle("number", heading.closest("table").querySelector(numbers) !== null);
}
