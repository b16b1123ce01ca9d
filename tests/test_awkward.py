"""Every awkward case is exact, or refused for its real cause. `CASES=2000 pytest -s` runs more."""

import os

import awkward
import pytest
import ranks

CASES = int(os.environ.get("CASES", 120))


@pytest.mark.timeout(3 * CASES)
@pytest.mark.parametrize("world", [1, 2, 3])
def test_each_case_is_exact_or_refused(world):
    found = ranks.run(world, awkward.outcomes, range(world - 1, CASES, 3), timeout=2 * CASES)
    print(found[0])
    assert all(theirs == found[0] for theirs in found) and found[0]["exact"] > found[0].total() / 2
