from fi_bench.cli import main

main(prog_name="python -m fi_bench")
