"""`compat check`: a linter that finds code which fails on some release of TE, transformers or PEFT.

It is an abstract interpreter. It never runs the code, and needs none of those packages ("upstream")
installed. An *install* is one release of each package, with a vendor. The interpreter walks a file
once for all installs, and tracks which of them can reach each line. A version *gate*, such as
`if is_te_min_version("2.9")`, splits that set; where the branches meet, their environments join.

A file flows through these modules:

1. `settings` lists the files, and the installs to check them against.
2. `project` drives the rest for each file, and resolves its imports from the project's other files.
3. `sources` reads and parses it. A notebook becomes one Python text.
4. `statements` visits the syntax tree, and `expressions` evaluates each expression to an abstract
   value. They hand a call to `calls`, which knows some functions by name (`idioms`), such as gates
   and `hasattr`. Those that take names as strings are modeled in `lookups`.
   `summaries` interprets each of the file's own functions, and caches its effect.
5. `references` and `calls` check every use of upstream against the registry's catalog, which
   `upstream` queries. A failure goes to the enclosing `except`, or else is recorded.
6. `diagnostics` turns the recorded failures into plain data, which the command prints.

`fixes` builds on that to rewrite code, and `baseline` hides the findings of an earlier run.

Steps 4 and 5 are plain functions that take a `Scope`. `scope` defines that mutable state, and
`values` the abstract values. Read those two first.
"""
