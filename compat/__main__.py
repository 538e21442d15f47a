from compat._cli import main

raise SystemExit(main())
