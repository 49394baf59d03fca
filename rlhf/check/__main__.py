import sys

from rlhf.check import main

if __name__ == "__main__":
    main(sys.argv[1:])
