from deepagents_rl.publishing.shipped import PACKAGE, package_files


def test_a_kernel_gets_every_file_of_the_package():
    files = (path for path in PACKAGE.rglob("*") if path.is_file() and "__pycache__" not in path.parts)
    assert set(package_files()) == {str(path.relative_to(PACKAGE.parent)) for path in files}
