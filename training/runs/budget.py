"""Fits a run's length to its minutes."""

import math
from dataclasses import dataclass

from training.recipes import Recipe
from training.runs.timing import AttackTiming, TrainingTiming

# Of the minutes: what is kept against a wrong estimate, and what is kept for attacks.
MARGIN, ATTACK_SHARE = 0.07, 0.35
# Attacks get more if they need it for this many images, once training has had this many epochs.
WANTED_EXAMPLES, ENOUGH_EPOCHS = 120, 10
# Training keeps this share even where the attacks' fixed costs leave less.
LEAST_TRAINING_SHARE = 0.25
VALIDATION_SHARE = 0.1  # of the training time
# Schedules and the collapse guard need a few epochs; of more images than that, a sample serves.
FEWEST_EPOCHS = 3
FEWEST_EXAMPLES = 8
LIKELY_SURVIVAL = 0.55


@dataclass(frozen=True)
class Forecast:
    """A run's costs, from its timings and its numbers of images."""

    training: TrainingTiming
    attacks: AttackTiming
    elapsed: float
    train_images: int
    validation_images: int
    test_images: int
    classes: int

    def fitted(self, recipe: Recipe) -> Recipe:
        """Settles the keys in `to_fit`, except `examples`, which waits for the trained model."""
        open_keys = set(recipe.to_fit or ())

        def candidate(epochs: int, images: int | None) -> Recipe:
            changes = {"epochs": epochs, "train_examples": images}
            if "validate_every" in open_keys:
                epoch = (images or self.train_images) * self.training.learn
                every = math.ceil(self._validation_seconds / (VALIDATION_SHARE * epoch))
                changes["validate_every"] = max(min(every, math.ceil(epochs / 2)), 1)
            to_fit = [key for key in open_keys if key == "examples"]
            return recipe.model_copy(update={**changes, "to_fit": to_fit})

        best = candidate(recipe.epochs, recipe.train_examples)
        if not recipe.minutes:
            return best
        attacking = self._examples(recipe, math.inf) * self._attack_seconds
        if "examples" in open_keys:
            enough = candidate(min(ENOUGH_EPOCHS, recipe.epochs), recipe.train_examples)
            spare = self._usable(recipe) - self._training(enough)
            wanted = min(WANTED_EXAMPLES * self._attack_seconds, spare)
            share = ATTACK_SHARE * usable_seconds(recipe) - self.attacks.setup
            attacking = min(attacking, max(share, wanted, FEWEST_EXAMPLES * self._attack_seconds))
        allowed = max(
            self._usable(recipe) - attacking, LEAST_TRAINING_SHARE * usable_seconds(recipe)
        )
        fewest = FEWEST_EPOCHS if "train_examples" in open_keys else 1
        while "epochs" in open_keys and best.epochs > fewest and self._training(best) > allowed:
            best = candidate(best.epochs - 1, best.train_examples)
        images, least = self.train_images, max(recipe.batch_size, self.classes)
        while "train_examples" in open_keys and images > least and self._training(best) > allowed:
            images = max(int(0.97 * images), least)
            best = candidate(best.epochs, images)
        return best

    def examples(self, recipe: Recipe) -> int:
        """How many test images are likely to be attacked."""
        return self._examples(recipe, self._usable(recipe) - self._training(recipe))

    def seconds(self, recipe: Recipe) -> float:
        """Of the whole run."""
        return self._fixed + self._training(recipe) + self.examples(recipe) * self._attack_seconds

    def _examples(self, recipe: Recipe, seconds: float) -> int:
        return min(examples_within(recipe, seconds, self._attack_seconds), self.test_images)

    def _training(self, recipe: Recipe) -> float:
        timing = self.training
        images = min(recipe.train_examples or self.train_images, self.train_images)
        validations = math.ceil(recipe.epochs / (recipe.validate_every or 1))
        return (
            images * (timing.first_read + recipe.epochs * timing.learn)
            + recipe.epochs * timing.checkpoint
            + validations * self._validation_seconds
        )

    def _usable(self, recipe: Recipe) -> float:
        return usable_seconds(recipe) - self._fixed

    @property
    def _fixed(self) -> float:
        return self.elapsed + self.training.setup + self.attacks.fixed(self.test_images)

    @property
    def _validation_seconds(self) -> float:
        return self.validation_images * self.training.validate

    @property
    def _attack_seconds(self) -> float:
        return self.attacks.per_image(dict.fromkeys(self.attacks.by_norm, LIKELY_SURVIVAL))


def usable_seconds(recipe: Recipe) -> float:
    return 60 * (recipe.minutes or math.inf) * (1 - MARGIN)


def examples_within(recipe: Recipe, seconds: float, seconds_per_image: float) -> int:
    """The test images to attack: the recipe's, or as many of them as fit."""
    if "examples" not in (recipe.to_fit or ()) or not seconds_per_image:
        return recipe.examples
    return int(min(recipe.examples, max(seconds / seconds_per_image, FEWEST_EXAMPLES)))


def examples_left(
    recipe: Recipe,
    timing: AttackTiming,
    elapsed: float,
    history: list[dict[str, float]],
    test_images: int,
) -> int:
    """The test images to attack after training, when validation shows how many will survive."""
    last = history[-1]
    unproven = last["val_clean_accuracy"] - last.get("val_certified_accuracy", 0.0)
    survival = {norm: last.get(f"val_{norm}_accuracy", unproven) for norm in timing.by_norm}
    seconds = usable_seconds(recipe) - elapsed - timing.fixed(test_images)
    return examples_within(recipe, seconds, timing.per_image(survival))
