from benchmarks import chaos


def test_random_faults_lose_nothing_and_double_nothing(tmp_path):
    happened, problems = chaos.run(total=4000, faults=10, seed=3, folder=tmp_path)
    assert happened["faults with requests in flight"]
    assert not +problems
