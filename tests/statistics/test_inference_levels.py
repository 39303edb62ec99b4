"""Default tests hold their level on hard designs, and have power. `benchmarks/levels.py` is the whole study."""

import runpy

import pytest
from support import EXHAUSTIVE, ROOT

LEVELS = runpy.run_path(str(ROOT / "benchmarks" / "levels.py"))
DESIGNS, study = LEVELS["DESIGNS"], LEVELS["study"]
QUICK = {  # with the least power
    "3 treated clusters of 40": 0.35,
    "2 treated clusters of 20": 0.1,
    "one cluster of 20 holds half the rows": 0.5,
    "the same, with 2 treated": 0.45,
    "one cluster of 400 and 19 of 5, 2 treated, no effect": 0.1,
    "one cluster of 400 and 19 of 5, 2 treated, a weak effect": 0.6,
    "negative binomial, 10 rows": 0.65,
    "3 slopes jointly, 12 clusters": 0.25,
    "Poisson, 6 clusters": 0.4,
    "two ways, 30 by 8": 0.55,
    "Huber, a level of 3": 0.3,
    "0.9 quantile, a 10% dummy with five times the spread": 0.1,
    "0.9 quantile, spread proportional to a lognormal x": 0.45,
    "median of counts, two arms": 0.7,
    "Newey-West, 100 rows, autocorrelation 0.9": 0.45,
}
UNTESTABLE = [
    "1 treated cluster of 20",
    "1 treated cluster of 2",
    "3 slopes jointly, 3 clusters",
    "HC3, a level of one row",
    "Huber, a level of 1",
    "log-cosh, a level of 1",
]


@pytest.mark.parametrize("name", [name for name in DESIGNS if name not in UNTESTABLE] if EXHAUSTIVE else QUICK)
def test_level_and_power(name):
    tested, level, power = study(DESIGNS[name], 2000 if EXHAUSTIVE else 400)
    print(f"| {name} | {level:.1%} | {power:.0%} |")
    assert tested > 0.95
    assert level <= 0.08
    assert power > QUICK.get(name, level)


@pytest.mark.parametrize("name", UNTESTABLE if EXHAUSTIVE else UNTESTABLE[:4])
def test_no_test_where_the_data_cannot_support_one(name):
    assert study(DESIGNS[name], 100)[0] == 0
