"""The rules of the seccomp filter, which blocks the operations that Landlock does not restrict."""

import _socket
import errno
import os
from collections.abc import Sequence

from pytest_sandbox.kernel import linux
from pytest_sandbox.kernel.seccomp import ALLOW, FAIL, NOTIFY, WORD, Rule

OPEN_TERMINAL = 0x5441  # TIOCGPTPEER
_FORBIDDEN_IOCTLS = (0x5412, 0x40086602, 0x401C5820)  # TIOCSTI, and setting a file's flags
#: The (level, name) of socket options that route a packet through another address.
_SOURCE_ROUTES = ((0, 4), (41, 6), (41, 57))

CHANGE_METADATA = """chmod fchmod fchmodat chown fchown lchown fchownat utimensat setxattr lsetxattr
    fsetxattr removexattr lremovexattr fremovexattr"""
SIGNAL = "kill tkill tgkill rt_sigqueueinfo rt_tgsigqueueinfo"
TUNE_PROCESS = "prlimit64 sched_setaffinity sched_setattr sched_setparam sched_setscheduler"
#: These are intercepted only to translate the address that they return.
ADDRESS_QUERIES = "recvfrom recvmsg getsockname getpeername"
SOCKET_CALLS = f"socket socketpair bind listen connect sendto sendmsg sendmmsg {ADDRESS_QUERIES}"
#: From this version, Landlock can refuse every connection and datagram: TCP, UDP and unix.
LANDLOCK_WITH_SOCKETS = 10
# These access the user's keyrings, message queues and semaphores, or bypass the interception of
# other calls.
_ABSENT = """add_key keyctl request_key mq_open mq_unlink msgctl msgget msgrcv msgsnd semctl semget
    semop semtimedop io_uring_setup fchmodat2 futimesat utime utimes"""
#: After ENOSYS the C library makes an older call with the same effect, so nothing is withheld.
_HAVE_FALLBACKS = ("clone3", "fchmodat2")


def build_rules(landlock: int) -> list[Rule]:
    denied = FAIL | errno.EACCES
    found = _build_socket_rules(landlock)
    found += [("ioctl", [(1, WORD, request)], denied) for request in _FORBIDDEN_IOCTLS]
    if landlock < 6:  # no signal scoping yet, including for a descriptor's owner
        found += [(SIGNAL, [], NOTIFY), ("pidfd_send_signal", [], FAIL | errno.ENOSYS)]
        found += [("fcntl", [(1, WORD, set_owner)], denied) for set_owner in (8, 15)]
        found += [("ioctl", [(1, WORD, set_owner)], denied) for set_owner in (0x8901, 0x8902)]
    for name, flags in (("open", 1), ("openat", 2)):
        if landlock < 3:  # truncation, which needs no write mode, is not restricted yet
            found += [
                (name, [(flags, os.O_TRUNC | 3, os.O_TRUNC | mode)], denied) for mode in (0, 3)
            ]
        # The C library opens shared memory and terminals with one of these, and a program that
        # writes to /dev/stderr may be opening its terminal.
        found += [(name, [(flags, os.O_DIRECTORY, os.O_DIRECTORY)], ALLOW)]
        notify_flags = (os.O_EXCL, os.O_NOFOLLOW, os.O_NOCTTY, os.O_WRONLY, os.O_RDWR)
        found += [(name, [(flags, flag, flag)], NOTIFY) for flag in notify_flags]
    if landlock < 2:
        found += [("rename renameat renameat2", [], NOTIFY)]
    if landlock < 3:
        found += [("truncate", [], NOTIFY), ("openat2", [], FAIL | errno.ENOSYS)]
    return [
        *found,
        ("socket socketpair", [], denied),
        ("ioctl", [(1, WORD, OPEN_TERMINAL)], NOTIFY),
        (TUNE_PROCESS, [(0, WORD, 0)], ALLOW),
        (f"{CHANGE_METADATA} {TUNE_PROCESS} link linkat unlink unlinkat", [], NOTIFY),
        ("setpriority ioprio_set", [], NOTIFY),
        ("mkdir mkdirat rmdir shmget shmat shmctl", [], NOTIFY),
        (_ABSENT, [], FAIL | errno.ENOSYS),
    ]


def notify_of_refusals(rules: list[Rule]) -> list[Rule]:
    """Replace each refusal by NOTIFY. The supervisor reports the call, and then refuses it."""
    return [
        (name, conditions, action if action in (ALLOW, FAIL) or name in _HAVE_FALLBACKS else NOTIFY)
        for names, conditions, action in rules
        for name in names.split()
    ]


def would_host_allow(name: str, arguments: Sequence[int]) -> bool:
    """Return False for a refused call that needs a capability which the user lacks outside too."""
    return name != "socket" or arguments[0] != _socket.AF_PACKET or os.geteuid() == 0


def _build_socket_rules(landlock: int) -> list[Rule]:
    denied = FAIL | errno.EACCES
    landlock_filters_sockets = landlock >= LANDLOCK_WITH_SOCKETS
    unix, routes = [(0, WORD, _socket.AF_UNIX)], [(0, WORD, _socket.AF_NETLINK), (2, WORD, 0)]
    rules: list[Rule] = [("socket", unix, NOTIFY), ("socket", routes, NOTIFY)]
    rules += [
        ("socket", [(0, WORD, family)], NOTIFY) for family in (_socket.AF_INET, _socket.AF_INET6)
    ]
    # A datagram pair could still send to any named socket, so the supervisor creates it.
    pairs = [_socket.SOCK_STREAM, _socket.SOCK_SEQPACKET] + [_socket.SOCK_DGRAM] * (landlock >= 9)
    rules += [("socketpair", [*unix, (1, 0xF, kind)], ALLOW) for kind in pairs]
    rules += [("socketpair", [*unix, (1, 0xF, _socket.SOCK_DGRAM)], NOTIFY)]
    # TCP Fast Open connects while sending. Clients fall back if it is reported as disabled.
    fast_open, off = 0x20000000, FAIL | errno.EOPNOTSUPP
    rules += [("sendto sendmmsg", [(3, fast_open, fast_open)], off)]
    rules += [("sendmsg", [(2, fast_open, fast_open)], off)]
    for level, option in _SOURCE_ROUTES:
        rules += [("setsockopt", [(1, WORD, level), (2, WORD, option)], denied)]
    rules += [("sendto", [(5, WORD, 0)], ALLOW), ("recvfrom", [(4, WORD, 0)], ALLOW)]
    rules += [(SOCKET_CALLS.removeprefix("socket socketpair"), [], NOTIFY)]
    # A non-dumpable process, such as ssh-agent, could not use sockets through the supervisor.
    rules += [("prctl", [(0, WORD, linux.SET_DUMPABLE), (1, WORD, 0)], FAIL | 0)]
    if not landlock_filters_sockets:  # the supervisor assumes only threads share descriptors
        shares_descriptors, is_thread = 0x400, 0x10000
        rules += [("clone", [(0, shares_descriptors | is_thread, shares_descriptors)], denied)]
        rules += [("clone3 pidfd_getfd", [], FAIL | errno.ENOSYS)]
    return rules
