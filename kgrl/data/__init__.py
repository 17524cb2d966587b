"""Data loading: reads input files and converts their facts to index arrays."""

from pathlib import Path

from kgrl.data.dataset import Dataset
from kgrl.data.loader import Data, read, read_facts
from kgrl.data.registry.resolver import dataset_folder
from kgrl.data.vocabulary import Vocabulary

DEMO: Path = Path(__file__).parent / "demo"
"""The directory of the packaged graph of cities and countries."""

__all__ = ["DEMO", "Data", "Dataset", "Vocabulary", "dataset_folder", "read", "read_facts"]
