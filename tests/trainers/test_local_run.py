"""One end-to-end `kgrl train` in a subprocess, with its default Ray, under strace of its network calls."""

import ipaddress
import os
import re
import shutil

import pytest
from graphs import SMOKE_SETTINGS, format_overrides
from processes import start_command

from kgrl.trainers.compilation import compile_kernels

pytestmark = pytest.mark.skipif(not shutil.which("strace"), reason="needs strace")


def parse_addresses(trace, calls):
    lines = "\n".join(line for line in trace.splitlines() if re.search(rf"\b({calls})\(", line))
    addresses = map(ipaddress.ip_address, re.findall(r'(?:inet_addr\(|inet_pton\(AF_INET6, )"([^"]+)"', lines))
    return {getattr(address, "ipv4_mapped", None) or address for address in addresses}


@pytest.fixture(scope="module")
def network_trace(synthetic_dataset_directory, tiny_bert, tmp_path_factory):
    """The output and the strace log of a run whose text model has a hub name and is in the cache."""
    compile_kernels()
    directory = tmp_path_factory.mktemp("network_trace")
    model_cache = directory / "hub" / "models--kgrl-tests--tiny-bert"
    shutil.copytree(tiny_bert, model_cache / "snapshots" / ("0" * 40))
    (model_cache / "refs").mkdir()
    (model_cache / "refs" / "main").write_text("0" * 40)
    calls = "trace=connect,sendto,sendmsg,sendmmsg,bind"
    # Unset the variables that this process's own Ray has set.
    unset_arguments = [argument for name in os.environ if name.startswith("RAY_") for argument in ("-u", name)]
    strace_command = ["strace", "-f", "--seccomp-bpf", "-qq", "-s", "0", "-e", calls, "-o", directory / "trace"]
    prefix = ["env", *unset_arguments, *strace_command]
    settings = format_overrides(SMOKE_SETTINGS | {"text_model": "kgrl-tests/tiny-bert"})
    options = "--runners", 1, "--device", "cpu", *settings
    arguments = "train", synthetic_dataset_directory, "-o", directory / "m", *options
    with start_command(directory, *arguments, prefix=prefix, HF_HUB_CACHE=str(directory / "hub")) as run:
        return run.wait_until_exit(), (directory / "trace").read_text()


def test_parse_addresses_reads_ipv4_and_mapped_ipv6():
    trace = """7 connect(3, {sa_family=AF_INET, sin_port=htons(80), sin_addr=inet_addr("192.0.2.1")}, 16) = 0
8 sendto(4, ""..., 9, 0, {sa_family=AF_INET6, inet_pton(AF_INET6, "::ffff:127.0.0.1", &sin6_addr)}, 28) = 9"""
    assert set(map(str, parse_addresses(trace, "connect|sendto"))) == {"192.0.2.1", "127.0.0.1"}


@pytest.mark.parametrize("calls", ["connect|sendto|sendmsg|sendmmsg", "bind"])
def test_local_run_uses_only_loopback_addresses(network_trace, calls):
    _, trace = network_trace
    addresses = parse_addresses(trace, calls)
    assert addresses
    assert [address for address in addresses if not address.is_loopback] == []
    assert "htons(53)" not in trace


def test_train_prints_only_dashboard_progress_and_summary(network_trace):
    output, _ = network_trace
    expected = [
        r"Dashboard: http://127\.0\.0\.1:\d+ .*token.*",
        r"\S+train\.tsv: 1,210 rows of train facts, as tab-separated text; head is column 1, .*",
        r"\S+test\.tsv: 50 rows of test facts, .*",
        r"1,210 facts, 380 entities \(0 with a name\) and 5 relations; also 50 test facts\.",
        r"Of 121 held-out answers, 75% lie within 3 edges and 100% within 5\.",
        r"Training on cpu\. Learners: .*runners: 1\.",
        r" +\d+%  training KGE and GNN",
        r" \d+%  seq2seq",
        r"( \d+%  (RL|seq2seq|training KGE and GNN|training the reranker)"
        r", policy validation MRR \d\.\d+, \d+:\d\d left\n?)+",
        r"Trained on 1,210 facts, 380 entities and 5 relations in \d+:\d\d\.",
        r"Filtered ranks .*(\n .*){4}",
        r"In brackets: .*",
        r"So few facts .*",
        r"Confidences are for .*",
        r"It has too few held-out facts to calibrate on, .*",
        r"Saved to .*\n  kgrl suggest .*\n  kgrl ask .*",
        r"The scores above .*\n  kgrl evaluate .*\n",
    ]
    assert re.fullmatch("\n".join(expected), output), output
