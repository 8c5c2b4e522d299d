"""Train a reward model on preference pairs. Takes the flags of `coati reward`."""

import sys

from coati.cli import main

if __name__ == "__main__":
    main(["reward", *sys.argv[1:]])
