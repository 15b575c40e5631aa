"""Old names, until their callers have moved."""

from gbn_keras.calling.classifier import Classifier


def Adapter(*arguments):
    found = Classifier.of(*arguments).checked()
    found.guessed = list(found.guessed)
    return found
