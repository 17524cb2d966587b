"""Times a fixed training run alone and beside one busy process:  python benchmarks/contention.py [TRAIN ARGUMENT ...]

The default is the demo graph with the default recipe. Run it on two otherwise idle cores.
"""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

from kgrl.data import DEMO


def time_training(arguments: list[str]) -> float:
    with tempfile.TemporaryDirectory() as directory:
        command = [sys.executable, "-m", "kgrl", "train", *arguments, "-o", str(Path(directory, "model"))]
        start_time = time.monotonic()
        subprocess.run(command, check=True, capture_output=True)
        return time.monotonic() - start_time


def main() -> None:
    arguments = sys.argv[1:] or [str(DEMO)]
    subprocess.run([sys.executable, "-m", "kgrl", "compile"], check=True, capture_output=True)
    idle_seconds = time_training(arguments)
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as busy_process:
        try:
            contended_seconds = time_training(arguments)
        finally:
            busy_process.kill()
    ratio = contended_seconds / idle_seconds
    print(f"alone {idle_seconds:.0f} s; beside one busy process {contended_seconds:.0f} s; ratio {ratio:.2f}")


if __name__ == "__main__":
    main()
