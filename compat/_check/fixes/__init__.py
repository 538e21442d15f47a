"""`compat check --fix`: replaces guards, gates and moved imports with te-compat's calls.

1. `planning` walks a file that the checker has interpreted, and tracks a `context`: which releases
   reach each statement, and which packages must be installed there.
2. `guards` and `gates` decide what can go. They describe each change as plain data, in `edits`.
3. `rewriting` applies the changes with LibCST, which keeps comments and layout. No other module
   needs that library, so `--select` works without it.
4. `files` repeats those steps until nothing changes, since one fix can make way for another.
"""
