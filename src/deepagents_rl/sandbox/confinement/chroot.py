"""A root folder for commands where nothing can be mounted: the usual shell tools and the task's Python.

The host's files are hard-linked, or copied once where they cannot be, into images in the cache. Each slot
links to those. They belong to root and commands do not run as root, so sharing them is safe.
"""

import hashlib
import os
import re
import shutil
import stat
import subprocess
import sysconfig
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

from deepagents_rl.cache import build_once, cache_dir
from deepagents_rl.sandbox.confinement.view import SYSTEM_FOLDERS, View, own_interpreter
from deepagents_rl.sandbox.host.pool import Slot
from deepagents_rl.tasks.trees import make_folder, remove

# All of /usr is many gigabytes on a GPU image, and on an overlay file system a hard link copies the file.
_PROGRAMS = """
    [ awk base64 basename bash cat chmod cmp comm cp cut date dd df diff dirname du echo egrep env expr false fgrep
    find fold git grep gzip head id ln ls make md5sum mkdir mkfifo mktemp mv nice nl nohup nproc od paste patch
    printenv printf pwd readlink realpath rev rg rm rmdir sed seq setsid sh sha1sum sha256sum sleep sort split stat
    stdbuf tac tail tar tee test timeout touch tr tree true truncate uname uniq wc which whoami xargs xxd yes
"""
_DATA = (
    "usr/lib/locale/C.*",
    "usr/share/zoneinfo",
    "etc/ld.so.cache",
    "etc/mime.types",
    # Wheels may count on these, and glibc loads the first by itself.
    *(f"usr/lib*/{folder}lib{name}.so.*" for folder in ("", "*-linux-gnu/") for name in (
        "gcc_s", "stdc++", "gomp", "z", "m", "dl", "rt", "pthread", "util", "resolv", "nsl", "crypt", "expat"
    )),
)  # fmt: skip
_UNUSED = re.compile(r"/lib/python[\d.]+t?/(test|idlelib|config-[^/]*)$|\.opt-\d\.pyc$|/lib[^/]*\.a$")
_DEVICES = {"null": 3, "zero": 5, "full": 7, "random": 8, "urandom": 9}


def fill_root(slot: Slot, view: View) -> None:
    """Make the slot's root hold what the view shows, and nothing of another task's environment."""
    images = _images(view, cache_dir())
    wanted = repr((images, view.aliases))
    if slot.chroot_key == wanted:
        return
    slot.chroot_key = ""
    for place in (*slot.root.iterdir(), *(slot.scratch / name for name in slot.mount_points)):
        if place not in (slot.repo, slot.scratch):
            remove(place)
    for image in images:
        _link_tree(str(image), str(slot.root))
    slot.mount_points = sorted({place.name for image in images for place in image.glob("tmp/*")})
    for name in ("dev", "etc"):
        make_folder(slot.root / name)
    for name, minor in _DEVICES.items():
        os.mknod(slot.root / "dev" / name, stat.S_IFCHR, os.makedev(1, minor))
        (slot.root / "dev" / name).chmod(0o666)
    (slot.root / "dev/shm").symlink_to("/tmp")
    (slot.root / "etc/passwd").write_text(f"agent:x:{slot.owner}:{slot.owner}::/tmp:/bin/bash\n")
    (slot.root / "etc/passwd").chmod(0o644)
    for alias, place in view.aliases:
        (slot.root / alias[1:]).symlink_to(place)
    slot.chroot_key = wanted


@lru_cache(maxsize=64)
def _images(view: View, cache: Path) -> tuple[Path, ...]:
    def image(places: list[Path]) -> Path:
        dates = [(str(place), place.stat().st_mtime_ns) for place in places]
        hidden = [path for path in view.hidden if any(path.is_relative_to(place) for place in places)]
        name = hashlib.sha256(repr((dates, hidden)).encode(errors="surrogateescape")).hexdigest()[:24]
        return build_once(cache / "chroot-1" / name, lambda folder: fill(folder, places))

    def fill(folder: Path, places: list[Path]) -> None:
        files = [file for place in places for file in _mirror(place, folder, view)]
        for library in _libraries(files):
            list(_mirror(library, folder, view))

    programs = [shutil.which(name, path="/usr/bin:/bin") for name in _PROGRAMS.split()]
    system = [Path(name) for name in programs if name] + [path for glob in _DATA for path in Path("/").glob(glob)]
    links = [Path(name) for name in SYSTEM_FOLDERS if os.path.islink(name)]
    python = view.path[0] / "python3" if (view.path[0] / "python3").exists() else own_interpreter()
    groups = [system, _interpreter(python), *([place] for place in view.python if (place / "pyvenv.cfg").exists())]
    base = build_once(cache / "chroot-1" / "links", lambda folder: _copy_links(links, folder))
    return (base, *(image(places) for places in groups))


def _interpreter(python: Path) -> list[Path]:
    """An interpreter's program, standard library and own shared libraries."""
    program = python.resolve()
    prefix = program.parents[1]
    version = found[0] if (found := re.search(r"3\.\d+t?", program.name)) else "3*"
    places = [program, *(link for link in program.parent.glob("python*") if link.resolve() == program)]
    places += [*prefix.glob(f"lib*/python{version}"), *prefix.glob(f"lib*/libpython{version}*.so*")]
    if program == own_interpreter():
        places.append(Path(sysconfig.get_path("stdlib")))
    return sorted(set(places))


def _copy_links(links: Iterable[Path], folder: Path) -> None:
    for link in links:
        (folder / link.name).symlink_to(link.readlink())


def _mirror(place: Path, image: Path, view: View) -> Iterator[Path]:
    """Give the image a host's path, and each symlink and folder that leads to it. Yields the files."""
    real = Path("/")
    for index, name in enumerate(place.parts[1:], 2):
        real = real.parent if name == ".." else real / name
        copy = image / real.relative_to("/")
        if real.is_symlink():
            if not copy.is_symlink():
                copy.symlink_to(real.readlink())
            if real.exists():
                yield from _mirror(Path(real.parent, real.readlink(), *place.parts[index:]), image, view)
            return
        if real.is_dir():
            copy.mkdir(exist_ok=True)
    if real.is_dir():
        yield from _mirror_folder(real, image, view)
    elif real.is_file() and real not in view.hidden and _link(real, image):
        yield real


def _mirror_folder(folder: Path, image: Path, view: View) -> Iterator[Path]:
    for place in folder.iterdir():
        if place in view.hidden or _UNUSED.search(str(place)):
            continue
        copy = image / place.relative_to("/")
        if place.is_symlink():
            if not copy.is_symlink():
                copy.symlink_to(place.readlink())
            if place.name.startswith("python") and place.is_file():  # an environment's way to its interpreter
                yield from _mirror(place, image, view)
        elif place.is_dir():
            copy.mkdir(exist_ok=True)
            yield from _mirror_folder(place, image, view)
        elif place.is_file() and _link(place, image):
            yield place


def _link(file: Path, image: Path) -> bool:
    """False if the image has the file already."""
    copy, mode = f"{image}{file}", file.stat().st_mode
    if os.path.lexists(copy):
        return False
    if mode & 0o6006 == 0o004:  # otherwise the copy needs a mode of its own
        with suppress(OSError):
            os.link(file, copy)
            return True
    shutil.copy2(file, copy)  # with its date, or Python would not trust its bytecode
    os.chmod(copy, 0o755 if mode & 0o100 else 0o644)
    return True


def _libraries(files: Iterable[Path]) -> list[Path]:
    """The shared libraries that these files load."""
    binaries = [str(file) for file in files if ".so" in file.name or file.parent.name == "bin"]
    found: set[bytes] = set()
    for start in range(0, len(binaries), 200):
        command = ["ldd", *binaries[start : start + 200]]
        listing = subprocess.run(command, capture_output=True, env={"PATH": "/usr/bin:/bin"}).stdout
        found.update(re.findall(rb"^\t(?:\S+ => )?(/.*) \(0x", listing, re.MULTILINE))
    return [Path(os.fsdecode(name)) for name in sorted(found)]


def _link_tree(image: str, root: str) -> None:
    with os.scandir(image) as entries:
        for entry in entries:
            target = f"{root}/{entry.name}"
            with suppress(FileExistsError):
                if entry.is_dir(follow_symlinks=False):
                    with suppress(FileExistsError):
                        os.mkdir(target)
                        os.chmod(target, 0o755)
                    if not os.path.islink(target):
                        _link_tree(entry.path, target)
                else:
                    os.link(entry.path, target, follow_symlinks=False)
