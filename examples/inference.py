"""Print a model's reply. Takes the flags of `coati chat`."""

import sys

from coati.cli import main

if __name__ == "__main__":
    main(["chat", *sys.argv[1:]])
