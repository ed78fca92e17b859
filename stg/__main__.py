from stg.cli.main import main

main()
