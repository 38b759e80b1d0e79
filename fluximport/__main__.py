import sys

from fluximport.cli.main import main

sys.exit(main())
