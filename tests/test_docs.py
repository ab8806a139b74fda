"""The manual against the code: its links lead somewhere, and the commands and config keys that it names exist."""

import re
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest
from markdown_it import MarkdownIt

from deepagents_rl.config.loading import config_keys
from deepagents_rl.config.training import StageConfig
from deepagents_rl.export.request import ExportRequest
from deepagents_rl.records import Episode, Stop
from deepagents_rl.runs.evaluations import EpisodeSource
from deepagents_rl.secrets import load_secrets
from scripts.command_reference import commands, reference

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]
every_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def tokens(page):
    blocks = MarkdownIt().enable("table").parse(page.read_text())
    return [token for block in blocks for token in (block, *(block.children or ()))]


def anchors(page):
    """As GitHub makes them from the headings."""
    found = tokens(page)
    headings = [found[at + 1].content for at, token in enumerate(found) if token.type == "heading_open"]
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    """The file and anchor of each link within the repository."""
    addresses = (token.attrs.get("href") or token.attrs.get("src") for token in tokens(page))
    for address in map(urlsplit, filter(None, addresses)):
        if not address.scheme:
            yield (page.parent / unquote(address.path)).resolve() if address.path else page, address.fragment


def code(page):
    """Each code span, and each line of a shell block."""
    for token in tokens(page):
        if token.type == "code_inline" or token.info == "sh":
            yield from token.content.replace("\\\n", " ").splitlines()


@every_page
def test_every_link_leads_to_a_file_and_a_heading(page):
    broken = [(to, anchor) for to, anchor in links(page) if not to.exists() or (anchor and anchor not in anchors(to))]
    assert broken == []


def test_the_readme_links_to_every_page():
    assert set(PAGES[1:]) - {to for to, _ in links(ROOT / "README.md")} == set()


def test_every_page_that_the_source_names_exists():
    files = [
        file for top in ("src", "examples", "grader", "kaggle", "benchmarks") for file in ROOT.glob(f"{top}/**/*.py")
    ]
    named = {name for file in files for name in re.findall(r"docs/[\w-]+\.md", file.read_text())}
    assert named and [name for name in named if not (ROOT / name).exists()] == []


def test_the_architecture_names_every_package_and_only_real_paths():
    source = ROOT / "src/deepagents_rl"
    named = {span for span in code(ROOT / "docs/architecture.md") if re.fullmatch(r"[a-z_/]+(/|\.py)", span)}
    assert [path for path in named if not (source / path).exists() and not (ROOT / path).exists()] == []
    assert {f"{file.parent.name}/" for file in source.glob("*/__init__.py")} - named == set()


def test_the_architectures_example_of_an_export_format_runs(tmp_path):
    [example] = [token.content for token in tokens(ROOT / "docs/architecture.md") if "def write(" in token.content]
    episodes, out, module = tmp_path / "episodes.jsonl", tmp_path / "out.jsonl", {}
    episodes.write_text(Episode(instance_id="a", env="agent", stop=Stop.FINISHED, reward=0.5).to_json() + "\n")
    exec(example, module)
    module["write"](ExportRequest(EpisodeSource.parse(str(episodes)), None, out, load_secrets()))
    assert out.read_text() == '["a", 0.5]\n'


@every_page
def test_every_command_and_flag_exists(page):
    flags = {name: {flag for item in command.params for flag in item.opts} for name, command in commands().items()}
    for line in code(page):
        if typed := re.search(r"(?:^|\s)((?:darl [a-z]|python grader/|python push_to_hf)[^#]*)", line):
            words = f"{typed[1].strip()} "
            meant = [name for name in flags if words.startswith(f"{name} ") or name.startswith(words)]
            assert meant, line
            assert set(re.findall(r" (--[\w-]+)", words)) <= flags[meant[0]] | {"--help"}, line


@every_page
def test_every_config_key_exists(page):
    keys = [key for key, _ in (*config_keys(), *config_keys(StageConfig, "stages."))]
    sections = "|".join({key.partition(".")[0] for key in keys})
    named = {key for line in code(page) for key in re.findall(rf"(?:^|--set )((?:{sections})\.[\w.]*\w)", line)}
    files = {name for name in named if name.endswith((".py", ".json", ".jsonl", ".toml", ".log", ".sqlite"))}
    assert [name for name in named - files if not any(f"{key}.".startswith(f"{name}.") for key in keys)] == []


def test_the_command_reference_is_current_and_explains_every_flag():
    assert [(name, item.name) for name, command in commands().items() for item in command.params if not item.help] == []
    page = (ROOT / "docs/commands.md").read_text()
    assert page == reference(), "run: python -m scripts.command_reference > docs/commands.md"
