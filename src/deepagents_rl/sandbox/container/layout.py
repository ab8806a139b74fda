"""Which image a row has, and where such an image keeps the repository and its Python."""

import re

from deepagents_rl.records import Task
from deepagents_rl.tasks import runtime_of

REPO = "/testbed"
OURS = "/darl"
"""The folder for the files that we bring."""
CONDA_ROOTS = ("/opt/miniconda3", "/opt/conda")
"""SWE-bench and SWE-smith use the first. SWE-rebench's harness does too, but its published images use the second."""
ACTIVATE = (
    f"for conda in {' '.join(CONDA_ROOTS)}; do "
    '[ -f "$conda/bin/activate" ] && { source "$conda/bin/activate"; conda activate testbed; break; }; done'
)

SWE_BENCH_REPOS = frozenset(
    {
        *("astropy/astropy", "django/django", "marshmallow-code/marshmallow", "matplotlib/matplotlib"),
        *("mwaskom/seaborn", "pallets/flask", "psf/requests", "pvlib/pvlib-python", "pydata/xarray"),
        *("pydicom/pydicom", "pylint-dev/astroid", "pylint-dev/pylint", "pytest-dev/pytest", "pyvista/pyvista"),
        *("scikit-learn/scikit-learn", "sphinx-doc/sphinx", "sqlfluff/sqlfluff", "sympy/sympy"),
    }
)


def image_of(task: Task) -> str | None:
    """The image that the row names. SWE-bench's older rows name none, and theirs follows from the id."""
    if task.image:
        return task.image
    official = task.eval_script or (task.repo in SWE_BENCH_REPOS and task.test_patch)
    if official and re.fullmatch(r"[\w.-]+__[\w.-]+-\d+", task.instance_id):
        return f"swebench/sweb.eval.x86_64.{task.instance_id}:latest".lower().replace("__", "_1776_")
    return None


def needs_container(task: Task) -> bool:
    """Whether the task's Python and packages are to be had only in its image."""
    return runtime_of(task) is None and image_of(task) is not None
