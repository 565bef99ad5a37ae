"""A minimal server that implements Ouroboros' interface to a runner. Start it with `python server.py`."""

from refserver.boot import main

if __name__ == "__main__":
    main()
