from pathlib import Path

import pytest
from graphs import LEARNING_SETTINGS, make_synthetic_facts, write_dataset_directory
from hypothesis import settings

import kgrl
from kgrl.cli import app
from kgrl.process_environment import override_environment
from kgrl.trainers.session import ray_session, restrict_to_loopback

from ray.cluster_utils import Cluster  # isort: skip

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=150)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def ray_runtime():
    """One Ray runtime for the tests that train in this process. It declares two CPUs on any machine."""
    with ray_session(include_dashboard=False, num_cpus=2, num_gpus=0):
        yield


@pytest.fixture
def cluster(request):
    """A cluster of local processes on loopback. Its head node has one CPU, or the indirect parameter's number."""
    with restrict_to_loopback() as (root, startup_variables):
        head_node_args = {
            "num_cpus": getattr(request, "param", 1),
            "num_gpus": 0,
            "include_dashboard": False,
            "temp_dir": str(root),
        }
        Path(startup_variables["TMPDIR"], "ray").mkdir()  # Cluster writes its address file there.
        with override_environment(startup_variables):
            local_cluster = Cluster(initialize_head=True, head_node_args=head_node_args)
        yield local_cluster
        local_cluster.shutdown()


@pytest.fixture(scope="session")
def synthetic_dataset_directory(tmp_path_factory):
    train, test = make_synthetic_facts()
    return write_dataset_directory(tmp_path_factory.mktemp("data") / "synthetic", train=train, test=test)


@pytest.fixture(scope="session")
def trained_model_directory(ray_runtime, synthetic_dataset_directory, tmp_path_factory):
    """The directory of a model that has learned the synthetic dataset's rule."""
    directory = tmp_path_factory.mktemp("models") / "synthetic"
    kgrl.train(synthetic_dataset_directory, directory, settings=LEARNING_SETTINGS, device="cpu")
    return directory


@pytest.fixture(scope="session")
def tiny_bert(tmp_path_factory):
    """The directory of a small, untrained BERT model, so that no test needs a download."""
    import torch
    from transformers import BertConfig, BertModel, BertTokenizer

    directory = tmp_path_factory.mktemp("bert")
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
    tokens += [":", "inverse", "of", "in", "lives", "lies", "knows", "town"]
    BertTokenizer(vocab={token: index for index, token in enumerate(tokens)}).save_pretrained(directory)
    torch.manual_seed(0)
    dimensions = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    BertModel(BertConfig(vocab_size=len(tokens), **dimensions)).save_pretrained(directory)
    return directory


@pytest.fixture
def run_cli(capsys):
    """A function that runs a command in this process and returns its stdout."""

    def run_and_capture(*arguments):
        app(list(map(str, arguments)), result_action="return_value")
        return capsys.readouterr().out

    return run_and_capture
