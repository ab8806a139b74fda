// Wiring, and keeping a watched report fresh.

const POLL_MS = 2000;

function showRun() {
  for (const node of $$("[data-run]")) node.hidden = node.dataset.run !== ($("#run")?.value ?? "0");
  fillFilters();
  listEpisodes();
  drawGrid();
}

/** A newer report replaces this one, with the same filters, but never while someone reads an episode or types. */
async function followServer() {
  const version = await fetch("version").then(
    (response) => (response.ok ? response.text() : null),
    () => null,
  );
  Object.assign($("#live"), version ? { className: "badge better", textContent: "live" } : { className: "badge warning", textContent: "disconnected" });
  if (version && version !== report.live && !$("#viewer").open && document.activeElement !== filters.task) {
    const chosen = Object.fromEntries(new FormData($("#filters")));
    history.replaceState({ run: $("#run")?.value, chosen, split: $("#grid-splits [aria-pressed=true]")?.textContent }, "");
    location.reload();
  } else {
    setTimeout(followServer, POLL_MS);
  }
}

if (history.state?.run) $("#run").value = history.state.run;
showRun();
if (history.state?.chosen) {
  for (const [name, value] of Object.entries(history.state.chosen)) filters[name].value = value;
  listEpisodes();
  drawGrid(history.state.split);
}

$("#run")?.addEventListener("change", showRun);
$("#filters").addEventListener("input", listEpisodes);
$("#filters").addEventListener("submit", (event) => event.preventDefault());
$("#viewer").addEventListener("click", (event) => event.target === $("#viewer") && $("#viewer").close());
for (const link of $("#run") ? $$("[data-pick]") : []) {
  link.addEventListener("click", () => {
    $("#run").value = link.dataset.pick;
    showRun();
  });
}
for (const link of $$("[data-flag]")) {
  link.addEventListener("click", () => {
    $("#filters").reset();
    filters.outcome.value = link.dataset.flag;
    listEpisodes();
  });
}
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", drawCharts);
drawCharts().then(() => (document.body.dataset.ready = "true"));
if (report.live) followServer();
