"""The types in the public signatures.

An alias is evaluated only on demand, so the signatures that scikit-learn inspects import neither
torch nor an optional library.
"""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
from numpy.typing import ArrayLike, NDArray

if TYPE_CHECKING:
    import matplotlib.axes
    import pandas
    import torch
    from scipy.sparse import sparray, spmatrix
    from sklearn.model_selection import BaseCrossValidator, BaseShuffleSplit
    from skorch.callbacks import Callback

type Axes = matplotlib.axes.Axes
type DataFrame = pandas.DataFrame
type Device = str | torch.device
type Label = Hashable
type Seed = int | np.random.RandomState | None

# `ArrayLike` includes data frames, tensors, Dask collections, and lists of those.
type Features = ArrayLike | sparray | spmatrix
# The type of a result follows that of X. With a union of all the types, callers would need a cast.
type ArrayResult = NDArray[Any] | Any

# `Mapping` is invariant in its keys, which here are names, indices or labels.
type PerFeature = ArrayLike | Mapping[Any, float] | None
type Bounds = Sequence[PerFeature] | Mapping[Any, Sequence[float | None]] | None
type FeatureGroups = Iterable[Label] | Callable[[str], Label] | None
type PriorCoef = ArrayLike | Mapping[Any, ArrayLike] | Callable[[str], ArrayLike | None] | None
type ClassWeight = Mapping[Any, float] | str | None
type Callbacks = Sequence[Callback | tuple[str, Callback]] | None

type PenaltyGrid = int | ArrayLike | Literal["auto"]
type Splits = int | BaseCrossValidator | BaseShuffleSplit | Iterable[Sequence[ArrayLike]] | str
type Scoring = str | Callable[..., float] | None
