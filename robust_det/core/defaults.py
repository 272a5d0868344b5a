"""The defaults that both the Python calls and the command line show. No torch is imported."""

ATTACK = "ap-descent"
SOURCE = "timm/resnet18.a1_in1k"  # of the attacks that need a source model
NO_SOURCE = "none"
EPS = "2/255"
STEPS = 10  # of every attack but AP descent, which goes on until it converges
NOTICEABLE_AP = 0.01  # one point
NORM = "inf"
THREAT = "stored"
MAX_DETECTIONS = 100
THRESHOLD = 0.5
DRAWS = 4
SCORED_DRAWS = 8
GPU_BATCH_SIZE = 8
GPU_LOADERS = 4

AVERAGED_SHARE = 0.2  # of a training

PATCH_SCALES = {"centre": 0.3, "chest": 0.2}  # for each placement
PATCH_SIZE = 32
PATCH_EPOCHS = 20
