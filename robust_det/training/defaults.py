"""The defaults that both `train` and its command line show. No torch is imported."""

METHOD = "free"
EPS = "4/255"
EPOCHS = 12
BATCH_SIZE = 4
REPLAYS = 3
STEPS = 3
OBJECTIVE = "training"
CLEAN_SHARE = 0.0
EPS_WARM_UP = 0.2
BACKBONE_FACTOR = 0.5
WEIGHT_DECAY = 0.05
FLIP = "horizontal"
CROP = 0.125
PRECISION = "auto"
VAL_EVERY = 3
LOADERS = 4
