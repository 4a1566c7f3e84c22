from msgspec.structs import replace

from blockq.producer.runner.places import Places
from tests.http.services import row
from tests.runner.driving import Driven, drive
from tests.runner.test_places import LARGE, fill, offers


def test_large_batch_is_validated_beside_its_tenants_large_jobs_and_then_waits(core):
    batch = Driven(core, [row("a", "a")], tenant="ann").batch
    batch.input = replace(batch.input, size=LARGE)
    places = Places()
    fill(places, offers("ann", 4, LARGE))
    assert places.choose([batch.offer], {})
    batch.total = 200_000
    assert not places.choose([batch.offer], {})


def test_only_doubled_ids_are_found_among_the_shortest_rows(core):
    ids = [*map(str, range(2000)), "7", "1999"]
    rows = [{"custom_id": one, "url": "/responses", "body": {}} for one in ids]
    drive(driven := Driven(core, rows, "/v1/responses"))
    found = [(error["code"], error["line"]) for error in driven.batch.errors]
    assert found == [("duplicate_custom_id", 2001), ("duplicate_custom_id", 2002)]
