from ingest.commands.cli import main

main()
