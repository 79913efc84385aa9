from ddp_launcher.cli.main import main

main()
