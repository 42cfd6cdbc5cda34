// Plots and a table of turns, errors and cost.

import { html } from "../shared/ui.js";
import { useEffect, useRef, useState } from "../vendor/preact.js";
import { Choice, Loading, Table, desk, useRoute } from "./desk.js";
import { cost, count } from "./format.js";

const EVERY_MS = 15_000;
const DAY_MS = 86_400_000;
const PERIODS = [["30", "30 days"], ["7", "7 days"], ["90", "90 days"]];
const GROUPS = [["model", "By model"], ["agent", "By agent"]];
const MEASURES = [["turns", "Turns", count], ["errors", "Errors", count], ["cost", "Cost", cost]];
const SUMS = ["turns", "errors", "input_tokens", "output_tokens", "cost"];
// Okabe and Ito's colours, which colour-blind readers can tell apart, after the page's own. The last is for the rest.
const COLOURS = ["#b83a63", "#0072b2", "#e69f00", "#009e73", "#56b4e9", "#999999"];
const dark = matchMedia("(prefers-color-scheme: dark)");

export function Usage() {
  const length = Number(new Map(PERIODS).has(desk.place.days) ? desk.place.days : PERIODS[0][0]);
  const by = desk.place.by === "agent" ? "agent" : "model";
  const days = Array.from({ length }, (_, index) => new Date(Date.now() - (length - 1 - index) * DAY_MS).toISOString().slice(0, 10));
  const usage = useRoute(`admin/usage?since=${days[0]}&until=${days.at(-1)}&by=day&by=${by}`, EVERY_MS);
  const rows = usage.data?.rows ?? [];
  const groups = [...Map.groupBy(rows, (row) => row[by] || "(none)")].sort(([, a], [, b]) => sum(b, "turns") - sum(a, "turns"));
  const rest = groups.slice(COLOURS.length - 1).flatMap(([, its]) => its);
  const series = groups.length > COLOURS.length ? [...groups.slice(0, COLOURS.length - 1), ["The rest", rest]] : groups;
  const table = (label, heading, lines) =>
    html`<${Table}
      label=${label} columns=${[heading, "#Turns", "#Errors", "#Tokens in", "#Tokens out", "#Cost"]}
      rows=${lines.map(([name, its]) => [name, ...SUMS.map((key) => (key === "cost" ? cost : count)(sum(its, key)))])}
    />`;
  const named = ([name, its], index) => [html`<i class="swatch" style=${{ background: COLOURS[index] ?? COLOURS.at(-1) }}></i><bdi>${name}</bdi>`, its];

  return html`<section class="panel">
    <header>
      <h2>Usage</h2>
      <${Choice} label="Group" field="by" choices=${GROUPS} />
      <${Choice} label="Period" field="days" choices=${PERIODS} />
    </header>
    <${Loading} ...${usage} />
    ${usage.data && rows.length === 0 && html`<p class="quiet">No model was called in these days.</p>`}
    ${rows.length > 0 &&
    html`<div class="plots">
        ${MEASURES.map(
          ([key, name, format]) => html`<figure key=${key}>
            <figcaption>${name} <b>${format(sum(rows, key))}</b></figcaption>
            <${Plot} label="${name} by day and ${by}; the tables below have the numbers" days=${days} series=${series} measure=${key} />
          </figure>`,
        )}
      </div>
      ${table(`Usage by ${by}`, by === "model" ? "Model" : "Agent", groups.map(named))}
      <details class="fold">
        <summary>Each day, in UTC</summary>
        ${table("Usage by day", "Day", [...Map.groupBy(rows, ({ day }) => day)].reverse())}
      </details>`}
  </section>`;
}

const sum = (rows, key) => rows.reduce((total, row) => total + row[key], 0);

/** Stacked bars. `series` are pairs of a name and its rows. */
function Plot({ label, days, series, measure }) {
  const canvas = useRef();
  const [isDark, setDark] = useState(dark.matches);
  const datasets = series.map(([name, rows], index) => ({
    label: name,
    backgroundColor: COLOURS[index],
    data: days.map((day) => sum(rows.filter((row) => row.day === day), measure)),
  }));
  useEffect(() => {
    const leaving = new AbortController();
    dark.addEventListener("change", () => setDark(dark.matches), { signal: leaving.signal });
    import("../vendor/chart.js").then(({ Chart }) => {
      if (leaving.signal.aborted) return;
      const { color, borderColor, fontFamily } = getComputedStyle(canvas.current);
      const ticks = { color, font: { family: fontFamily, size: 11 } };
      const scales = {
        x: { stacked: true, grid: { display: false }, ticks: { ...ticks, maxRotation: 0, maxTicksLimit: 4 } },
        y: { stacked: true, grid: { color: borderColor }, border: { display: false }, ticks: { ...ticks, maxTicksLimit: 5, precision: measure === "cost" ? undefined : 0 } },
      };
      const labels = days.map((day) => new Date(day).toLocaleDateString([], { day: "numeric", month: "short", timeZone: "UTC" }));
      const options = { scales, animation: false, maintainAspectRatio: false, interaction: { mode: "index", intersect: false } };
      const chart = new Chart(canvas.current, { type: "bar", data: { labels, datasets }, options });
      leaving.signal.addEventListener("abort", () => chart.destroy());
    });
    return () => leaving.abort();
  }, [JSON.stringify([days[0], datasets]), isDark]);
  return html`<div class="plot"><canvas ref=${canvas} role="img" aria-label=${label}></canvas></div>`;
}
