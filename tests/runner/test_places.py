from collections import Counter

from blockq.producer.runner.places import SHORTEST_STAY, Place, Places
from blockq.store.jobs.record import Controls
from blockq.store.leases import Offer

LARGE = 500 << 20


def offers(tenant, count, size=0):
    return [Offer("batch", f"{tenant}{size}-{number}", tenant, size) for number in range(count)]


def fill(places, waiting, controls=None):
    """As a runner's looks do. Returns how many jobs of each tenant it holds."""
    while chosen := places.choose(waiting, controls or {}):
        places.keep([*(place.offer for place in places.held.values()), *chosen], 0)
    return Counter(place.tenant for place in places.held.values())


def leaving(places, now):
    return [job_id for job_id, place in places.held.items() if places.gives_way(place, now)]


def end_starts(places):
    while isinstance(place := places.begin_round(0), Place):
        places.end_round(place, 1, 0)


def test_tenant_has_a_share_of_the_memory_and_a_newcomer_always_finds_room():
    places = Places()
    assert fill(places, offers("ann", 64, LARGE)) == {"ann": 3}
    assert fill(places, offers("ann", 64)) == {"ann": 7}
    assert fill(places, offers("bob", 64)) == {"ann": 7, "bob": 34}
    assert fill(places, offers("eve", 64, LARGE))["eve"] == 1


def test_rounds_go_to_the_tenant_who_has_had_the_least_time():
    places, now, rounds = Places(), 0, Counter()
    fill(places, [*offers("ann", 20), *offers("bob", 1)])
    for _ in range(110):
        place = places.begin_round(now)
        now += {"ann": 10, "bob": 1}[place.tenant]
        places.end_round(place, 0, now)
        rounds[place.tenant] += 1
    assert rounds == {"ann": 10, "bob": 100}


def test_long_rounds_hold_up_no_other_tenant_and_a_tenant_has_at_most_two():
    places = Places()
    fill(places, [offer for tenant in "abcde" for offer in offers(tenant, 3)])

    def begun(now):
        return "".join(
            p.tenant for _ in range(20) if isinstance(p := places.begin_round(now), Place)
        )

    assert sorted(begun(0)) == list("abcd")
    assert sorted(begun(1) + begun(2) + begun(3)) == list("abcdee")


def test_jobs_that_compute_take_turns_and_a_light_one_passes_them():
    places = Places()
    fill(places, [offer for tenant in "abc" for offer in offers(tenant, 1)])
    for place in [places.begin_round(0) for _ in "abc"]:
        places.end_round(place, 0, 0.001 if place.tenant == "c" else 0.1)
    begun = [places.begin_round(1) for _ in "abc"]
    assert [place.tenant for place in begun if isinstance(place, Place)] == ["c", "a"]
    assert places.begin_round(2).tenant == "b"  # by then, the others' rounds are long


def test_jobs_of_one_rank_rotate_once_they_have_stayed():
    places = Places()
    fill(places, offers("ann", 4, LARGE))
    assert not leaving(places, 1000)  # they are still starting
    end_starts(places)
    assert not leaving(places, SHORTEST_STAY - 1)
    assert len(leaving(places, SHORTEST_STAY)) == 1


def test_earlier_deadline_takes_a_place_at_once_and_keeps_it():
    places, (soon, later, paused, urgent) = Places(), offers("ann", 4, LARGE)
    controls = {soon.id: Controls(deadline=2), later.id: Controls(deadline=3)}
    controls |= {paused.id: Controls(paused=True, deadline=1), urgent.id: Controls(deadline=1)}
    fill(places, [soon, later, paused], controls)
    fill(places, [urgent], controls)
    assert leaving(places, 0) == [paused.id]
    places.keep([soon, later], 0)
    fill(places, [paused, urgent], controls)
    end_starts(places)
    assert urgent.id in places.held
    assert not leaving(places, 1000)


def test_job_leaves_when_its_tenants_jobs_turn_out_to_be_large():
    places, small = Places(), offers("ann", 4)
    fill(places, small)
    places.keep([Offer("batch", offer.id, "ann", LARGE) for offer in small], 0)
    assert leaving(places, 0) == [small[-1].id]
