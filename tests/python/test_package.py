"""The package as a user meets it: installed, imported and run from outside the checkout."""

import ast
import os
import re
import subprocess
import sys
import tomllib
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

import regard

ROOT = Path(__file__).parents[2]


def python(folder, *arguments, packages=Path(regard.__file__).parents[1]):
    environment = os.environ | {"PYTHONPATH": str(packages)}
    run = subprocess.run(
        [sys.executable, *arguments], cwd=folder, env=environment, capture_output=True, text=True
    )
    assert run.returncode == 0, run.stdout + run.stderr
    return run.stdout


def test_importing_regard_imports_no_framework(tmp_path):
    modules = python(tmp_path, "-c", "import sys, regard; regard.backends(); print(*sys.modules)").split()
    assert not {"torch", "jax", "numpy", "transformers"} & set(modules)


@pytest.mark.parametrize(
    ("binding", "missing"),
    [
        ("torch", "torch"),
        ("flash_attn", "torch"),
        ("flex_attention", "torch"),
        ("xformers", "torch"),
        ("transformers", "transformers"),
        ("distributed", "torch"),
        ("jax", "jax"),
    ],
)
def test_a_missing_framework_says_what_to_install(tmp_path, binding, missing):
    script = f"import sys\nsys.modules['{missing}'] = None\n"
    script += f"try:\n  import regard\n  regard.{binding}\nexcept ImportError as error:\n  print(error)"
    assert python(tmp_path, "-c", script) == f"regard.{binding} needs {missing}: pip install {missing}\n"


def test_a_c_program_builds_against_the_package_alone(tmp_path):
    for command in (
        ["cmake", "-S", ROOT / "examples", "-B", tmp_path, f"-DCMAKE_PREFIX_PATH={regard.prefix()}"],
        ["cmake", "--build", tmp_path, "--target", "forward"],
        [tmp_path / "forward"],
    ):
        run = subprocess.run(command, capture_output=True, text=True)
        assert run.returncode == 0, run.stdout + run.stderr


def test_no_module_imports_itself_through_others():
    package = Path(regard.__file__).parent
    paths = {
        ".".join(path.relative_to(package.parent).with_suffix("").parts).removesuffix(".__init__"): path
        for pattern in ("*.py", "*.pyi")
        for path in package.rglob(pattern)
    }

    def imports(path):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                submodules = (f"{node.module}.{alias.name}" for alias in node.names)
                yield from (name if name in paths else node.module for name in submodules)

    graph = {module: paths.keys() & imports(path) for module, path in paths.items()}
    order = list(TopologicalSorter(graph).static_order())  # which raises for a circle, and shows it
    assert order.index("regard._native") < order.index("regard.torch._launch") < order.index("regard.torch")


def test_backends_and_the_command_agree(tmp_path):
    backends = {backend.name: backend for backend in regard.backends()}
    assert set(backends) >= {"reference", "cpu", "tile", "hopper", "cudnn"}
    assert (backends["reference"].state, backends["reference"].device) == ("able", "cpu")
    info = python(tmp_path, "-m", "regard", "info")
    assert all(name in info for name in [*backends, regard.__version__])


def test_it_installs_from_a_git_url(tmp_path):
    """With only the reference back end, unoptimised, which builds in seconds."""
    switches = (
        f"cmake.define.REGARD_{name}=OFF" for name in ("CPU", "TILE_CUDA", "TILE_HIP", "HOPPER", "CUDNN")
    )
    settings = (
        f"--config-settings={s}" for s in (*switches, "cmake.build-type=None", "build.targets=regard_native")
    )
    site = tmp_path / "site"
    install = ("-m", "pip", "install", "--no-build-isolation", "--no-cache-dir", "--target", site)
    python(tmp_path, *install, *settings, f"git+{ROOT.as_uri()}")

    assert "Tag: cp311-abi3-linux" in next(site.glob("regard-*.dist-info/WHEEL")).read_text()
    assert (site / "regard/py.typed").exists()
    assert (site / "bin/regard").exists()
    script = "import regard; print(*(b.name for b in regard.backends() if b.state != 'not built'))"
    assert python(tmp_path, "-c", script, packages=site) == "reference\n"


def test_the_training_examples_loss_curves_fall_and_agree(tmp_path, device):
    sizes = ("--steps=30", "--batch=4", "--context=64", "--layers=1", "--heads=1", f"--device={device}")
    lines = python(tmp_path, ROOT / "examples/train_gpt.py", ROOT / "LICENSE", *sizes).splitlines()
    rows = [map(float, line.split()[1:]) for line in lines if line.split()[0].isdigit()]
    ours, theirs = zip(*rows, strict=True)
    assert ours[-1] < ours[0] - 1
    assert ours == pytest.approx(theirs, rel=2**-8 if device == "cuda" else 1e-4)


def test_the_jax_example_learns_its_bias_on_four_devices(tmp_path, monkeypatch):
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    monkeypatch.setenv("JAX_NUM_CPU_DEVICES", "4")
    assert python(tmp_path, ROOT / "examples/train_jax.py").endswith("looks back by 3 3 3 3\n")


def test_the_torchrun_examples_losses_fall_and_agree(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torchrun = ("-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2")
    printed = python(tmp_path, *torchrun, ROOT / "examples/context_parallel.py", "--device=cpu")
    losses = [float(loss) for loss in re.findall(r"\d+\.\d{6}", printed)]
    assert losses[-1] < losses[1]
    assert losses[::2] == pytest.approx(losses[1::2], rel=1e-5)


def test_the_oldest_requirements_are_the_least_that_the_package_declares():
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    pins = dict(re.findall(r"^(\S+)==(\S+)$", (ROOT / "requirements/oldest.txt").read_text(), re.MULTILINE))
    for name, least in {tuple(need.split(">=")) for needs in extras.values() for need in needs}:
        assert pins[name] in (least, f"{least}.0"), name
