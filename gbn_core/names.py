"""The names that users choose among, listed without Keras so that `--help` answers at once."""

from typing import Literal, get_args

NormName = Literal["l1", "l2", "linf"]
SuiteName = Literal["none", "pgd", "quick", "standard", "autoattack", "paper", "paper-full"]
TrainingAttackName = Literal["pgd", "apgd", "hardened", "shrinking-pgd"]
GateLayout = Literal["pooled", "conv", "fc", "noise", "paper", "shared", "auto"]
Precision = Literal["auto", "float32", "mixed_float16", "mixed_bfloat16"]
StemStride = Literal[1, 2, 4]

NORMS: tuple[str, ...] = get_args(NormName)
SUITES: tuple[str, ...] = get_args(SuiteName)
TRAINING_ATTACKS: tuple[str, ...] = get_args(TrainingAttackName)
GATE_LAYOUTS: tuple[str, ...] = get_args(GateLayout)
PRECISIONS: tuple[str, ...] = get_args(Precision)
STEM_STRIDES: tuple[int, ...] = get_args(StemStride)

# Each is a function of `gbn_keras.models`.
ARCHITECTURES = (
    "lenet", "convnet", "bandnet", "resnet20", "resnet34", "vgg16", "wide_resnet", "wide_lenet",
    "preact_resnet18", "lipschitz_net",
)  # fmt: skip
GENERATIVE = "analysis_by_synthesis"
LIPSCHITZ = "lipschitz_net"
BACKBONES = ("resnet18", "resnet50")
BACKBONE_KEYS = ("weights", "stages", "stem_stride")
# The pretrained model that a backbone can start from, and its layers.
ROBUST_WEIGHTS, ROBUST_BACKBONE, ROBUST_STAGES = "tiny-imagenet", "resnet18", 3
# The method options that a long run of `fast` or `gbn-fast` is given.
DENSE_L1 = {"dense_l1": True, "l1_steps": 2}

# Each with its class in `gbn_keras.methods`.
METHODS = {
    "fast": "Fast",
    "gbn-fast": "FastGBN",
    "gbn-hardened": "HardenedGBN",
    "gbn": "GBN",
    "vanilla": "Vanilla",
    "pgd": "PGD",
    "avg": "AVG",
    "max": "MAX",
    "msd": "MSD",
    "trades": "TRADES",
    "pat": "PAT",
    "mn": "MN",
    "mbn": "MBN",
    "eat": "EAT",
    "ramp": "RAMP",
    "abs": "ABS",
    "certified": "Certified",
}
