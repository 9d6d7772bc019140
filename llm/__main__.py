from llm.cli.main import main

main()
