"""The one place that decides what a user leaves open, from the images, the threat and the model.

It answers in names and numbers, so that the layers, `AdversarialModel` and recipes can all ask it.
"""
