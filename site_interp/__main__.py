import sys

from site_interp.cli import main

sys.exit(main())
