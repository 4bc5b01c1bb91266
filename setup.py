"""Maps folders that are laid out as in ExecuTorch's tree into the one package `etnpu`."""

from setuptools import find_packages, setup

FOLDERS = {"etnpu": "src/etnpu", "etnpu.exir": "exir", "etnpu.backends": "backends"}
# The symlinks in src/etnpu serve mypy and PYTHONPATH; a build does not depend on them.
LEFT_OUT = ["tests", "*.tests", "exir", "exir.*", "backends", "backends.*"]

setup(
    package_dir=FOLDERS,
    packages=[
        *FOLDERS,
        *(f"{root}.{name}" for root, folder in FOLDERS.items() for name in find_packages(folder, exclude=LEFT_OUT)),
    ],
    package_data={"": ["py.typed", "*.html", "*.jinja"]},
)
