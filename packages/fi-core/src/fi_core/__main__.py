from fi_core.cli import main

main(prog_name="fi-core")
