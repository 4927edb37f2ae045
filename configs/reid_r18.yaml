# Re-identification with a ResNet-18, after the baseline of Luo et al. (2019), on a short schedule.
# MAX_ITER is six epochs of Market-1501. See docs/reid.md.
TASK: reid
DTYPE: bfloat16  # on a CPU without bfloat16, set float32
OUTPUT_DIR: output/reid
MODEL:
  WEIGHT: hf://timm/resnet18.a1_in1k
  BACKBONE:
    CONV_BODY: R-18-FPN  # only the ResNet is used, without the FPN
  RESNETS:
    RES2_OUT_CHANNELS: 64
    STRIDE_IN_1X1: false
INPUT:
  TO_BGR255: false
  PIXEL_MEAN: [0.485, 0.456, 0.406]
  PIXEL_STD: [0.229, 0.224, 0.225]
DATALOADER:
  NUM_WORKERS: 2
REID:
  HEAD_LR_FACTOR: 0.25
  CROPS_PER_IDENTITY: 3
  TRIPLET_NORMALISED: true  # at this learning rate, the features before the batch norm would collapse
  TRIPLET_WEIGHT: 2.0
  MAX_SHIFT: 4
  ERASE_PROB_TRAIN: 0.2
SOLVER:
  OPTIMIZER: AdamW
  IMS_PER_BATCH: 48  # 16 identities x 3 crops, which divides among 2, 3, 4, 6 or 8 processes
  BASE_LR: 2.0e-04  # high, because these ImageNet weights have ten times the usual magnitude
  BIAS_LR_FACTOR: 1.0
  WEIGHT_DECAY: 0.03
  MAX_ITER: 1600
  WARMUP_ITERS: 60
  WARMUP_FACTOR: 0.05
  SCHEDULE:
    TYPE: WarmupCosineLR
  PRE_VAL: false
  VAL_PERIOD: 500
  LOG_PERIOD: 50
  CHECKPOINT_PERIOD: 200
TEST:
  IMS_PER_BATCH: 48
