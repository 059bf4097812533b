"""``python -m sklearn_caat`` is the ``sklearn-caat`` command."""

import sys

from sklearn_caat.cli import main

if __name__ == "__main__":
    sys.exit(main())
