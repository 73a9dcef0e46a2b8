"""Classic BPF filters for raw and UDP sockets. This module is sent to containers as source."""

from __future__ import annotations

import _socket
import struct

from pytest_sandbox.kernel.linux import get_address

#: (opcode, jump offset if true, jump offset if false, constant)
BpfInstruction = tuple[int, int, int, int]

WORD, BYTE = 0x20, 0x30
#: The same loads, counted from the end of the IP header once SKIP_IP_HEADER has run.
INNER_WORD, INNER_HALF, INNER_BYTE = 0x40, 0x48, 0x50
_IF_EQUAL = 0x15
SKIP_IP_HEADER: BpfInstruction = (0xB1, 0, 0, 0)
ACCEPT: BpfInstruction = (0x06, 0, 0, 0xFFFFFFFF)
DROP: BpfInstruction = (0x06, 0, 0, 0)
#: The load offset of the receiving device's hardware type.
DEVICE_TYPE = 0xFFFFF000 + 28
_ATTACH, _LOCK = 26, 44

#: (load opcode, offset, value to compare with, True for == or False for !=)
BpfCondition = tuple[int, int, int, bool]


def accept_if(*conditions: BpfCondition) -> list[BpfInstruction]:
    """Return instructions that accept a packet if all `conditions` hold, else fall through."""
    instructions = [ACCEPT]
    for load, offset, value, equal in reversed(conditions):
        skips = (0, len(instructions)) if equal else (len(instructions), 0)
        instructions = [(load, 0, 0, offset), (_IF_EQUAL, *skips, value), *instructions]
    return instructions


def attach_filter(socket: _socket.socket, instructions: list[BpfInstruction]) -> None:
    """Attach and lock a filter, so it cannot be removed. Packets not accepted are dropped."""
    code = b"".join(struct.pack("HBBI", *instruction) for instruction in [*instructions, DROP])
    program = struct.pack("HP", len(code) // 8, get_address(code))
    socket.setsockopt(_socket.SOL_SOCKET, _ATTACH, program)
    socket.setsockopt(_socket.SOL_SOCKET, _LOCK, 1)
