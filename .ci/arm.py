"""Run a Python for 64-bit Arm under QEMU, with this script's arguments. `make arm` uses it.

The first run unpacks Debian's interpreter and emulator, and nopad's dependencies, into build/arm.
It needs Debian 12, but no privileges. `QEMU_CPU` names the processor.
"""

import getpass
import os
import shutil
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

PROJECT = Path(__file__).resolve().parents[1]
HOME = PROJECT / "build" / "arm"
SYSTEM, PACKAGES, LAUNCHER = HOME / "system", HOME / "packages", HOME / "python"
VERSION = "3.11"
FOR_TESTS = ["hypothesis", "pytest"]


def unpack_system() -> None:
    host = subprocess.check_output(["dpkg", "--print-architecture"], text=True).strip()
    with tempfile.TemporaryDirectory() as scratch:
        # An apt that believes nothing to be installed fetches every library that Python needs.
        settings = {
            "Dir::State::status": os.devnull,
            "Dir::State::lists": scratch,
            "Dir::Cache": scratch,
            "Dir::Cache::archives": scratch,
            "APT::Architectures": f"arm64,{host}",
            "APT::Architecture": "arm64",
            "APT::Sandbox::User": getpass.getuser(),
        }
        apt = ["apt-get", "-qq", *(f"-o{name}={value}" for name, value in settings.items())]
        wanted = [f"python{VERSION}", "libgomp1", "libstdc++6", f"qemu-user-static:{host}"]
        subprocess.check_call([*apt, "update"])
        subprocess.check_call([*apt, "install", "-d", "--no-install-recommends", *wanted])
        for archive in Path(scratch).glob("*.deb"):
            subprocess.check_call(["dpkg-deb", "--extract", archive, SYSTEM])


def install_packages(requirements: list[str]) -> None:
    platforms = [f"--platform=manylinux_2_{glibc}_aarch64" for glibc in range(17, 37)]
    platforms.append("--platform=manylinux2014_aarch64")
    wheels = ["--only-binary=:all:", f"--python-version={VERSION}", *platforms]
    pins = f"--constraint={PROJECT / os.environ.get('CONSTRAINTS', 'constraints.txt')}"
    pip = [sys.executable, "-m", "pip", "install", "-q", "--no-compile", "--no-warn-conflicts"]
    subprocess.check_call([*pip, pins, f"--target={PACKAGES}", *wheels, *requirements])


def build() -> None:
    project = tomllib.loads((PROJECT / "pyproject.toml").read_text("utf-8"))["project"]
    requirements = project["dependencies"] + project["optional-dependencies"]["models"] + FOR_TESTS
    # Python is told that this is its executable, so that its subprocesses are emulated too.
    launcher = f"""#!/bin/sh
        # With {", ".join(requirements)}
        unset PYTHONDONTWRITEBYTECODE  # or each start would take half a minute
        export PYTHONHOME="{SYSTEM}/usr" PYTHONPATH="{PROJECT}/src:{PACKAGES}"
        exec "{SYSTEM}/usr/bin/qemu-aarch64-static" -L "{SYSTEM}" -0 "$0" \\
            "{SYSTEM}/usr/bin/python{VERSION}" "$@"
    """
    if LAUNCHER.exists() and LAUNCHER.read_text("utf-8") == launcher:
        return
    HOME.mkdir(parents=True, exist_ok=True)
    for folder in (SYSTEM, PACKAGES):
        shutil.rmtree(folder, ignore_errors=True)
    unpack_system()
    install_packages(requirements)
    LAUNCHER.write_text(launcher, "utf-8")
    LAUNCHER.chmod(0o755)


if __name__ == "__main__":
    build()
    os.environ.setdefault("NOPAD_CACHE_DIR", str(HOME / "kernels"))
    os.execv(LAUNCHER, [LAUNCHER, *sys.argv[1:]])
