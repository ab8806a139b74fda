"""The system calls that commands may not make, as a seccomp program."""

import errno
import platform
import socket
import struct
from collections.abc import Sequence
from functools import cache

from deepagents_rl.errors import Fault

_ARCHITECTURES = {"x86_64": (0, 0xC000003E), "aarch64": (1, 0xC00000B7)}
# fmt: off
_NUMBERS: dict[str, tuple[int, int | None]] = {  # on x86-64 and on arm64
    "socket": (41, 198), "socketpair": (53, 199), "io_uring_setup": (425, 425), "clone": (56, 220),
    "clone3": (435, 435), "unshare": (272, 97), "setns": (308, 268), "ptrace": (101, 117),
    "process_vm_readv": (310, 270), "process_vm_writev": (311, 271), "pidfd_getfd": (438, 438), "bpf": (321, 280),
    "perf_event_open": (298, 241), "userfaultfd": (323, 282), "syslog": (103, 116), "add_key": (248, 217),
    "request_key": (249, 218), "keyctl": (250, 219), "shmget": (29, 194), "shmat": (30, 196), "shmctl": (31, 195),
    "semget": (64, 190), "semop": (65, 193), "semtimedop": (220, 192), "semctl": (66, 191), "msgget": (68, 186),
    "msgsnd": (69, 189), "msgrcv": (70, 188), "msgctl": (71, 187), "mq_open": (240, 180), "mq_unlink": (241, 181),
    "memfd_create": (319, 279), "memfd_secret": (447, 447), "fallocate": (285, 47), "setxattr": (188, 5),
    "lsetxattr": (189, 6), "fsetxattr": (190, 7), "setxattrat": (463, 463), "removexattr": (197, 14),
    "lremovexattr": (198, 15), "fremovexattr": (199, 16), "removexattrat": (466, 466), "chmod": (90, None),
    "fchmod": (91, 52), "fchmodat": (268, 53), "fchmodat2": (452, 452), "chown": (92, None), "fchown": (93, 55),
    "lchown": (94, None), "fchownat": (260, 54), "kill": (62, 129), "tkill": (200, 130),
    "tgkill": (234, 131), "rt_sigqueueinfo": (129, 138), "rt_tgsigqueueinfo": (297, 240),
    "pidfd_send_signal": (424, 424), "fcntl": (72, 25), "prlimit64": (302, 261), "setpriority": (141, 140),
    "sched_setaffinity": (203, 122), "sched_setscheduler": (144, 119), "sched_setattr": (314, 274),
}
# fmt: on
_ALWAYS = {
    # Ways round the rules on sockets and on new namespaces, and memory that no process is charged for.
    errno.ENOSYS: "io_uring_setup clone3 memfd_create memfd_secret",
    # Other processes, the kernel's larger surfaces, and objects that outlive a command.
    errno.EPERM: "unshare setns ptrace process_vm_readv process_vm_writev pidfd_getfd bpf perf_event_open userfaultfd "
    "syslog add_key request_key keyctl shmget shmat shmctl semget semop semtimedop semctl msgget msgsnd msgrcv msgctl "
    "mq_open mq_unlink",
    # Filling a disk in an instant, and marks on folders that a reset would not see.
    errno.EOPNOTSUPP: "fallocate setxattr lsetxattr fsetxattr setxattrat removexattr lremovexattr fremovexattr "
    "removexattrat",
}
_LOAD, _AND, _IF_EQUAL, _IF_AT_LEAST, _RETURN = 0x20, 0x54, 0x15, 0x35, 0x06
_ALLOW, _ERRNO, _KILL = 0x7FFF0000, 0x00050000, 0x80000000
_NEW_USER_NAMESPACE, _F_SETOWN, _F_SETOWN_EX, _AF_NETLINK = 0x10000000, 8, 15, 16


@cache
def program(*, own_network: bool, landlock_alone: int = 0) -> bytes:
    """`own_network`: the command has a network namespace. `landlock_alone`: it runs as us, under this Landlock ABI."""
    if platform.machine() not in _ARCHITECTURES:
        raise Fault(f"there is no seccomp filter for {platform.machine()}")
    column, architecture = _ARCHITECTURES[platform.machine()]
    rules = [(names, _fail(code)) for code, names in _ALWAYS.items()]
    rules.append(("clone", _by_argument(0, [0], mask=_NEW_USER_NAMESPACE)))
    if own_network:  # a namespace does not hold other families, such as vsock
        rules.append(("socket", _by_argument(0, [socket.AF_UNIX, socket.AF_INET, socket.AF_INET6, _AF_NETLINK])))
    else:
        rules.append(("socket", _fail(errno.EPERM)))  # abstract Unix sockets are shared with the host
        # One of a datagram pair could still send to any address.
        rules.append(("socketpair", _by_argument(1, [socket.SOCK_STREAM], mask=0xF)))
    if landlock_alone:
        # Landlock does not guard modes and owners. Failing would break git and shutil.copy, so these do nothing.
        rules.append(("chmod fchmod fchmodat fchmodat2 chown fchown lchown fchownat", _fail(0)))
        rules.append(("prlimit64 sched_setaffinity sched_setscheduler sched_setattr", _by_argument(0, [0])))
        rules.append(("setpriority", _fail(0)))
        if landlock_alone < 6:  # no scope for signals
            rules.append(("kill tkill tgkill rt_sigqueueinfo rt_tgsigqueueinfo pidfd_send_signal", _fail(errno.EPERM)))
            rules.append(("fcntl", _by_argument(1, [_F_SETOWN, _F_SETOWN_EX], allow=False)))

    code = [_op(_LOAD, 4), _op(_IF_EQUAL, architecture, 1), _op(_RETURN, _KILL), _op(_LOAD, 0)]
    code += [_op(_IF_AT_LEAST, 0x40000000, 0, 1), *_fail(errno.ENOSYS)]  # the x32 numbers
    for names, action in rules:
        for name in names.split():
            if (number := _NUMBERS[name][column]) is not None:
                code += [_op(_IF_EQUAL, number, 0, len(action)), *action]
    return b"".join([*code, _op(_RETURN, _ALLOW)])


def _op(code: int, value: int, skip_if_true: int = 0, skip_if_false: int = 0) -> bytes:
    return struct.pack("HBBI", code, skip_if_true, skip_if_false, value)


def _fail(code: int) -> list[bytes]:
    return [_op(_RETURN, _ERRNO | code)]


def _by_argument(index: int, values: Sequence[int], *, mask: int = 0xFFFFFFFF, allow: bool = True) -> list[bytes]:
    """Allow the call only for these values of an argument's low half, or for all but them."""
    tests = [_op(_IF_EQUAL, value, len(values) - position) for position, value in enumerate(values)]
    verdicts = [*_fail(errno.EPERM), _op(_RETURN, _ALLOW)]
    return [_op(_LOAD, 16 + 8 * index), _op(_AND, mask), *tests, *(verdicts if allow else verdicts[::-1])]
