"""Whether lowering folds constants. `etnpu.install(fold_constants=...)` sets it, and the folding passes read it."""

enabled = True
