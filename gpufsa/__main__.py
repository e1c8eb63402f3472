"""`python -m gpufsa` is the `gpufsa` command."""

from gpufsa.cli.main import main

main()
