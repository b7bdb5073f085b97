"""Block diffusion: a reply grows a block at a time, and each block is filled in over several passes."""
