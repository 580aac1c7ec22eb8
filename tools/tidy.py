"""Runs clang-tidy on the project's sources in one or more build directories.

It stands in for LLVM's run-clang-tidy, which cannot read nvcc's command lines.
"""

import argparse
import json
import os
import re
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
FLAGS_WITH_A_VALUE = ("-isystem", "-include")
FLAGS_THAT_CHANGE_MEANING = re.compile(r"-[DIU].|-isystem=|-std=|-m(?!axrreg)|-fopenmp")


@cache
def ask(*command: str) -> str:
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout.strip()


def toolchain_flags(compiler: str, unit: Path) -> list[str]:
    """What clang needs to read a source as this compiler does."""
    if Path(compiler).name == "nvcc":
        toolkit = Path(compiler).resolve().parent.parent
        return [
            *("-x", "cuda", "--cuda-host-only", "--cuda-gpu-arch=sm_90a", f"--cuda-path={toolkit}"),
            *("-isystem", f"{toolkit}/include/cccl"),
            "-D__stcg=__stwt",  # clang's CUDA headers lack the first, and the two have one signature
        ]
    # The compiler's own headers come last, for omp.h.
    own_headers = ask(compiler, "-print-file-name=include")
    language = "c" if unit.suffix == ".c" else "c++"  # kernels are compiled for the emulator too
    return ["-x", language, f"--target={ask(compiler, '-dumpmachine')}", "-idirafter", own_headers]


def clang_flags(unit: Path, command: str) -> list[str]:
    compiler, *words = shlex.split(command)
    flags = toolchain_flags(compiler, unit)
    for word, following in zip(words, [*words[1:], ""], strict=True):
        if word in FLAGS_WITH_A_VALUE:
            flags += [word, following]
        elif FLAGS_THAT_CHANGE_MEANING.match(word):
            flags.append(word.replace("-isystem=", "-isystem"))
    return [*flags, "-w"]  # warnings are the real compiler's business


def sources_in(unit: Path, build: Path) -> set[Path]:
    """The project's own sources in one translation unit, which may be a unity file."""
    if unit.parent.name == "Unity":
        return {Path(name).resolve() for name in re.findall(r'#include "(.+)"', unit.read_text())}
    return {unit} if unit.is_relative_to(ROOT) and not unit.is_relative_to(build) else set()


def commands_by_unit(builds: list[Path], only: str) -> dict[Path, str]:
    """The first translation unit that has each source, and the command that compiles it."""
    commands: dict[Path, str] = {}
    seen: set[Path] = set()
    for build in builds:
        for entry in json.loads((build / "compile_commands.json").read_text()):
            unit = Path(entry["file"]).resolve()
            sources = sources_in(unit, build.resolve()) - seen
            seen |= sources
            if any(re.search(only, str(source)) for source in sources):
                commands[unit] = entry["command"]
    return commands


def is_clean(unit: Path, command: str) -> bool:
    options = ["--quiet", f"--config-file={ROOT / '.clang-tidy'}"]
    arguments = ["clang-tidy", *options, str(unit), "--", *clang_flags(unit, command)]
    result = subprocess.run(arguments, capture_output=True, text=True, check=False)
    if result.returncode != 0:
        print(result.stdout, result.stderr, sep="", flush=True)
    return result.returncode == 0


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("builds", nargs="+", type=Path, help="directories with a compile_commands.json")
    parser.add_argument("--only", default="", help="a regular expression that a source's path must contain")
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    options = parser.parse_args()

    commands = commands_by_unit(options.builds, options.only)
    with ThreadPoolExecutor(options.jobs) as pool:
        clean = sum(pool.map(is_clean, commands, commands.values()))
    print(f"clang-tidy: {clean} of {len(commands)} translation units are clean")
    return 0 if commands and clean == len(commands) else 1


if __name__ == "__main__":
    sys.exit(main())
