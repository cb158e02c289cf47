from autodeploy.cli import main

main()
