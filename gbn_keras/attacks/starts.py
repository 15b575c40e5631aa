"""Images of other classes, from which an attack can approach the image that it attacks."""

from typing import NamedTuple

import numpy as np

from gbn_keras.attacks.losses import UNTARGETED


class StartingImages(NamedTuple):
    """Flattened images, and the classes that the model gives them."""

    images: np.ndarray
    classes: np.ndarray

    def nearest(self, images: np.ndarray, labels: np.ndarray, targets: np.ndarray) -> np.ndarray:
        """For each image the nearest of its target class, or else the image itself."""
        distances = np.square(self.images).sum(1) - 2 * images @ self.images.T
        return self._first(distances, images, labels, targets)

    def drawn(
        self,
        images: np.ndarray,
        labels: np.ndarray,
        targets: np.ndarray,
        random: np.random.Generator,
    ) -> np.ndarray:
        """For each image a random one of its target class, or else the image itself."""
        return self._first(random.random((len(images), len(self.images))), images, labels, targets)

    def _first(
        self, order: np.ndarray, images: np.ndarray, labels: np.ndarray, targets: np.ndarray
    ) -> np.ndarray:
        is_fit = np.where(
            targets[:, None] == UNTARGETED,
            self.classes != labels[:, None],
            self.classes == targets[:, None],
        )
        first = self.images[np.where(is_fit, order, np.inf).argmin(1)]
        return np.where(is_fit.any(1, keepdims=True), first, images)
