"""Run a command in this project's locked environment, which is made on first use.

    python3 bootstrap.py [--extra cuda] COMMAND...

It needs only Python: uv is installed into .uv, and uv installs the lock file into .venv. The command
image-transformer gets only what the package needs. Any other also gets the development tools and the extras they test.
"""

import os
import subprocess
import sys
import venv
from pathlib import Path

PROJECT = Path(__file__).resolve().parent
TOOLS = PROJECT / ".uv" / ("Scripts" if os.name == "nt" else "bin")

if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    if not any(TOOLS.glob("uv*")):
        venv.create(TOOLS.parent, with_pip=True)
        subprocess.run([TOOLS / "python", "-m", "pip", "install", "--quiet", "uv>=0.9"], check=True)
    uv = str(TOOLS / "uv")
    options = ["--frozen", "--project", str(PROJECT), "--python", sys.executable]
    options += ["--no-dev"] * ("image-transformer" in sys.argv[1:])
    os.execv(uv, [uv, "run", *options, *sys.argv[1:]])
