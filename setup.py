"""Builds the native CPU kernels, once for each instruction set. pyproject.toml has all the rest.

Each build is a library of its own, so that no function compiled for AVX-512 can end up in code that
runs without it. If the build fails, singax installs without it and says so when it first matters.
"""

import os
import platform
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

SOURCES = Path("singax/kernels/csrc")
FLAGS = ["-std=c++17", "-O3", "-ffp-contract=fast", "-fno-math-errno", "-fvisibility=hidden"]
# Python's own flags ask for debug information, which slows the build, and for wrapping integers,
# which slow the loops.
FLAGS += ["-g0", "-fno-wrapv", "-Wno-psabi"]
AVX2 = ["-mavx2", "-mfma", "-mtune=haswell"]


def instruction_sets() -> dict[str, list[str]]:
    """The flags of each build. The portable one compiles to NEON on Arm, and to SSE2 on x86."""
    x86 = platform.machine() == "x86_64" and "universal" not in sysconfig.get_platform()
    wider = {"avx2": AVX2, "avx512": [*AVX2, "-mavx512f", "-mavx512dq"]} if x86 else {}
    return {"portable": [], **wider}


def extension(name: str, flags: list[str]) -> Extension:
    return Extension(
        f"singax.kernels._{name}",
        sources=sorted(map(str, SOURCES.rglob("*.cc"))),
        depends=sorted(map(str, SOURCES.rglob("*.h"))),
        extra_compile_args=[
            f"-I{SOURCES}",
            *FLAGS,
            *flags,
            *os.environ.get("SINGAX_CXXFLAGS", "").split(),
        ],
        extra_link_args=["-pthread", *os.environ.get("SINGAX_CXXFLAGS", "").split()],
        language="c++",
        optional=True,
        py_limited_api=True,  # They are loaded with ctypes, and use nothing of Python's.
    )


class BuildKernels(build_ext):
    """Compiles a library's sources in parallel, and into a folder of its own."""

    def build_extension(self, ext: Extension) -> None:
        jaxlib = find_spec("jaxlib")
        headers = [f"-isystem{Path(jaxlib.origin).parent / 'include'}"] if jaxlib else []

        def compile_one(source: str) -> str:
            folder = str(Path(self.build_temp, ext.name))
            flags = [*headers, *ext.extra_compile_args]
            return self.compiler.compile([source], folder, extra_postargs=flags)[0]

        with ThreadPoolExecutor(os.cpu_count()) as pool:
            objects = list(pool.map(compile_one, ext.sources))
        self.compiler.link_shared_object(
            objects,
            self.get_ext_fullpath(ext.name),
            extra_postargs=ext.extra_link_args,
            target_lang=ext.language,
        )


setup(
    ext_modules=[extension(name, flags) for name, flags in instruction_sets().items()],
    cmdclass={"build_ext": BuildKernels},
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
