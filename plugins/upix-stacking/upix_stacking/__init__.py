"""Combiner "stacking": SLPs weighted by how well their mixture predicts held-out data."""

from upix_stacking.loo import LeaveOneOut, leave_one_out
from upix_stacking.stacking import Stacking, stacking_weights

__all__ = ["LeaveOneOut", "Stacking", "leave_one_out", "stacking_weights"]
