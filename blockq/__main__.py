import sys

from blockq.cli import main

sys.exit(main())
