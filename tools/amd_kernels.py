"""Lists the registers and matrix instructions of each kernel in AMD code objects, and checks them.

An attention kernel must use the matrix unit. At head dims 64 and 128 it must use no scratch memory,
unless it interprets a score function, whose values lie there.
"""

import argparse
import re
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

ATTENTION_KERNEL = re.compile(r"_d?(\d+)(_|$)")
DIMS_WITHOUT_SPILLS = (64, 128)


@dataclass(frozen=True)
class Kernel:
    name: str
    registers: int
    scratch_bytes: int
    matrix_instructions: int

    def fault(self) -> str:
        attention = ATTENTION_KERNEL.search(self.name)
        if attention and self.matrix_instructions == 0:
            return "NO MATRIX INSTRUCTIONS"
        spills = self.scratch_bytes > 0 and "interpreted" not in self.name
        if attention and int(attention[1]) in DIMS_WITHOUT_SPILLS and spills:
            return "SPILLS"
        return ""


def output_of(*command: str | Path) -> str:
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout


def kernels_in(code_object: Path, llvm: Path) -> list[Kernel]:
    notes = output_of(llvm / "llvm-readelf", "--notes", code_object)
    _, *parts = re.split(r"<(\w+)>:\n", output_of(llvm / "llvm-objdump", "--disassemble", code_object))
    code = dict(zip(parts[::2], parts[1::2], strict=True))
    fields = r"\n    \.name: +(\w+).*?\.private_segment_fixed_size: +(\d+).*?\.vgpr_count: +(\d+)"
    return [
        Kernel(name, int(registers), int(scratch), len(re.findall(r"\bv_(mfma|wmma)_", code[name])))
        for name, scratch, registers in re.findall(fields, notes, re.DOTALL)
    ]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("llvm", type=Path, help="the directory of llvm-readelf and llvm-objdump")
    parser.add_argument("code_objects", nargs="+", type=Path)
    options = parser.parse_args()

    passed = True
    for code_object in options.code_objects:
        kernels = kernels_in(code_object, options.llvm)
        print(f"{code_object.stem:44} registers  scratch bytes  matrix instructions")
        for k in kernels:
            print(
                f"  {k.name:42} {k.registers:9} {k.scratch_bytes:14} {k.matrix_instructions:20} {k.fault()}"
            )
        passed &= any(k.matrix_instructions for k in kernels) and not any(k.fault() for k in kernels)
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
