"""Settles which images, labels and preprocessing an evaluation of a model uses."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np

from gbn_cli.arguments import as_flags
from gbn_cli.loading import LoadedModel
from gbn_core.errors import InputError
from gbn_core.pixels import RESIZE_RULES
from gbn_core.predictor import Predictor
from gbn_core.preprocessing import Preprocessing
from gbn_core.source import Shape
from gbn_keras.calling.measuring import measuring
from training.class_order import better_order, sample_for_order
from training.data import Data, Split, require_test, stratified_sample
from training.data.labelling import BY_NUMBER, BY_POSITION, CLASSES_FILE, for_outputs
from training.data.split import ImageShape
from training.model_data import class_names_for, data_for, image_shape_for
from training.preprocessing_search import Search, Trial, likeliest_for, usual_trials

# Of an image for a model with open sides. One gradient of a ResNet-50 then takes about 2 GB.
MOST_PIXELS = 2**20
MOST_TRIED = 256
_CLASSES_SHOWN = 8
# Counted classes fit by luck where the first are the model's own first, as is ImageNet's tench.
_BY_LUCK, _FEWEST_ANSWERS = 0.15, 8


@dataclass
class Audit:
    """A model, and the data that it is evaluated on. `of` builds one.

    Attributes:
        source: What `--data` named.
        findings: What was settled, in sentences.
        warnings: What is left in doubt.
    """

    model: LoadedModel
    data: Data
    source: str
    findings: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    @classmethod
    def of(
        cls,
        model: LoadedModel,
        source: str,
        size: Sequence[int] | None,
        resize: str | None,
        rules: int,
        finds_out: bool,
        is_renamed: bool = False,
    ) -> Self:
        """
        Args:
            finds_out: If false, the images and preprocessing are as in earlier releases.
            is_renamed: Whether the model's class names are the user's, and not its file's.
        """
        usual: list[ImageShape] = []

        def own_size(stored: ImageShape) -> tuple[int, int]:
            usual.append(stored)
            return _within_memory(image_shape_for(model), stored)

        is_ours = model.is_trained_here and not model.is_packaged
        options: dict[str, Any] = {"resize": resize, "rules": rules}
        if finds_out:
            options |= {"split": is_ours, "choose_size": own_size}
        audit = cls(model, data_for(source, size, model, False, **options), source)
        require_test(audit.data)
        if is_renamed or not model.is_from_a_run or audit.data.labelling.basis == BY_POSITION:
            with measuring(model.opened):
                audit._try_the_model(
                    finds_out, is_rule_open=not (resize or model.metadata.resize_rule)
                )
        audit._tell_labels()
        if usual and audit.data.resized:
            audit._tell_size(usual[0])
        if is_ours and audit.data.is_our_split:
            audit.findings.append(
                "gbn-keras may have trained this model on these images, so only the fifth that it "
                "sets aside is used. If they are all new to it, move them into a folder named test."
            )
        return audit

    def _try_the_model(self, finds_out: bool, is_rule_open: bool) -> None:
        predictor = self.model.predictor(self.data.image_shape)
        if not class_names_for(self.model, predictor.num_classes):
            self.data = for_outputs(self.data, self.source, predictor.num_classes)
        if not finds_out:
            return
        others: dict[str, Trial] = {}
        # Every export states [0, 1], even if its maker forgot to say what the model takes.
        is_mere_export = self.model.metadata.is_stored and not self.model.is_trained_here
        if self.model.states_preprocessing and (self.model.is_wrapped or not is_mere_export):
            if is_rule_open:
                self._found_resize_rule(Trial(predictor, self._sample()))
            if not self.model.preprocessing.has_values:
                self.findings.insert(
                    0, "The model is given the preprocessing that its file states."
                )
        else:
            search = self._search_preprocessing(predictor)
            if is_rule_open and self._found_resize_rule(search.trials[self._taken(search)]):
                search = self._search_preprocessing(predictor)
            predictor, others = self._take_preprocessing(search), search.finishers
        self._check_order(predictor, others)

    def _sample(self) -> Split:
        return stratified_sample(self.data.test, MOST_TRIED, seed=0)

    def _taken(self, search: Search) -> str:
        """What the user stated is kept, whatever did better."""
        return search.first if self.model.preprocessing.has_values else search.winner

    def _search_preprocessing(self, predictor: Predictor) -> Search:
        is_hinted = predictor.preprocessing.has_values or self.model.metadata.is_stored
        trials = usual_trials(predictor, self._sample(), self.model.preprocessing.bgr)
        return Search(trials, None if is_hinted else likeliest_for(predictor))

    def _found_resize_rule(self, trial: Trial) -> bool:
        trials, pixels = {self.data.resize_rule: trial}, trial.sample.images(slice(16))
        for rule in RESIZE_RULES:
            sample = trial.sample.resized_by(rule)
            if rule not in trials and not np.array_equal(sample.images(slice(16)), pixels):
                trials[rule] = Trial(trial.predictor, sample)
        if len(trials) == 1 or (search := Search(trials)).winner == search.first:
            return False
        self.data = replace(
            self.data, test=self.data.test.resized_by(search.winner), resize_rule=search.winner
        )
        self.findings.append(
            f"The resize rule was found out: --resize {search.winner}. "
            f"{search.scores(search.winner, search.first)}"
        )
        return True

    def _take_preprocessing(self, search: Search) -> Predictor:
        is_stated, taken = self.model.preprocessing.has_values, self._taken(search)
        trial = search.trials[taken]
        predictor = trial.predictor

        def named(name: str) -> str:
            found = search.trials[name].predictor.preprocessing
            flags = as_flags(Preprocessing(found.scale, found.mean, found.std, bgr=found.bgr))
            return f"{name} ({' '.join(flags)})"

        if taken != search.first:
            self.model = replace(self.model, preprocessing=predictor.preprocessing)
            said = f"Preprocessing was found out: the model takes {named(taken)}."
            self.findings.insert(0, f"{said} {search.scores(taken, search.first)}")
        elif not is_stated:
            self.findings.insert(
                0,
                f"The model is given {taken}: no other usual preprocessing was clearly better on "
                f"{len(trial.labels)} clean images. --scale, --mean, --std and --bgr set another.",
            )
        if (rival := search.winner if is_stated else search.rival) and rival != taken:
            self.warnings.append(
                f"The model may take {named(rival)}. {search.scores(rival, taken)} The figures "
                "depend on it, so state the right one."
            )
        return predictor

    def _check_order(self, predictor: Predictor, others: dict[str, Trial]) -> None:
        """Wrong labels hide the right preprocessing, so the `others` are looked at too."""
        labelling = self.data.labelling
        is_guess = labelling.basis == BY_POSITION
        trial = Trial(predictor, sample_for_order(self.data.test, has_every_class=is_guess))
        trial.extend(len(trial.sample))
        orders = [better_order(labelling, trial.labels, trial.predicted)]
        for other in others.values():
            order = better_order(labelling, other.labels, other.predicted)
            if order and order.fit > max(each.accuracy for each in others.values()):
                orders.append(
                    order if replace(order, accuracy=trial.accuracy).is_sweeping else None
                )
        if best := max(filter(None, orders), key=lambda order: order.fit, default=None):
            said = (
                f"The classes of {self.source} were matched to the model's outputs by "
                f"{labelling.basis}, but its answers fit {best.description}. That gets "
                f"{best.fit:.0%} of a sample right, against {trial.accuracy:.0%}."
            )
            if best.is_good and (is_guess or best.is_sweeping):
                raise InputError(f"{said} Give {CLASSES_FILE}, named as in the data.")
            self.warnings.append(f"{said} Check the order of the classes.")
        self._refuse_mere_counting(trial)

    def _refuse_mere_counting(self, trial: Trial) -> None:
        """With one image a class, no other order can show itself."""
        labelling, count = self.data.labelling, len(self.data.labelling.labels)
        if (
            labelling.basis == BY_NUMBER
            and max(labelling.labels.values()) <= count < len(labelling.names)
            and trial.accuracy <= (_BY_LUCK if 2 * count <= len(labelling.names) else 0)
            and len(np.unique(trial.predicted)) >= _FEWEST_ANSWERS
        ):
            raise InputError(
                f"The numbers of the {count} classes of {self.source} do not seem to be those of "
                f"the model's {len(labelling.names):,} outputs: it gets {trial.right} of "
                f"{len(trial.sample)} images right. Call each class by its output's number, or "
                f"give {CLASSES_FILE}."
            )

    def _tell_labels(self) -> None:
        labelling = self.data.labelling
        pairs = [
            f"{name!r} is {label}"
            + ("" if labelling.names[label] == name else f" ({labelling.names[label]!r})")
            for name, label in list(labelling.labels.items())[:_CLASSES_SHOWN]
        ]
        if more := len(labelling.labels) - len(pairs):
            pairs.append(f"and {more:,} more, as images.csv shows")
        self.findings.append(
            f"Classes are matched to the model's outputs by {labelling.basis}: {', '.join(pairs)}."
        )

    def _tell_size(self, stored: ImageShape) -> None:
        usual, used = (f"{shape[0]}x{shape[1]}" for shape in (stored, self.data.image_shape))
        if usual == used:
            self.findings.append(f"The model takes any size, and gets the images' usual {used}.")
        else:
            self.warnings.append(
                f"The images' usual size is {usual}, and they are brought to {used} to fit the "
                "model and the memory. Give the size at which it is used with --image-size."
            )


def _within_memory(declared: Shape, stored: ImageShape) -> tuple[int, int]:
    scale = min(1, math.sqrt(MOST_PIXELS / (stored[0] * stored[1])))
    height, width = (declared[axis] or max(1, int(stored[axis] * scale)) for axis in (0, 1))
    return height, width
