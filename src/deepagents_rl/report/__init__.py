"""What a run did: statistics, the HTML report and exports."""

from pathlib import Path


def write_report(run: Path) -> Path:
    """Write `report.html` into a run or eval folder, and give its path."""
    from deepagents_rl.report.page import write_page  # importing the package stays cheap

    return write_page([run])
