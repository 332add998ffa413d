"""Installs the package from a built wheel and from a local git URL, and uses each from outside the checkout."""

import os
import shutil
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

ROOT = Path(__file__).parents[1]
PACKAGES = {"quantshard", *(path.name for path in ROOT.glob("*_ext"))}
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def _python(*arguments: str | Path, cwd: Path) -> str:
    env = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, cwd=cwd, env=env, check=True, stdout=subprocess.PIPE, text=True).stdout


def main() -> None:
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        _python("-m", "build", "--outdir", folder, ROOT, cwd=folder)
        wheel = next(folder.glob("*.whl"))
        shipped = {name.split("/")[0] for name in zipfile.ZipFile(wheel).namelist() if ".dist-info" not in name}
        assert shipped == PACKAGES, shipped
        for name in ("examples", "tools"):
            shutil.copytree(ROOT / name, folder / name)
        for source in (str(wheel), f"git+{ROOT.as_uri()}"):
            _python("-m", "pip", "install", "--quiet", "--no-deps", "--force-reinstall", source, cwd=folder)
            location = _python("-c", "import quantshard; print(quantshard.__file__)", cwd=folder)
            assert "site-packages" in location, location
            subprocess.run([Path(sys.executable).with_name("quantshard"), "--help"], cwd=folder, check=True)
            plan = "plan", MODEL, "--gpus", "2", "--write-config", "zero3.json"
            assert "trl sft" in _python("-m", "quantshard", *plan, cwd=folder)
            assert (folder / "zero3.json").read_text() == (ROOT / "examples/zero3.json").read_text()
            print(_python("-m", "tools.demo", folder / "adapter", "--steps", "8", cwd=folder)[-300:], flush=True)


if __name__ == "__main__":
    main()
