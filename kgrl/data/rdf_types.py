"""Keeps entity types consistent with the graph's `rdf:type` facts, which remain facts."""

from collections import defaultdict

import numpy as np

from kgrl.data.fact_keys import unpack_facts
from kgrl.data.fact_tables import FactTables
from kgrl.data.vocabulary import Vocabulary, normalize_type, unite_types

TYPE_RELATION_IDS = ("http://www.w3.org/1999/02/22-rdf-syntax-ns#type", "rdf:type")


def find_type_relations(relations: Vocabulary) -> list[int]:
    """Return the indices of the `relations` that are `rdf:type`."""
    return [relations.index(id_) for id_ in TYPE_RELATION_IDS if id_ in relations]


def update_rdf_types(tables: FactTables, old: FactTables | None = None) -> None:
    """Give the entities of `tables` the types that its edges state, in place of those that the edges of `old` did.

    `tables` is an edited copy of `old`. A held-out fact gives no type, since training must not see it.
    """
    stated_types = _collect_stated_types(tables)
    old_types = {} if old is None else _collect_stated_types(old)
    types = tables.entities.types
    if indices := stated_types.keys() | old_types.keys():
        tables.entities = tables.entities.replace_types(
            {i: unite_types(set(types[i]).difference(old_types.get(i, ())), stated_types.get(i, ())) for i in indices}
        )


def _collect_stated_types(tables: FactTables) -> dict[int, list[str]]:
    """Return the names of each entity's classes, by entity index. A blank node is not a named class."""
    entities = tables.entities
    types = defaultdict(list)
    if relations := find_type_relations(tables.relations):
        facts = unpack_facts(tables.keys["train"])
        for head, tail in facts[np.isin(facts[:, 1], relations), ::2].tolist():
            if not entities.ids[tail].startswith("_:"):
                types[head].append(normalize_type(entities.names[tail]))
    return types
