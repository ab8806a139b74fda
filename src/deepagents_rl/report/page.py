"""The report: one HTML file that needs no network and runs no script but its own."""

import base64
import hashlib
import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from datetime import UTC, datetime
from importlib.metadata import distribution
from importlib.resources import files
from itertools import count
from pathlib import Path
from typing import Any

import jinja2
from markupsafe import Markup

from deepagents_rl.report import charts
from deepagents_rl.report.answer import Answer, find_answer, rank, remarks
from deepagents_rl.report.diagnoses import Diagnosis, diagnose
from deepagents_rl.report.transcripts import MAX_BYTES, PackedEpisodes, Transcripts
from deepagents_rl.runs.events import Notice, Pushed, Started
from deepagents_rl.runs.layout import RunLayout
from deepagents_rl.runs.run import Run, load_run
from deepagents_rl.runs.scores import stats
from deepagents_rl.runs.stages import Stage
from deepagents_rl.textfiles import write_atomically

_SCRIPTS = ("dom.js", "charts.js", "grid.js", "browser.js", "episode.js", "live.js", "main.js")
_COLUMNS = (
    *("instance_id", "env", "split", "step", "group", "sample", "stop", "reward", "resolved"),
    *("turns", "tokens", "cut_off", "malformed", "tampered"),
)


@dataclass(frozen=True)
class RunView:
    """What the template shows of one run."""

    name: str
    run: Run
    answer: Answer
    findings: list[Diagnosis]
    seconds: dict[str, float]
    blocks: list[PackedEpisodes]

    @property
    def started(self) -> Started | None:
        return next(reversed(self.run.of_kind(Started)), None)

    @property
    def notices(self) -> list[tuple[int, str]]:
        notices = [(event.step, event.message) for event in self.run.of_kind(Notice)]
        notices += [(push.step, f"Not pushed: {push.error}") for push in self.run.of_kind(Pushed) if push.error]
        return sorted(notices, key=lambda notice: notice[0])

    @property
    def stages(self) -> list[tuple[str, Stage]]:
        """Each with its name on the page. There are none to mark in a run of one stage whose rules never changed."""
        if self.run.planned_stages > 1:
            return [(f"stage {s.number}{', new settings' * s.continued}", s) for s in self.run.stages]
        names = ["new settings" if stage.continued else "first settings" for stage in self.run.stages]
        return list(zip(names, self.run.stages, strict=True)) if len(names) > 1 else []

    @property
    def without_text(self) -> int:
        return len(self.run.rows) - sum(block.count for block in self.blocks)


def write_page(folders: Sequence[Path], out: Path | None = None) -> Path:
    """Write the report of one run, or of several overlaid, by default into the first one's folder."""
    page = render(folders)
    out = out or RunLayout(folders[0]).report
    write_atomically(out, page)
    return out


def render(folders: Sequence[Path], live_version: str | None = None) -> str:
    """With `live_version`, the page asks its server whether there is a newer one."""
    views = [
        _view(folder, name, MAX_BYTES // len(folders)) for folder, name in zip(folders, _names(folders), strict=True)
    ]
    held_out = charts.held_out_charts([view.run for view in views])
    training = charts.training_charts([view.run for view in views])
    data = {
        "live": live_version,
        "charts": [asdict(chart) for chart in (*held_out, *training)],
        "runs": [_run_data(view) for view in views],
    }
    assets = files("deepagents_rl.report") / "assets"
    scripts = [_plotly(), "\n".join((assets / name).read_text("utf-8") for name in _SCRIPTS)]
    page = _template().render(
        views=views,
        held_out=held_out,
        training=training,
        rankings=[rank(views[0].name, views[0].run, view.name, view.run) for view in views[1:]],
        live=live_version is not None,
        written=datetime.now(UTC).timestamp(),
        policy=_content_policy(scripts, live=live_version is not None),
        style=Markup((assets / "report.css").read_text("utf-8")),
        scripts=map(Markup, scripts),
        data=Markup(json.dumps(data, separators=(",", ":"), allow_nan=False).replace("<", "\\u003c")),
    )
    return page.encode(errors="replace").decode()  # text may carry undecodable bytes as lone surrogates


def _view(folder: Path, name: str, max_bytes: int) -> RunView:
    transcripts = Transcripts(max_bytes)
    run = load_run(folder, transcripts.add)
    return RunView(name, run, find_answer(run), diagnose(run), charts.time_split(run), transcripts.finish())


def _names(folders: Sequence[Path]) -> list[str]:
    """The shortest endings of the paths that tell the runs apart."""
    parts = [folder.resolve().parts for folder in folders]
    depth = next(depth for depth in count(1) if len({path[-depth:] for path in parts}) == len(set(parts)))
    return ["/".join(path[-depth:]) for path in parts]


def _run_data(view: RunView) -> dict[str, Any]:
    """What the scripts need of a run. `heard` is the time of its last event, unless it has ended."""
    run = view.run
    return {
        "name": view.name,
        "heard": run.events[-1].at if run.events and run.status == "unfinished" else None,
        "stages": [{"name": name, "first": stage.first, "last": stage.last} for name, stage in view.stages],
        "columns": {name: [getattr(row, name) for row in run.rows] for name in _COLUMNS},
    }


def _plotly() -> str:
    """The library as its Python package ships it. Importing that package would only cost time."""
    return Path(str(distribution("plotly").locate_file("plotly/package_data/plotly.min.js"))).read_text("utf-8")


def _content_policy(scripts: Sequence[str], *, live: bool) -> str:
    digests = (base64.b64encode(hashlib.sha256(script.encode()).digest()).decode() for script in scripts)
    allowed = " ".join(f"'sha256-{digest}'" for digest in digests)
    policy = f"default-src 'none'; script-src {allowed}; style-src 'unsafe-inline'; img-src data:; base-uri 'none'"
    return f"{policy}; form-action 'none'" + ("; connect-src 'self'" if live else "")


def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("deepagents_rl.report", "assets"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    filters: dict[str, Any] = {
        "percent": "{:.1%}".format,
        "points": lambda share: f"{share * 100:+.1f}".replace("-", "\N{MINUS SIGN}"),
        "reward": "{:.3f}".format,
        "gain": lambda reward: f"{reward:+.3f}".replace("-", "\N{MINUS SIGN}"),
        "thousands": "{:,}".format,
        "remarks": remarks,
        "p": stats.format_p,
        "direction": stats.direction,
        "duration": _duration,
        "moment": lambda at: f"{datetime.fromtimestamp(at, UTC):%Y-%m-%d %H:%M} UTC",
        "setting": lambda value: json.dumps(value, default=str, ensure_ascii=False),
    }
    environment.filters.update(filters)
    return environment.get_template("report.html.jinja")


def _duration(seconds: float) -> str:
    if seconds < 90:
        return f"{seconds:.0f} s" if seconds >= 10 else f"{seconds:.1f} s"
    return f"{seconds / 60:.0f} min" if seconds < 5400 else f"{seconds / 3600:.1f} h"
