// Keeping a watched report fresh, and saying so when it is not.

const POLL_MS = 2000;
const TYPING_MS = 3000;
const QUIET_MINUTES = 10;
let typedAt = -Infinity;
filters.task.addEventListener("input", () => (typedAt = performance.now()));

/** Where the reader is. It outlasts the reload that brings a newer report. */
function currentView() {
  return {
    run: shownRun().name,
    chosen: Object.fromEntries(new FormData($("#filters"))),
    firstListed,
    searching: document.activeElement === filters.task,
    split: $("#grid-splits [aria-pressed=true]")?.textContent,
    grid: [$("#grid").scrollLeft, $("#grid").scrollTop],
  };
}

function restoreView(view) {
  if ($("#run")) $("#run").value = Math.max(0, report.runs.findIndex((run) => run.name === view.run));
  showRun();
  for (const [name, value] of Object.entries(view.chosen)) filters[name].value = value;
  listEpisodes(view.firstListed);
  drawGrid(view.split);
  $("#grid").scrollTo(...view.grid);
  if (view.searching) filters.task.focus({ preventScroll: true });
}

/** The badge's tone and words, and what is wrong. `status` is the server's, or null if it gave none. */
function freshness(status) {
  if (!status) return ["warning", "disconnected", "darl report --watch does not answer."];
  if (status.problem) return ["warning", "out of date", status.problem];
  if (status.version !== report.live) return ["warning", "update waiting"];
  if (status.behind) return ["warning", "updating"];
  const { heard } = shownRun();
  if (!heard) return ["muted", "up to date"];
  const minutes = Math.floor((Date.now() / 1000 - heard) / 60);
  if (minutes < QUIET_MINUTES) return ["better", "live"];
  return ["warning", `no news for ${minutes < 90 ? `${minutes} min` : `${(minutes / 60).toFixed(1)} h`}`];
}

/** A newer report replaces this one, but never while someone reads an episode or types. */
async function followServer() {
  const status = await fetch("status", { signal: AbortSignal.timeout(5 * POLL_MS) })
    .then((response) => response.json())
    .catch(() => null);
  const [tone, words, problem] = freshness(status);
  Object.assign($("#live"), { className: `badge ${tone}`, textContent: words });
  Object.assign($("#stale"), { hidden: !problem, textContent: `This page may be out of date. ${problem}` });
  const busy = $("#viewer").open || performance.now() - typedAt < TYPING_MS;
  if (status && status.version !== report.live && !busy) {
    history.replaceState(currentView(), "");
    location.reload();
  } else {
    setTimeout(followServer, POLL_MS);
  }
}
