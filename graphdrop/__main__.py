"""`python -m graphdrop` is the `graphdrop` command."""

from graphdrop.cli.commands import main

if __name__ == "__main__":
    main()
