"""Supervised fine-tuning. Takes the flags of `coati sft`."""

import sys

from coati.cli import main

if __name__ == "__main__":
    main(["sft", *sys.argv[1:]])
