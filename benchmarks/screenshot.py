"""Take a picture of a run's report. Needs the dev extra and Chromium.

python benchmarks/screenshot.py RUN docs/report.png
"""

import argparse
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from deepagents_rl.report.page import write_page
from tests.report.browser import load, open_browser


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", type=Path, nargs="+", metavar="RUN")
    parser.add_argument("out", type=Path, metavar="OUT.png")
    parser.add_argument("--width", type=int, default=1240)
    parser.add_argument("--dark", action="store_true")
    parser.add_argument("--whole", action="store_true", help="the whole page, not just the answer and the first charts")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, open_browser() as browser:
        page = browser.new_page(
            viewport={"width": options.width, "height": 900},
            color_scheme="dark" if options.dark else "light",
            device_scale_factor=1 if options.whole else 1.5,
        )
        load(page, write_page(options.runs, Path(folder, "report.html")).as_uri())
        bottom = page.evaluate("(document.querySelector('.charts') ?? document.body).getBoundingClientRect().bottom")
        top = {"x": 0, "y": 0, "width": options.width, "height": bottom + 20}
        page.screenshot(path=options.out, full_page=True, clip=None if options.whole else top)


if __name__ == "__main__":
    main()
