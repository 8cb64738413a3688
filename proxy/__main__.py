from proxy.app.cli.main import main

main()
