// The charts. Plotly reads a little HTML in names, so they are escaped.

const escapeLabel = (text) => text.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");
const themeColor = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();
const DASHES = ["solid", "dot", "dash", "dashdot", "longdash"];

function runningMean(values) {
  const reach = Math.ceil(values.length / 25);
  return values.map((value, index) => {
    const near = values.slice(Math.max(0, index - reach), index + reach + 1).filter((other) => other !== null);
    return value === null ? null : mean(near);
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
    const intervals = {
      marker: { size: 7 },
      cliponaxis: false,
      customdata: series.low.map((low, index) => [low, series.high[index]]),
      hovertemplate: `%{y:${format}} (%{customdata[0]:${format}} to %{customdata[1]:${format}})`,
    };
    if (series.x.length <= 2) {
      const array = series.high.map((high, index) => high - series.y[index]);
      const arrayminus = series.low.map((low, index) => series.y[index] - low);
      const error_y = { array, arrayminus, color, thickness: 2, width: 5 };
      return [{ ...trace, ...intervals, mode: "markers", marker: { size: 9, symbol: "diamond" }, error_y }];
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
    hovermode: "x unified",
    hoverlabel: { bgcolor: themeColor("card"), bordercolor: themeColor("line"), font: { color: themeColor("text") } },
  };
  const data = chart.series.flatMap((series) => traces(chart, series));
  return Plotly.react(node, data, layout, { responsive: true, displayModeBar: false });
}

/** One chart at a time, so that the page answers clicks meanwhile. */
async function drawCharts() {
  for (const [index, node] of $$(".chart").entries()) {
    await drawChart(node, report.charts[index]);
    await new Promise((resolve) => setTimeout(resolve));
  }
}
