"""The entry for `accelerate launch train.py …` and `accelerate launch -m viewmill.train …`."""

import sys

from viewmill.engine.cli import main

if __name__ == "__main__":
    main(["train", *sys.argv[1:]])
