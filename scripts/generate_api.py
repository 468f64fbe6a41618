"""Regenerate proto/generated from proto/isn. With --check, fail if it is out of date."""

import re
import sys
import tempfile
from pathlib import Path

from grpc_tools import protoc

PROTO = Path(__file__).resolve().parent.parent / "proto"

# The generators refuse any runtime older than themselves. The agents must fit into training
# images with old protobuf and gRPC, on which the code itself runs well, so the guards go.
VERSION_GUARDS = re.compile(
    r"^from google\.protobuf import runtime_version .*?\n"
    r"|^_runtime_version\.ValidateProtobufRuntimeVersion\(.*?^\)\n"
    r"|^GRPC_GENERATED_VERSION = .*?^    \)\n",
    re.MULTILINE | re.DOTALL,
)


def generate() -> dict[Path, str]:
    """Return the text of each generated file, by its path below proto/generated."""
    sources = sorted(str(path) for path in (PROTO / "isn").rglob("*.proto"))
    with tempfile.TemporaryDirectory() as folder:
        outputs = [f"--{kind}_out={folder}" for kind in ("python", "pyi", "grpc_python")]
        if protoc.main(["protoc", f"-I{PROTO}", *outputs, *sources]):
            sys.exit("protoc failed")
        files = {
            path.relative_to(folder): VERSION_GUARDS.sub("", path.read_text())
            for path in Path(folder).rglob("*.py*")
        }
    return files | {Path("isn/__init__.py"): "", Path("isn/v1/__init__.py"): ""}


def main() -> None:
    for name, text in generate().items():
        path = PROTO / "generated" / name
        if "--check" not in sys.argv:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text)
        elif not path.exists() or path.read_text() != text:
            sys.exit(f"{path} is out of date; run scripts/generate_api.py")


if __name__ == "__main__":
    main()
