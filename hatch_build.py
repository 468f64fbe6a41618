"""Builds `isn`, which holds its own copy of the host side.

It cannot depend on `isn-host`: no index has that name, and a wheel cannot name a folder. Nor may
the two install the same files, which removing either would take from the other. So the copy goes
in a folder of its own, `isn_bundled`, which a .pth file puts on the path. It goes before
site-packages, so that the controller never runs with the API and `isn_common` of another version.

Only the launchers `isn-agent` and `synccl` belong to both, since a command has one path.
"""

import runpy
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent
BUNDLED = "isn_bundled"

_PATH_SETTER = '''\
"""Puts the host side that came with `isn` on the path, just before that of `isn-host`."""

import os
import sys

_here = os.path.dirname(__file__)
_place = sys.path.index(os.path.dirname(_here))
sys.path[_place:_place] = {folders}
'''


def get_build_hook() -> type:
    libraries_hook = runpy.run_path(str(ROOT / "agents/hatch_build.py"))["libraries_hook"]()

    class BundleHook(libraries_hook):
        prefix = f"{BUNDLED}/"

        def initialize(self, version: str, build_data: dict[str, Any]) -> None:
            super().initialize(version, build_data)
            in_checkout = [str(ROOT / "agents"), str(ROOT / "proto/generated")]
            folders = ascii(in_checkout) if version == "editable" else "[_here]"
            files = {
                f"{BUNDLED}/__init__.py": _PATH_SETTER.format(folders=folders),
                f"{BUNDLED}.pth": f"import {BUNDLED}\n",
            }
            for place, text in files.items():
                file = Path(self.scratch.name, Path(place).name)
                file.write_text(text)
                build_data["force_include"][str(file)] = place

    return BundleHook
