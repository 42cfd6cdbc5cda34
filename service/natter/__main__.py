from natter.cli.main import main

main()
