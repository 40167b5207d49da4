"""Recomputation that is marked by hand, in code or by a strategy's checkpoints."""

# Pickles from earlier versions look for these here.
from refleet._recompute.region import exclude_ops_in_recompute as exclude_ops_in_recompute
from refleet._recompute.region import recompute as recompute
from refleet._recompute.region import recompute_hybrid as recompute_hybrid
from refleet._recompute.region import recompute_sequential as recompute_sequential
