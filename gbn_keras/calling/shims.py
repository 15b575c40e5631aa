"""Old names, until their callers have moved."""

import dataclasses


def install(cls):
    from gbn_keras.calling.source import Query

    cls.real = cls.attacked = property(lambda self: self)
    cls.real_outputs = lambda self, x: self.outputs(x)
    cls.limited_to = lambda self, size: self.replace(batch_size=size)
    cls.confirm_copy = lambda self, x: vars(self).update(vars(self.checked_on(x)))
    cls.settle = lambda self: None
    cls.query = lambda self: Query(self.output, self.output_type.width, self.reaches_scores)

    def detours(self):
        from gbn_keras.gradients import SkipPreprocessing, StraightThrough

        kinds = {"straight-through": StraightThrough(), "past-front": SkipPreprocessing()}
        return tuple(name for name, kind in kinds.items() if kind.applies_to(self))

    cls.detours = detours
    cls.__setattr__ = object.__setattr__


def victim_of(model, shape, batch_size=128):
    import numpy as np

    from gbn_keras.calling.wrapped import classifier_of

    return dataclasses.replace(classifier_of(model, np.zeros((1, *shape), "float32"), batch_size))
