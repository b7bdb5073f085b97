"""Times our operators beside their peers. Run it as `python -m fi_bench`."""
