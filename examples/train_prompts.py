"""PPO. Takes the flags of `coati ppo`."""

import sys

from coati.cli import main

if __name__ == "__main__":
    main(["ppo", *sys.argv[1:]])
