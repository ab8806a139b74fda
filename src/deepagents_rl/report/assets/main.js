// Wiring.

function showRun() {
  for (const node of $$("[data-run]")) node.hidden = node.dataset.run !== ($("#run")?.value ?? "0");
  fillFilters();
  listEpisodes();
  drawGrid();
}

if (history.state) restoreView(history.state);
else showRun();

$("#run")?.addEventListener("change", showRun);
$("#filters").addEventListener("input", () => listEpisodes());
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
    filters.stage.value = link.dataset.stage;
    listEpisodes();
  });
}
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", drawCharts);
drawCharts().then(() => (document.body.dataset.ready = "true"));
if (report.live) followServer();
