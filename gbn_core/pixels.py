"""The range of an image's values, and the rules that bring it to a model's size."""

# Resizing and colour conversion leave values this far outside [0, 1]. They are clipped.
ROUNDING = 1e-4

# Models store these names. Other pixels need another name.
RESIZE_RULES = ("crop", "stretch", "pad")
# What a new run takes: it cuts nothing off, wherever in a photo the subject is.
WHOLE_IMAGE = "stretch"
# The first release's crop, which decodes every file at its full size.
FULL_DECODE_CROP = "center-crop-bilinear"
STORED_RESIZE_RULES = (*RESIZE_RULES, FULL_DECODE_CROP)
