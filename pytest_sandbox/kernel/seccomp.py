"""Compiles rules into a seccomp filter, and installs the filter with a notification listener."""

import errno
import posix  # `os` is patched in a test's process, by a simulation or by pyfakefs
import struct
from collections.abc import Iterable, Sequence

from pytest_sandbox.kernel import linux

#: Machine -> its AUDIT_ARCH value, and its column in `_TABLE`.
ARCHITECTURES = {"x86_64": (0xC000003E, 1), "aarch64": (0xC00000B7, 2)}
_TABLE = """
    access:21: add_key:248:217 bind:49:200 chdir:80:49 chmod:90: chown:92: clone:56:220
    clone3:435:435 connect:42:203 execve:59:221 faccessat:269:48 faccessat2:439:439 fchmod:91:52
    fchmodat:268:53 fchmodat2:452:452 fchown:93:55 fchownat:260:54 fcntl:72:25 fremovexattr:199:16
    fsetxattr:190:7 futimesat:261: getpeername:52:205 getsockname:51:204 io_uring_setup:425:425
    ioctl:16:29 ioprio_set:251:30 keyctl:250:219 kill:62:129 lchown:94: link:86: linkat:265:37
    listen:50:201 lremovexattr:198:15 lsetxattr:189:6 lstat:6: mkdir:83: mkdirat:258:34
    mq_open:240:180 mq_unlink:241:181 msgctl:71:187 msgget:68:186 msgrcv:70:188 msgsnd:69:189
    newfstatat:262:79 open:2: openat:257:56 openat2:437:437 pidfd_getfd:438:438
    pidfd_send_signal:424:424 prctl:157:167 prlimit64:302:261 recvfrom:45:207 recvmsg:47:212
    removexattr:197:14 rename:82: renameat:264:38 renameat2:316:276 request_key:249:218 rmdir:84:
    rt_sigaction:13:134 rt_sigqueueinfo:129:138 rt_tgsigqueueinfo:297:240 sched_setaffinity:203:122
    sched_setattr:314:274 sched_setparam:142:118 sched_setscheduler:144:119 seccomp:317:277
    semctl:66:191 semget:64:190 semop:65:193 semtimedop:220:192 sendmmsg:307:269 sendmsg:46:211
    sendto:44:206 setpriority:141:140 setsockopt:54:208 setxattr:188:5 shmat:30:196 shmctl:31:195
    shmget:29:194 socket:41:198 socketpair:53:199 stat:4: statx:332:291 tgkill:234:131 tkill:200:130
    truncate:76:45 unlink:87: unlinkat:263:35 utime:132: utimensat:280:88 utimes:235:
"""
_ARCHITECTURE, _COLUMN = ARCHITECTURES.get(linux.MACHINE, (0, 1))
#: System call name -> its number on this machine.
NUMBERS = {
    row[0]: int(row[_COLUMN])
    for row in (entry.split(":") for entry in _TABLE.split())
    if row[_COLUMN]
}
NEWEST_REVIEWED = 462
LISTENER_EXISTS = "another seccomp listener is installed, and the kernel allows only one"

#: Actions. The low bits of FAIL hold the error number.
ALLOW, NOTIFY, FAIL = 0x7FFF0000, 0x7FC00000, 0x50000
#: The mask that compares all 32 bits.
WORD = 0xFFFFFFFF
#: (argument index, mask, value): true if the argument's low word, masked, equals the value.
Condition = tuple[int, int, int]
#: Space-separated call names, conditions that must all hold, and the action. The first match wins.
Rule = tuple[str, Sequence[Condition], int]

_LOAD, _AND, _IF_EQUAL, _IF_ABOVE, _RETURN = 0x20, 0x54, 0x15, 0x25, 0x06
_SUBTRACT, _IF_AT_LEAST = 0x14, 0x35
_NUMBER_OFFSET, _ARCHITECTURE_OFFSET, _ADDRESS_OFFSET, _ARGUMENTS_OFFSET = 0, 4, 8, 16
_ADDRESS_INDEX = -1
_SET_MODE_FILTER, _SPEC_ALLOW, _NEW_LISTENER, _WAIT_KILLABLE_RECV = 1, 4, 8, 32


def outside_addresses(addresses: range) -> Condition:
    """Return the condition that the calling instruction is not within `addresses`."""
    return _ADDRESS_INDEX, addresses.start, len(addresses)


class RuleTable:
    """Evaluates rules as their filter does."""

    def __init__(self, rules: Iterable[Rule]) -> None:
        self._rules: dict[str, list[tuple[Sequence[Condition], int]]] = {}
        for names, conditions, action in rules:
            for name in names.split():
                self._rules.setdefault(name, []).append((conditions, action))

    def find_action(self, name: str, arguments: Sequence[int], address: int) -> int:
        for conditions, action in self._rules.get(name, ()):
            for index, mask, value in conditions:
                if index == _ADDRESS_INDEX:
                    if 0 <= address - mask < value:
                        break
                elif arguments[index] & mask != value:
                    break
            else:
                return action
        return ALLOW


def install_filter(rules: Iterable[Rule], *, is_confining: bool = False, tag: int = 0) -> int:
    """Filter this thread and its future children. Return the listener on which NOTIFY arrives.

    With `is_confining`, calls of another architecture fail with ENOSYS, and calls newer than
    `NEWEST_REVIEWED` go to the listener. Without it, both are allowed. `tag` is passed as an
    unused fourth argument, by which an earlier filter can recognize the call.
    """
    release = [int(part) for part in posix.uname().release.split(".")[:2] if part.isdigit()]
    if not _ARCHITECTURE or release < [5, 9]:
        raise OSError(errno.ENOSYS, "seccomp notification needs Linux 5.9 on x86-64 or arm64")
    code = _compile_rules(rules, is_confining)
    header = linux.pack_words(len(code) // 8, linux.get_address(code))
    flags = _NEW_LISTENER | (0 if is_confining else _SPEC_ALLOW)
    linux.call_libc("prctl", linux.SET_NO_NEW_PRIVS, 1, 0, 0, 0)

    def install_with_flags(flags: int) -> int:
        arguments = (NUMBERS["seccomp"], _SET_MODE_FILTER, flags, header, tag)
        try:
            return linux.call_libc("syscall", *arguments, operation="installing a seccomp listener")
        except OSError as error:
            raise (
                OSError(errno.EBUSY, LISTENER_EXISTS) if error.errno == errno.EBUSY else error
            ) from None

    try:
        return install_with_flags(flags | _WAIT_KILLABLE_RECV)
    except OSError as error:
        # The flag came with Linux 5.19. RHEL 9 backports Landlock to 5.14 without it.
        if error.errno != errno.EINVAL:
            raise
    return install_with_flags(flags)


def _compile_rules(rules: Iterable[Rule], is_confining: bool) -> bytes:
    """Return classic BPF. An instruction is (opcode, skip if true, skip if false, constant)."""
    load_number = (_LOAD, 0, 0, _NUMBER_OFFSET)
    foreign, unknown = (FAIL | errno.ENOSYS, NOTIFY) if is_confining else (ALLOW, ALLOW)
    program = [(_LOAD, 0, 0, _ARCHITECTURE_OFFSET), (_IF_EQUAL, 1, 0, _ARCHITECTURE)]
    program += [(_RETURN, 0, 0, foreign), load_number, (_IF_ABOVE, 0, 1, NEWEST_REVIEWED)]
    program += [(_RETURN, 0, 0, unknown)]
    for names, conditions, action in rules:
        block = [(_RETURN, 0, 0, action)]
        for condition in conditions:
            block = [*_compile_condition(*condition, skip_count=len(block)), *block]
        for number in (NUMBERS[name] for name in names.split() if name in NUMBERS):
            program += [load_number, (_IF_EQUAL, 0, len(block), number), *block]
    return b"".join(struct.pack("HBBI", *step) for step in [*program, (_RETURN, 0, 0, ALLOW)])


def _compile_condition(
    index: int, mask: int, value: int, *, skip_count: int
) -> list[tuple[int, int, int, int]]:
    """Return instructions that skip the next `skip_count` unless the condition holds."""
    if index != _ADDRESS_INDEX:
        load = (_LOAD, 0, 0, _ARGUMENTS_OFFSET + 8 * index)
        return [load, (_AND, 0, 0, mask), (_IF_EQUAL, 0, skip_count, value)]
    start, size = mask, value  # the range may cross a multiple of 2**32
    low = [(_LOAD, 0, 0, _ADDRESS_OFFSET), (_SUBTRACT, 0, 0, start & WORD)]
    high = [(_LOAD, 0, 0, _ADDRESS_OFFSET + 4), (_SUBTRACT, 0, 0, start >> 32)]
    carry = (start + size >> 32) - (start >> 32)
    return [*low, (_IF_AT_LEAST, 3, 0, size), *high, (_IF_ABOVE, 0, skip_count, carry)]
