"""`python -m scalemm` is the `scalemm` command."""

from scalemm.cli import main

if __name__ == "__main__":
    raise SystemExit(main())
