"""State that lasts from one training step to the next."""

from typing import Any

import keras


class Memory(keras.Layer):
    """Variables that a method keeps between steps. Checkpoints hold them."""

    def __init__(self) -> None:
        super().__init__(dtype="float32")
        self.built = True

    def add_state(
        self,
        shape: tuple[int, ...] = (),
        combine: str = "only_first_replica",
        dtype: str = "float32",
    ) -> keras.Variable:
        """A variable of zeros. `combine` says how the replicas' updates become one."""
        return self.add_weight(
            shape=shape,
            initializer="zeros",
            dtype=dtype,
            trainable=False,
            autocast=False,
            aggregation=combine,
        )

    def on_compile(self, optimizer: keras.Optimizer) -> None:
        """Called once the classifier is built and the optimizer is known."""

    def begin_run(self, epochs: int) -> None:
        """Called before the first step of a run that ends after `epochs`, or of its resumption."""

    def begin_epoch(self) -> None:
        """Called before an epoch's first step."""

    def before_update(self, step: Any, optimizer: keras.Optimizer) -> None:
        """Called inside the compiled step, with its `Step`."""

    def end_epoch(self) -> None:
        """Called after an epoch's last step, before validation."""

    def optimizer_variables(self) -> list[keras.Variable]:
        """Those of its variables that belong to an optimizer of its own."""
        return []
