"""Builds the optional C kernel. Everything else is in setup.cfg."""

import sys
from glob import glob

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CCompilerError

FLAGS = ["-O3", "-ffp-contract=fast", "-fno-math-errno", "-fno-trapping-math", "-fno-wrapv"]


class BuildKernel(build_ext):
    def build_extension(self, extension):
        # On macOS torch brings its own OpenMP runtime, and loading a second aborts the process.
        openmp = [] if sys.platform == "darwin" else ["-fopenmp"]
        try:
            extension.extra_compile_args, extension.extra_link_args = [*FLAGS, *openmp], openmp
            super().build_extension(extension)
        except CCompilerError:  # The compiler may have no OpenMP.
            extension.extra_compile_args, extension.extra_link_args = FLAGS, []
            super().build_extension(extension)


kernel = Extension(
    "bayesnn.kernels.native._kernel",
    sorted(glob("bayesnn/kernels/native/*.c")),
    depends=glob("bayesnn/kernels/native/*.h"),
    optional=True,
    py_limited_api=True,
)
setup(ext_modules=[kernel], cmdclass={"build_ext": BuildKernel})
