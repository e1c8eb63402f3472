"""Types, errors, symbolic sizes, expressions and the primitives that layers lower to."""

# sizes and division refer to each other; this is the order in which they load.
from gpufsa.core import sizes as sizes
