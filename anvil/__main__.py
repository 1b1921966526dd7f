from anvil.cli.main import console

raise SystemExit(console())
