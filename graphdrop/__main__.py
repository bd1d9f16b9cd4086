"""`python -m graphdrop` is the `graphdrop` command."""

from graphdrop.cli import main

if __name__ == "__main__":
    main()
