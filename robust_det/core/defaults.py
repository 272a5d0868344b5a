"""The defaults that both the Python calls and the command line show. No torch is imported."""

ATTACK = "apgd"
EPS = "2/255"
STEPS = 10
NORM = "inf"
THREAT = "stored"
MAX_DETECTIONS = 100
THRESHOLD = 0.5
DRAWS = 4
GPU_BATCH_SIZE = 8
GPU_LOADERS = 4

PATCH_SIZE = 32
PATCH_SCALE = 0.3
PATCH_EPOCHS = 10
PATCH_LEARNING_RATE = 0.1
PATCH_SMOOTHNESS = 0.02
