from .cli import main

main(prog_name="python -m fi_generate")
