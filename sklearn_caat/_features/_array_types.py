"""Short names for the array types that recur in this package."""

import numpy as np
from numpy.typing import NDArray

type IndexArray = NDArray[np.integer]
type FloatArray = NDArray[np.floating]
type Float32Array = NDArray[np.float32]
type Float64Array = NDArray[np.float64]
type MaskArray = NDArray[np.bool_]
type KeyArray = NDArray[np.uint64]  # hashes of variables, categories or tokens
type StringArray = NDArray[np.object_]
