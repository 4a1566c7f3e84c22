from benchmarks import chaos, chaos_jobs


def test_random_faults_lose_nothing_and_double_nothing(tmp_path):
    happened, problems = chaos.run(total=4000, faults=10, seed=3, folder=tmp_path)
    assert happened["faults with requests in flight"]
    assert not +problems


def test_kills_change_no_output_of_a_kept_job_or_a_batch(tmp_path):
    happened, problems = chaos_jobs.run(rows=120, kills=3, seed=1, folder=tmp_path, spares=0)
    assert happened["kills while a runner held work"]
    assert not +problems
