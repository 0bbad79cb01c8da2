// Draws a cell's trends when it is first opened. vl-convert bundles this with Vega-Lite, and provides vegaEmbed.

const MIN_DISTANCE = 1e-12; // a log scale has no zero, and the same backend repeats exactly
const MAX_POINTS = 45; // on more nights than this, only the broken and the lone ones get a point
const HEIGHT = 120;

const colour = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();

function rowsOf({ nights, failed }, figures) {
  const broken = new Set(failed);
  return figures.map((figure, number) => {
    const [value, ...band] = figure ?? [null];
    const isDistance = band.length === 1;
    const drawn = isDistance ? Math.max(value, MIN_DISTANCE) : value;
    const isLone = !figures[number - 1] && !figures[number + 1]; // no line reaches it
    const hasPoint = broken.has(number) || isLone || figures.length <= MAX_POINTS;
    const row = { night: nights[number], broken: broken.has(number), hasPoint, isDistance };
    const [lowest, highest] = isDistance ? [null, ...band] : band;
    return { ...row, value, drawn, lowest, highest, limit: lowest ?? highest ?? null };
  });
}

function powersOfTen(least, most) {
  const [first, last] = [Math.ceil(Math.log10(least)), Math.floor(Math.log10(most))];
  const step = Math.ceil((last - first + 1) / 5);
  return Array.from({ length: Math.floor((last - first) / step) + 1 }, (_, number) => 10 ** (last - number * step));
}

function chartOf(rows, unit) {
  const isDistance = rows.some((row) => row.isDistance);
  const numbers = rows.flatMap((row) => [row.drawn, row.limit]).filter((number) => number !== null);
  const [least, most] = [Math.min(...numbers), Math.max(...numbers)];
  const margin = (most - least) / 8 || Math.abs(most) / 20 || 0.05;
  const domain = isDistance ? [least / 10, most * 10] : [least - margin, most + margin];
  const isPercent = unit === "%";
  const format = isPercent ? ".3~p" : isDistance ? ".0e" : ".3~r";
  const scale = { type: isDistance ? "log" : "linear", domain, nice: false };
  const axis = isDistance ? { format, values: powersOfTen(...domain) } : { format, tickCount: 4 };
  const y = (field) => ({ field, type: "quantitative", title: null, scale, axis });
  const labels = { labelAngle: 0, labelOverlap: "greedy", labelSeparation: 16, labelBound: true };
  const tooltip = [
    { field: "night" },
    { field: "value", type: "quantitative", format: isPercent ? ".3~p" : ".4~g" },
    { field: "range", title: "passes" },
  ];
  const shown = (number) => (isPercent ? `${Number((number * 100).toPrecision(3))}%` : number);
  const passing = (row) => ({
    low: row.lowest ?? domain[0],
    high: row.highest ?? domain[1],
    range: `${row.lowest === null ? "up to" : "from"} ${shown(row.limit)}`,
  });
  const values = rows.map((row) => ({ ...row, ...(row.limit === null ? { range: "no limit stored" } : passing(row)) }));
  // Left to itself, Vega-Lite would put the nights that have no figure last.
  const nights = { domain: rows.map((row) => row.night) };
  const tone = (otherwise) => ({ condition: { test: "datum.broken", value: colour("fail") }, value: colour(otherwise) });
  return {
    width: "container",
    height: HEIGHT,
    background: null,
    data: { values },
    encoding: { x: { field: "night", type: "ordinal", scale: nights, title: null, axis: labels } },
    layer: [
      {
        transform: [{ filter: "datum.limit !== null" }],
        mark: { type: "bar", width: { band: 1 }, fill: colour("band"), stroke: colour("band") },
        encoding: { y: y("high"), y2: { field: "low" } },
      },
      { mark: { type: "line", color: colour("line"), strokeWidth: 1.5 }, encoding: { y: y("drawn") } },
      {
        mark: { type: "circle", size: rows.length > MAX_POINTS ? 24 : 50 },
        encoding: {
          y: y("drawn"),
          tooltip,
          color: tone("line"),
          opacity: { condition: { test: "datum.hasPoint", value: 1 }, value: 0 },
        },
      },
      {
        name: "missing",
        transform: [{ filter: "datum.value === null" }],
        mark: { type: "text", text: "×", y: HEIGHT - 4, fontSize: rows.length > MAX_POINTS ? 11 : 16, fontWeight: "bold" },
        encoding: { color: tone("muted"), tooltip: [{ field: "night" }] },
      },
    ],
    config: {
      aria: false,
      font: getComputedStyle(document.body).fontFamily,
      view: { stroke: null },
      scale: { bandPaddingInner: 0, bandPaddingOuter: 0 },
      axis: { domain: false, ticks: false, labelPadding: 6, labelColor: colour("muted"), gridColor: colour("rule") },
    },
  };
}

function draw(cell) {
  const source = cell.querySelector(".trends > script");
  if (!cell.open || !source) return;
  const [trends, place] = [JSON.parse(source.textContent), source.parentElement];
  source.remove();
  // All are laid out before any is drawn, since a chart takes the width that it finds.
  const charts = trends.figures.map(([name, figures, unit]) => {
    const figure = place.appendChild(document.createElement("figure"));
    figure.appendChild(document.createElement("figcaption")).textContent = unit && unit !== "%" ? `${name} (${unit})` : name;
    return [figure.appendChild(document.createElement("div")), chartOf(rowsOf(trends, figures), unit)];
  });
  // `ast` interprets Vega's expressions, as the page allows no eval.
  for (const [element, chart] of charts) vegaEmbed(element, chart, { actions: false, renderer: "svg", ast: true });
}

function openLinked(hash) {
  const cell = document.getElementById(hash.slice(1));
  if (cell instanceof HTMLDetailsElement) cell.open = true;
}

// Puts a cell in the address bar, with no jump and no step for the back button.
function takeAddress(cell) {
  const [left, top] = [scrollX, scrollY];
  location.replace(`#${cell.id}`);
  scrollTo({ left, top, behavior: "instant" });
}

for (const cell of document.querySelectorAll("#cells > details")) {
  cell.addEventListener("toggle", () => draw(cell));
  cell.querySelector("summary").addEventListener("click", () => {
    if (!cell.open) takeAddress(cell); // the click is about to open it
  });
  draw(cell);
}
// A link to the present address fires no hashchange.
for (const link of document.querySelectorAll('a[href^="#"]')) link.addEventListener("click", () => openLinked(link.hash));
addEventListener("hashchange", () => openLinked(location.hash));
openLinked(location.hash);

// When the job stops, nothing writes a newer page to say so.
const overdue = document.getElementById("overdue");
overdue.hidden = Date.now() < Date.parse(overdue.dataset.at);
