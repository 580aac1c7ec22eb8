"""Runs clang-tidy on the project's sources in one or more build directories.

It stands in for LLVM's run-clang-tidy, which cannot read nvcc's command lines.
"""

import argparse
import json
import os
import re
import shlex
import shutil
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


def toolchain_flags(compiler: str) -> list[str]:
    """What clang needs to read a source as this compiler does."""
    if Path(compiler).name == "nvcc":
        toolkit = Path(compiler).resolve().parent.parent
        return [
            *("-x", "cuda", "--cuda-host-only", "--cuda-gpu-arch=sm_90a", f"--cuda-path={toolkit}"),
            *("-isystem", f"{toolkit}/include/cccl"),
        ]
    # The compiler's own headers come last, for omp.h.
    own_headers = ask(compiler, "-print-file-name=include")
    return [f"--target={ask(compiler, '-dumpmachine')}", "-idirafter", own_headers]


def clang_flags(command: str) -> list[str]:
    compiler, *words = shlex.split(command)
    flags = toolchain_flags(compiler)
    for word, following in zip(words, [*words[1:], ""], strict=True):
        if word in FLAGS_WITH_A_VALUE:
            flags += [word, following]
        elif FLAGS_THAT_CHANGE_MEANING.match(word):
            flags.append(word.replace("-isystem=", "-isystem"))
    return [*flags, "-w"]  # warnings are the real compiler's business


def commands_by_source(builds: list[Path]) -> dict[Path, str]:
    """Each source that is not generated, with the first command that compiles it."""
    commands: dict[Path, str] = {}
    for build in builds:
        for entry in json.loads((build / "compile_commands.json").read_text()):
            source = Path(entry["file"]).resolve()
            if source.is_relative_to(ROOT) and not source.is_relative_to(build.resolve()):
                commands.setdefault(source, entry["command"])
    return commands


def is_clean(tool: str, source: Path, command: str) -> bool:
    arguments = [tool, "--quiet", str(source), "--", *clang_flags(command)]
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

    tool = shutil.which("clang-tidy-22") or "clang-tidy"
    commands = commands_by_source(options.builds)
    sources = [source for source in commands if re.search(options.only, str(source))]
    with ThreadPoolExecutor(options.jobs) as pool:
        clean = sum(pool.map(lambda source: is_clean(tool, source, commands[source]), sources))
    print(f"clang-tidy: {clean} of {len(sources)} sources are clean")
    return 0 if sources and clean == len(sources) else 1


if __name__ == "__main__":
    sys.exit(main())
