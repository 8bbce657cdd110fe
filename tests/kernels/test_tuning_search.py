"""The tuner's search and its statistics, on made-up times."""

import random
from itertools import product
from math import inf, log

import pytest

from nncompiler.targets import find_target
from nncompiler.tuning import racing
from nncompiler.tuning.decisions import Decisions, Winner
from nncompiler.tuning.forks import Forks
from nncompiler.tuning.problems import views_of
from nncompiler.tuning.search import Point, Search, deal, estimate, frontiers

SIZES = (8, 16, 32, 64, 128, 256)


def bowl(settings, **centre):
    return 1 + sum(log(settings[name] / value) ** 2 for name, value in centre.items()) / 4


def tiles(algorithm, predict):
    grid = product(SIZES, SIZES, (1, 2, 4, 8))
    settings = ({"algorithm": algorithm, "rows": r, "columns": c, "splits": s} for r, c, s in grid)
    return [Point(own, (predict(own),)) for own in settings]


def search_of(points, layers=1):
    return Search(sorted(points, key=lambda point: point.predicted), layers)


def converge(searches, measure):
    while any((waiting := frontiers(searches)).values()):
        for search, numbers in deal(waiting, 16).items():
            search.seconds |= {number: measure(search.points[number].settings) for number in numbers}
            search.best = search.timed[0]


def test_the_best_is_found_in_a_family_that_is_predicted_ten_times_slower():
    def predict(settings):
        return bowl(settings, rows=256, columns=256, splits=1) * (10 if settings["algorithm"] == "b" else 1)

    def measure(settings):
        return bowl(settings, rows=16, columns=32, splits=4) * (1 if settings["algorithm"] == "b" else 2)

    search = search_of([*tiles("a", predict), *tiles("b", predict)])
    converge([search], measure)
    assert search.points[search.best].settings == {"algorithm": "b", "rows": 16, "columns": 32, "splits": 4}
    assert len(search.seconds) < len(search.points) / 4


def test_the_search_steps_over_candidates_that_fail():
    search = search_of([Point({"algorithm": "a", "rows": rows}, (rows,)) for rows in range(1, 12)])
    converge([search], lambda settings: inf if settings["rows"] in (4, 5, 6) else 20 - settings["rows"])
    assert search.points[search.best].settings["rows"] == 11


def test_a_neighbour_moves_other_settings_where_it_must():
    table = [(64, 64, 4), (128, 64, 8), (256, 128, 8), (32, 64, 4)]
    search = Search([Point({"rows": r, "columns": c, "each": e}, (1.0,)) for r, c, e in table], 1)
    assert set(search.neighbours(0)) == {1, 2, 3} and set(search.neighbours(2)) == {1, 0}


def test_what_one_layer_shows_guides_the_next():
    first, second = (search_of(tiles("a", lambda settings: bowl(settings, splits=1))) for _ in range(2))
    converge([first], lambda settings: bowl(settings, rows=32, columns=32, splits=8))
    seconds = estimate([first, second])[1]
    assert second.points[seconds.index(min(seconds))].settings["splits"] == 8
    assert first.best in frontiers([first, second])[second][:8]


def test_the_pick_and_each_new_family_come_first():
    search = search_of([*tiles("a", lambda settings: bowl(settings, rows=8)), Point({"algorithm": "b"}, (1e3,))])
    assert [search.points[n].settings["algorithm"] for n in frontiers([search])[search][:2]] == ["a", "b"]


def test_the_layers_that_take_most_time_get_most_candidates():
    rare, common = (search_of(tiles("a", lambda settings: 1.0), layers) for layers in (1, 20))
    dealt = deal({rare: list(range(50)), common: list(range(50))}, 11)
    assert (len(dealt[rare]), len(dealt[common])) == (3, 8)


def noisy_race(monkeypatch, seed, noise, **speeds):
    """The device slows down by half as it goes."""
    chance, turns = random.Random(seed), []
    monkeypatch.setattr(racing, "now", lambda: 0.0)

    def entrant(seconds):
        return lambda: turns.append(1) or seconds * (1 + len(turns) / 100) * chance.lognormvariate(0, noise)

    return racing.race({name: entrant(seconds) for name, seconds in speeds.items()}, until=1.0, kept=["old"])


def test_noise_and_drift_are_seldom_taken_for_gain(monkeypatch):
    races = (noisy_race(monkeypatch, seed, 0.05, old=1.0, new=1.0) for seed in range(200))
    assert sum(racing.champion(times, "old") == "new" for times in races) <= 6


def test_a_gain_shows_through_noise_and_the_hopeless_leave_early(monkeypatch):
    for seed in range(20):
        times = noisy_race(monkeypatch, seed, 0.03, old=1.0, new=0.9, slow=3.0)
        assert racing.champion(times, "old") == "new" and len(times["slow"]) == 1


@pytest.mark.parametrize(("latest", "champion"), [(0.0, "old"), (1.0, "new")])
def test_a_large_gain_in_doubt_gets_more_rounds_if_there_is_time(latest, champion, monkeypatch):
    monkeypatch.setattr(racing, "now", lambda: 0.5)
    disturbed = iter([0.5, 0.5, 3.0, *[0.5] * 30])
    times = racing.race({"old": lambda: 1.0, "new": disturbed.__next__}, 0.0, ["old"], latest)
    assert racing.champion(times, "old") == champion and len(times["new"]) < 10


def test_each_choice_of_a_target_changes_it_and_none_of_its_limits():
    for name in ("nvidia", "nvidia-hopper", "cpu-avx2"):
        target, own, asked = find_target(name, None), find_target("nvidia-hopper,compute_units=100", None), Decisions()
        assert asked.amend(target, own) is target
        for choice, value in ((choice, value) for choice, values in asked.offered.items() for value in values):
            amended = Decisions({choice: value}).amend(target, own)
            changed = {field for field, old in target.to_json().items() if amended.to_json()[field] != old}
            assert len(changed) == 1 and not any(field.startswith(("max_", "has_", "local_")) for field in changed)


def test_a_stored_value_that_is_no_longer_offered_is_ignored():
    decisions = Decisions({"size": 7})
    assert decisions.choose("size", 4, [2, 8]) == 4 and decisions.offered == {"size": [2, 8]}


def test_only_distinct_sets_of_winners_are_offered():
    decisions = Decisions(winners={"a": Winner({}, 1.05, True), "b": Winner({}, 1.5, False)})
    assert list(decisions.winners_among("abc", 0)) == ["a", "b"]
    assert list(decisions.offered.values()) == [["unchained", "none"]]


def test_a_larger_device_is_a_second_view_with_the_same_limits():
    target, own = find_target("intel-gpu", None), find_target("nvidia-hopper", None)
    _, view = views_of(target, own)
    assert (view.compute_units, view.max_work_group, view.tensor_cores) == (132, target.max_work_group, "")
    assert views_of(own, own) == [own]


@pytest.mark.parametrize("count", [1, 2])
def test_forks_run_closures_and_pass_on_errors(count):
    table = {"a": 1}
    with Forks(lambda key: table[key], count) as forks:
        assert forks.submit("a")(inf) == 1
        with pytest.raises(KeyError):
            forks.submit("b")(inf)
