from opgraph.cli import main

main(prog_name="opgraph")
