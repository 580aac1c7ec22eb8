"""Fails if a main loop of the hopper back end spills registers.

ptxas counts spills for a whole kernel, where a few in the producer's warps do no harm. So this reads the
machine code. A main loop is one with a product in it, inside the loop over items.
"""

import argparse
import os
import re
import subprocess
import sys
import sysconfig
from dataclasses import dataclass
from pathlib import Path

INSTRUCTION = re.compile(r"^\s*/\*([0-9a-f]{4,})\*/\s+(.*?);", re.MULTILINE)
BRANCH = re.compile(r"\bBRA\b.*0x([0-9a-f]+)")
KERNEL_AND_STACK = re.compile(r"Function (\w*hopper6attend\w*):\s+REG:\d+ STACK:(\d+)")


@dataclass(frozen=True)
class Instruction:
    address: int
    text: str


def cuobjdump(*arguments: str | Path) -> str:
    # Not every CUDA toolkit has it, so it comes from NVIDIA's wheels.
    wheels = Path(sysconfig.get_path("purelib"), "nvidia", "cu13", "bin")
    environment = os.environ | {"PATH": f"{wheels}{os.pathsep}{os.environ['PATH']}"}
    command = ["cuobjdump", "--gpu-architecture", "sm_90a", *arguments]
    return subprocess.run(command, check=True, capture_output=True, text=True, env=environment).stdout


def main_loops(code: list[Instruction]) -> list[range]:
    # What follows the consumers' code also holds their slow waits, which branch back without being loops.
    consumers_end = next(each.address for each in code if "USETMAXREG.DEALLOC" in each.text)
    products = [each.address for each in code if "HGMMA" in each.text]
    loops = [
        range(int(branch[1], 16), each.address)
        for each in code
        if each.address < consumers_end and (branch := BRANCH.search(each.text))
    ]
    loops = [loop for loop in loops if any(product in loop for product in products)]
    over_items = min(loop.start for loop in loops)
    return [loop for loop in loops if loop.start > over_items]


def spills_in_main_loops(listing: str) -> int:
    code = [Instruction(int(address, 16), text) for address, text in INSTRUCTION.findall(listing)]
    loops = main_loops(code)
    if not loops:
        raise ValueError("found no main loop")
    spills = [each.address for each in code if re.search(r"\b(LDL|STL)\b", each.text)]
    return sum(any(spill in loop for loop in loops) for spill in spills)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("build", type=Path, help="a build directory")
    build = parser.parse_args().build
    if not (build / "src/backends/hopper").exists():
        print("hopper is not in this build, so it has no code to check")
        return 0
    kernels = failures = 0
    for part in sorted(build.glob("src/backends/hopper/**/instances.cu.o")):
        for name, stack in KERNEL_AND_STACK.findall(cuobjdump("--dump-resource-usage", part)):
            kernels += 1
            if int(stack) and (spills := spills_in_main_loops(cuobjdump("-sass", "--function", name, part))):
                print(f"{name} has {spills} spills in its main loop")
                failures += 1
    print(f"hopper: {kernels - failures} of {kernels} kernels have no spill in a main loop")
    return 0 if kernels and not failures else 1


if __name__ == "__main__":
    sys.exit(main())
