"""Compiles proxy/net/pump.py. Where that fails, the wheel is pure, and Seamline relays streams in plain Python."""

import shutil
import tempfile
from importlib.machinery import EXTENSION_SUFFIXES
from pathlib import Path

from Cython.Build import cythonize
from hatchling.builders.hooks.plugin.interface import BuildHookInterface
from setuptools import Distribution, Extension
from setuptools.errors import BaseError, CCompilerError

SOURCE, DECLARATIONS, MODULE = "proxy/net/pump.py", "proxy/net/c_calls.pxd", "proxy.net._pump"
BINARY = MODULE.replace(".", "/") + EXTENSION_SUFFIXES[0]


def compile_pump(root: Path, scratch: Path) -> Path:
    source = shutil.copy(root / SOURCE, scratch)  # so that the C file is written outside the checkout
    shutil.copy(root / DECLARATIONS, scratch)
    extensions = cythonize(
        Extension(MODULE, [source], extra_compile_args=["-O2", "-g0"]), include_path=[str(scratch)], quiet=True
    )
    command = Distribution({"ext_modules": extensions}).get_command_obj("build_ext")
    command.build_lib = command.build_temp = str(scratch)
    command.ensure_finalized()
    command.run()
    return scratch / BINARY


class PumpHook(BuildHookInterface):
    def initialize(self, version, build_data):
        self._scratch = tempfile.TemporaryDirectory()
        root, is_editable = Path(self.root), version == "editable"
        if is_editable:
            # An old binary must not outlive its source, and one that a process has loaded must not be written over.
            (root / BINARY).unlink(missing_ok=True)
        try:
            binary = compile_pump(root, Path(self._scratch.name))
        except (BaseError, CCompilerError, OSError) as error:
            self.app.display_warning(f"Seamline will relay streams in plain Python, which takes more CPU: {error}")
            return
        if is_editable:
            shutil.copy(binary, root / BINARY)
        else:
            build_data["force_include"][str(binary)] = BINARY
            build_data.update(pure_python=False, infer_tag=True)

    def finalize(self, version, build_data, artifact_path):
        self._scratch.cleanup()
