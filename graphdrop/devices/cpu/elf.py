"""Links an x86-64 ELF object into this process.

A kernel refers only to its own constants and to the C library. That takes so little linking that
a process whose kernels are all cached need not load LLVM, which costs more than a small model does.
"""

from __future__ import annotations

import ctypes
import mmap
import os
import struct
from typing import NamedTuple

from graphdrop.base.memory import CACHE_LINE

_MAGIC, _X86_64 = b"\x7fELF\x02\x01", b"\x3e\x00"
_SECTION, _SYMBOL, _RELOCATION = map(struct.Struct, ("<IIQQQQIIQQ", "<IBBHQQ", "<QIIq"))
_SHT_PROGBITS, _SHT_SYMTAB, _SHT_RELA = 1, 2, 4
_SHF_WRITE, _SHF_ALLOC = 1, 2
# R_X86_64_PC32 and R_X86_64_PLT32: the distance from the place to the symbol, plus the addend.
_PC_RELATIVE = {2, 4}
# `jmp *0(%rip)`, to the address that follows. A library may be too far away for a direct call.
_JUMP = b"\xff\x25\x00\x00\x00\x00"

_process = ctypes.CDLL(None, use_errno=True)


class _Section(NamedTuple):
    name: int
    type: int
    flags: int
    address: int
    offset: int
    size: int
    link: int
    info: int
    alignment: int
    entry_size: int


def link(file: bytes) -> tuple[mmap.mmap, int] | None:
    """The memory that holds the code, and the address of `entry`. None for any other object."""
    if not file.startswith(_MAGIC) or file[18:20] != _X86_64:
        return None
    table, count = struct.unpack_from("<Q12xH", file, 40)
    rows = _SECTION.iter_unpack(file[table : table + count * _SECTION.size])
    sections = list(map(_Section._make, rows))
    contents = [file[section.offset : section.offset + section.size] for section in sections]
    image, starts = bytearray(), dict[int, int]()
    for index, section in enumerate(sections):
        if section.flags & _SHF_ALLOC:
            if section.flags & _SHF_WRITE or section.type != _SHT_PROGBITS:
                return None
            image += bytes(-len(image) % max(section.alignment, CACHE_LINE))
            starts[index] = len(image)
            image += contents[index]
    (symbols,) = (i for i, section in enumerate(sections) if section.type == _SHT_SYMTAB)
    names, places, entry = contents[sections[symbols].link], list[int](), 0
    for name_at, _, _, index, value, _ in _SYMBOL.iter_unpack(contents[symbols]):
        name = names[name_at : names.index(0, name_at)].decode()
        if name and not index:  # It is undefined.
            places.append(len(image))
            image += _JUMP + bytes(ctypes.cast(_process[name], ctypes.c_void_p))
        else:
            places.append(starts.get(index, 0) + value)
        entry = places[-1] if name == "entry" else entry
    for section, content in zip(sections, contents, strict=True):
        if section.type == _SHT_RELA and section.info in starts:
            for offset, kind, symbol, addend in _RELOCATION.iter_unpack(content):
                if kind not in _PC_RELATIVE:
                    return None
                place = starts[section.info] + offset
                struct.pack_into("<i", image, place, places[symbol] + addend - place)
    memory, address = _executable(image)
    return memory, address + entry


def _executable(image: bytearray) -> tuple[mmap.mmap, int]:
    """A copy that can run, and is never writable while it can."""
    memory = mmap.mmap(-1, len(image), mmap.MAP_PRIVATE)
    memory[:] = image
    address = ctypes.addressof(ctypes.c_char.from_buffer(memory))
    span = ctypes.c_void_p(address), ctypes.c_size_t(len(image))
    if _process.mprotect(*span, mmap.PROT_READ | mmap.PROT_EXEC):
        error = ctypes.get_errno()
        raise OSError(error, f"cannot make a kernel's memory executable: {os.strerror(error)}")
    return memory, address
