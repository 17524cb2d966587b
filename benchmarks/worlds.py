"""Generated worlds whose true facts are all known, so that the precision of any suggestion is exact.

Each has relations that follow from others, relations that follow only by chance, and relations that are random.
"""

from itertools import permutations

import numpy as np

Fact = tuple[str, str, str]


def generate_company_world(team_count: int, rng: np.random.Generator) -> list[Fact]:
    """Return teams of employees. A rule for `reviews` holds in 75% of its cases, and one for `uses` in 60%."""
    facts = []
    for team in range(team_count):
        site = f"site{rng.integers(12)}"
        tool = f"tool{rng.integers(25)}"
        members = [f"employee{team}_{index}" for index in range(rng.integers(3, 6))]
        facts += [(f"manager{team}", "leads", f"team{team}"), (f"team{team}", "based_at", site)]
        facts += [(first, "shares_office_with", second) for first, second in permutations(members[:3], 2)]
        for member in members:
            facts += [(member, "member_of", f"team{team}"), (member, "reports_to", f"manager{team}")]
            facts += [(member, "works_at", site), (member, "studied_at", f"school{rng.integers(30)}")]
            facts.append((member, "uses", tool if rng.random() < 0.6 else f"tool{rng.integers(25)}"))
            if rng.random() < 0.75:
                facts.append((f"manager{team}", "reviews", member))
    return facts


def generate_geography_world(region_count: int, rng: np.random.Generator) -> list[Fact]:
    """Return towns in a ring of regions. A rule for `ships_to` holds in 80% of its cases, and `visits` is random."""
    facts = []
    for region in range(region_count):
        country = region // 8
        neighbor = f"region{(region + 1) % region_count}"
        facts += [(f"region{region}", "borders", neighbor), (neighbor, "borders", f"region{region}")]
        facts += [(f"region{region}", "part_of", f"country{country}"), (f"port{region}", "serves", f"region{region}")]
        for index in range(rng.integers(5, 10)):
            town = f"town{region}_{index}"
            facts += [(town, "in_region", f"region{region}"), (town, "in_country", f"country{country}")]
            facts += [(town, "speaks", f"language{country % 7}"), (town, "visits", f"port{rng.integers(region_count)}")]
            if rng.random() < 0.8:
                facts.append((town, "ships_to", f"port{region}"))
    return facts


def drop_facts(facts: list[Fact], missing_fraction: float, rng: np.random.Generator) -> list[Fact]:
    """Return `facts` without a random `missing_fraction` of them."""
    return [fact for fact in facts if rng.random() >= missing_fraction]
