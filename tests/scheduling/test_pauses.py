"""A step that has paused takes turns with the interactive sequences that overtake it."""

from blockq.worker.scheduling.line import PATIENCE
from tests.scheduling.simulation import PAGE, Simulation
from tests.scheduling.test_scheduler import distinct


def paused_bulk(**sizes):
    simulation = Simulation(**sizes)
    bulk = [simulation.add(distinct(name, 3 * PAGE), 2, priority="bulk") for name in (1, 2)]
    return simulation, bulk, simulation.step(pause=True)


def test_chat_goes_first_then_takes_turns_and_nothing_is_computed_twice():
    simulation, bulk, paused = paused_bulk()
    chat = simulation.add(distinct(1, 2 * PAGE), 9, priority="interactive")
    for made in (1, 2, 3):
        assert simulation.step().sequences == [chat]
        assert chat.made == made
        assert simulation.step(pause=made < 3) is paused
    assert simulation.step().sequences == [chat, *bulk]
    assert [each.prefilled for each in bulk] == [3 * PAGE] * 2


def test_paused_step_goes_on_under_endless_interactive_prompts():
    simulation, bulk, _ = paused_bulk()
    for name in range(PATIENCE + 1):
        assert not bulk[0].made
        simulation.add(distinct(10 + name, 64), priority="interactive")
        simulation.step()
    assert bulk[0].made


def test_chat_that_needs_the_paused_steps_pages_gets_them_at_once():
    simulation, _, _ = paused_bulk(pages=8)
    chat = simulation.add(distinct(9, 4 * PAGE), priority="interactive")
    simulation.step()
    assert chat.made == 1
    simulation.finish()


def test_cancel_costs_the_others_of_a_paused_step_nothing_and_the_last_frees_it():
    simulation, bulk, paused = paused_bulk()
    simulation.remove(bulk[0])
    assert simulation.pool.held == 6  # the step has yet to write them
    assert simulation.step(pause=True) is paused
    simulation.remove(bulk[1])
    assert (simulation.pool.held, simulation.scheduler.paused) == (0, None)


def test_chat_does_not_overtake_an_earlier_chats_prompt():
    simulation = Simulation()
    simulation.add(distinct(1, 20), priority="interactive")
    paused = simulation.step(pause=True)
    simulation.add(distinct(2, 20), priority="interactive")
    assert simulation.step() is paused
