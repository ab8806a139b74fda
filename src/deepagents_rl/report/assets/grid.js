// The grid of tasks by checkpoint.

/** One task's tries at one checkpoint. It opens the last of them. */
function resultCell(rows) {
  const tries = scored(rows);
  const resolved = tries.filter((row) => row.resolved).length;
  const reward = tries.length ? mean(tries.map((row) => row.reward)) : null;
  let kind = reward > 0 ? "partial" : "";
  if (resolved) kind = resolved === tries.length ? "resolved" : "some";
  if (!tries.length) kind = "fault";
  const result = tries.length ? `${resolved} of ${tries.length} resolved, reward ${formatReward(reward)}` : "fault";
  const title = `${rows[0].instance_id}: ${result}`;
  const cell = el(`button.cell.${kind}`, { title, ariaLabel: title, onclick: () => showEpisode(rows.at(-1)) });
  cell.style.setProperty("--share", `${resolved ? (100 * resolved) / tries.length : Math.min(100, 15 + 120 * reward)}%`);
  return cell;
}

/** A held-out episode belongs to its own step, and a training episode to the checkpoint that followed it. */
function checkpointFinder(rows) {
  const steps = distinct(rows.filter((row) => row.split !== "train").map((row) => row.step)).sort((a, b) => a - b);
  const last = rows.reduce((most, row) => Math.max(most, row.step ?? 0), 0);
  return (row) => (row.split === "train" ? (steps.find((step) => step >= row.step) ?? last) : (row.step ?? 0));
}

function drawGrid(wanted) {
  const bySplit = groupBy(shownRows(), placeOf);
  const splits = [...bySplit.keys()].sort((a, b) => a.localeCompare(b, "en", { numeric: true }));
  const split = bySplit.has(wanted) ? wanted : splits[0];
  $("#grid-splits").replaceChildren(...splits.map((name) => tab(name, name === split, () => drawGrid(name))));
  const rows = bySplit.get(split) ?? [];
  const checkpoint = checkpointFinder(shownRows());
  const steps = distinct(rows.map(checkpoint)).sort((a, b) => a - b);
  const tasks = [...groupBy(rows, (row) => row.instance_id)].map(([id, tries]) => ({
    id,
    cells: groupBy(tries, checkpoint),
    ease: mean(tries.map((row) => row.reward ?? 0)),
  }));
  tasks.sort((a, b) => b.ease - a.ease);
  const nameWidth = tasks.reduce((most, task) => Math.max(most, Math.min(260, 7 * task.id.length + 10)), 90);
  const across = Math.max(1, Math.floor($("#grid").clientWidth / (nameWidth + 32 + 30 * steps.length)));
  const height = Math.min(25, Math.max(6, Math.ceil(tasks.length / across)));
  const tables = [];
  for (let start = 0; start < tasks.length; start += height) {
    const head = el("tr", el("th", "Task, by step"), steps.map((step) => el("th", step)));
    const body = tasks.slice(start, start + height).map(({ id, cells }) => {
      return el("tr", el("td", id), steps.map((step) => el("td", cells.has(step) && resultCell(cells.get(step)))));
    });
    tables.push(el("table", head, body));
  }
  $("#grid").replaceChildren(...(tables.length ? tables : [el("p.muted", "No episodes yet.")]));
}
