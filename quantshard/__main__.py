from quantshard.cli import main

raise SystemExit(main())
