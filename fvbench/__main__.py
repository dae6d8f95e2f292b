from fvbench.cli import main

raise SystemExit(main())
