from tests.cli.conftest import blockq as blockq
from tests.cli.conftest import command as command
from tests.cli.conftest import on_queue as on_queue
from tests.cli.conftest import own_surroundings as own_surroundings
from tests.cli.conftest import start as start
from tests.files.counting import engine as engine
