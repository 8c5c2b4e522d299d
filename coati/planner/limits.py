"""The limits on the memory of generation, which rollouts keep and plans count on."""

BLOCK = 32  # tokens in a block of the cache
GROWTH = 1.25  # growing copies the cache, so it takes some room ahead
CPU_CACHE_BYTES = 2**30  # fixed, so that a run repeats bit for bit whatever memory is free
MOST_LOGITS = {"cpu": 2**24, "cuda": 2**26}  # in a step, which bounds its rows
LASTING_SHARE = 0.1  # of a GPU's memory, for the cache and rounded weights that graphs keep between rollouts
ROOMY_SHARE = 0.8  # they are kept only while they and the run's peak take no more of it than this
