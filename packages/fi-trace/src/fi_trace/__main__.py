from fi_trace.cli import main

main(prog_name="fi-trace")
