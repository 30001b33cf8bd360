"""`python -m ulps`."""

from .cli import main

main()
