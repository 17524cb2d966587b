"""Measures the throughput and latency of `kgrl serve`, with and without batching. Prints a table for docs/serving.md.

    python benchmarks/serving.py MODEL [SECONDS_PER_ROW]

Each client sends its next request when the last is answered. The requests are drawn from the model's held-out facts,
in the same order for both servers. Run this on an idle machine: the clients share its cores with the server.
"""

import asyncio
import re
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import cycle
from pathlib import Path

import aiohttp
import numpy as np
from cost import KGRL_EXECUTABLE

from kgrl.serialization import load_bundle

BATCH_SIZES = (1, 32)
CLIENT_COUNTS = (1, 32)
ENDPOINTS = ("ask", "why", "score")


def build_bodies(model_directory: Path) -> dict[str, list[dict]]:
    """Return each endpoint's request bodies, one for each held-out fact whose entities are in the graph."""
    dataset = load_bundle(model_directory).dataset
    held_out = np.concatenate([dataset.test, dataset.valid])
    held_out = held_out[np.isin(held_out[:, ::2], dataset.train[:, ::2]).all(axis=1)]
    facts = list(
        dataset.decode_facts(np.random.default_rng(0).permutation(held_out if len(held_out) else dataset.train))
    )
    return {
        "ask": [{"entity": head, "relation": relation} for head, relation, _ in facts],
        "why": [{"head": head, "relation": relation, "tail": tail} for head, relation, tail in facts],
        "score": [{"pairs": [fact]} for fact in facts],
    }


@contextmanager
def start_server(model_directory: Path, batch_size: int) -> Iterator[str]:
    """Run `kgrl serve`, and yield its URL."""
    command = [KGRL_EXECUTABLE, "serve", model_directory, "--port", "0", "--batch-size", str(batch_size)]
    start_seconds = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            url = re.search(r"http://[\d.]+:\d+", process.stdout.readline())[0]
            print(f"Started in {time.perf_counter() - start_seconds:.1f} s.", file=sys.stderr)
            yield url
        finally:
            process.terminate()
            process.communicate()


async def measure_load(url: str, bodies: list[dict], client_count: int, seconds: float) -> tuple[float, list[float]]:
    """Start requests for `seconds`, and return the requests per second and each latency in seconds."""
    remaining_bodies = cycle(bodies)
    latencies = []
    start_seconds = time.perf_counter()

    async def run_client(session: aiohttp.ClientSession) -> None:
        while (request_seconds := time.perf_counter()) < start_seconds + seconds:
            async with session.post(url, json=next(remaining_bodies)) as response:
                await response.read()
            latencies.append(time.perf_counter() - request_seconds)

    async with aiohttp.ClientSession(raise_for_status=True) as session:
        await asyncio.gather(*(run_client(session) for _ in range(client_count)))
    return len(latencies) / (time.perf_counter() - start_seconds), latencies


def main(model_directory: Path, seconds: float) -> None:
    bodies = build_bodies(model_directory)
    print("| Endpoint | `--batch-size` | Clients | Requests | Requests/s | Median ms | 95th percentile ms |")
    print("|---|---|---|---|---|---|---|")
    for batch_size in BATCH_SIZES:
        with start_server(model_directory, batch_size) as url:
            for endpoint in ENDPOINTS:
                for client_count in CLIENT_COUNTS:
                    load = measure_load(f"{url}/{endpoint}", bodies[endpoint], client_count, seconds)
                    throughput, latencies = asyncio.run(load)
                    median, percentile_95 = 1000 * np.percentile(latencies, [50, 95])
                    cells = f"{len(latencies)} | {throughput:.1f} | {median:.0f} | {percentile_95:.0f}"
                    print(f"| `/{endpoint}` | {batch_size} | {client_count} | {cells} |", flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]), float(sys.argv[2]) if sys.argv[2:] else 3)
