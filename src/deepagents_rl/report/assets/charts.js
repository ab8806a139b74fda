// The charts. Plotly reads a little HTML in names, so they are escaped.

const escapeLabel = (text) => text.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");
const themeColor = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();
const DASHES = ["solid", "dot", "dash", "dashdot", "longdash"];
const SHAPES = ["circle", "diamond", "square", "triangle-up"];

function runningMean(values) {
  const reach = Math.ceil(values.length / 25);
  return values.map((value, index) => {
    const near = values.slice(Math.max(0, index - reach), index + reach + 1).filter((other) => other !== null);
    return value === null ? null : mean(near);
  });
}

/** A curve is cut at each change of stage, so that neither its line nor its running mean crosses one. */
function byStage(series) {
  if (series.low) return [series];
  const { stages } = report.runs[series.run];
  const points = groupBy(series.x.keys(), (index) => stages.findLast((stage) => stage.first <= series.x[index]));
  const pieces = [...points.values()].map((own) => ({ ...series, x: own.map((i) => series.x[i]), y: own.map((i) => series.y[i]) }));
  return pieces.filter((piece) => piece.y.some((value) => value !== null));
}

/** A dotted line and a name where each stage begins. Overlaid runs have theirs in their own colours. */
function stageMarks(chart) {
  return distinct(chart.series.map((series) => series.run)).flatMap((run) => {
    const color = themeColor(report.runs.length > 1 ? `series-${run % 8}` : "muted");
    return report.runs[run].stages.map(({ name, first }) => ({
      type: "line",
      ...{ x0: first - 0.5, x1: first - 0.5, yref: "paper", y0: 0, y1: 1 },
      line: { color, width: 1, dash: "dot" },
      label: { text: name, textposition: "end", textangle: 90, xanchor: "left", yanchor: "bottom", font: { color, size: 10 } },
    }));
  });
}

function traces(chart, series) {
  const overlaid = report.runs.length > 1;
  const names = distinct(chart.series.map((other) => other.name));
  const kind = names.indexOf(series.name);
  const color = themeColor(`series-${(overlaid ? series.run : kind) % 8}`);
  const label = [overlaid && report.runs[series.run].name, (!overlaid || names.length > 1) && series.name];
  const name = escapeLabel(label.filter(Boolean).join(": "));
  const line = { color, width: 2, dash: overlaid ? DASHES[kind % DASHES.length] : "solid" };
  const trace = { name, legendgroup: name, x: series.x, y: series.y, line, mode: "lines+markers", marker: { size: 5 } };
  if (series.low) {
    const format = chart.percent ? ".1%" : ".3f";
    const symbol = series.coverage.map((part) => SHAPES[kind % SHAPES.length] + (part ? "-open" : ""));
    const intervals = {
      marker: { size: 7, symbol },
      text: series.coverage.map((part) => part && `<br>${escapeLabel(part).replace(/ \(|; /g, "<br>$&")}`),
      cliponaxis: false,
      customdata: series.low.map((low, index) => [low, series.high[index]]),
      hovertemplate: `%{y:${format}} (%{customdata[0]:${format}} to %{customdata[1]:${format}})%{text}`,
    };
    if (series.x.length <= 2) {
      const array = series.high.map((high, index) => high - series.y[index]);
      const arrayminus = series.low.map((low, index) => series.y[index] - low);
      const error_y = { array, arrayminus, color, thickness: 2, width: 5 };
      return [{ ...trace, ...intervals, mode: "markers", marker: { size: 9, symbol }, error_y }];
    }
    const band = {
      x: [...series.x, ...series.x.toReversed()],
      y: [...series.high, ...series.low.toReversed()],
      fill: "toself",
      fillcolor: `${color}22`,
      line: { width: 0 },
    };
    return [{ ...trace, ...band, mode: "lines", showlegend: false, hoverinfo: "skip" }, { ...trace, ...intervals }];
  }
  if (series.x.length < 12) return [trace];
  const single = { ...trace, mode: "lines", showlegend: false, opacity: 0.22, line: { ...line, width: 1 } };
  return [single, { ...trace, mode: "lines", y: runningMean(series.y), connectgaps: true, hoverinfo: "skip" }];
}

function drawChart(node, chart) {
  const axis = { gridcolor: themeColor("line"), zerolinecolor: themeColor("line"), automargin: true };
  const lastStep = Math.max(...chart.series.map((series) => series.x.at(-1)));
  const layout = {
    margin: { l: 8, r: 8, t: 10, b: 8 },
    paper_bgcolor: "transparent",
    plot_bgcolor: "transparent",
    font: { family: getComputedStyle(document.body).fontFamily, size: 11, color: themeColor("muted") },
    xaxis: { ...axis, showgrid: false, zeroline: false, title: { text: "step", standoff: 4 }, ...(lastStep < 8 && { dtick: 1 }) },
    yaxis: { ...axis, rangemode: "tozero", ...(chart.percent && { tickformat: ".1~%" }) },
    showlegend: chart.series.length > 1 || report.runs.length > 1,
    legend: { orientation: "h", x: 0, y: 1, yanchor: "bottom", tracegroupgap: 0 },
    shapes: stageMarks(chart),
    hovermode: "x unified",
    hoverlabel: { bgcolor: themeColor("card"), bordercolor: themeColor("line"), font: { color: themeColor("text") } },
  };
  const data = chart.series.flatMap(byStage).flatMap((series) => traces(chart, series));
  const named = data.filter((trace) => trace.showlegend !== false);
  for (const trace of named) trace.showlegend = trace === named.find((other) => other.name === trace.name);
  return Plotly.react(node, data, layout, { responsive: true, displayModeBar: false });
}

/** One chart at a time, so that the page answers clicks meanwhile. */
async function drawCharts() {
  for (const [index, node] of $$(".chart").entries()) {
    await drawChart(node, report.charts[index]);
    await new Promise((resolve) => setTimeout(resolve));
  }
}
