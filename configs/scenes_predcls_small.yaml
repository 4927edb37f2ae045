# Any head in PredCls on synthetic scenes, in seconds on a CPU, on a frozen random backbone:
#   sgg demo --vague --data-only --scenes 2000 --out output/vague
#   sgg train --config-file configs/scenes_predcls_small.yaml
OUTPUT_DIR: ./output/scenes_predcls_small
DATASETS:
  TRAIN: [output/vague/data/vg/VG-SGG-with-attri.h5]
  TEST: [output/vague/data/vg/VG-SGG-with-attri.h5]
  VG_VAL_IMAGES: 50
DATALOADER:
  NUM_WORKERS: 0
  SIZE_DIVISIBILITY: 32
INPUT:
  MIN_SIZE_TRAIN: [160]
  MAX_SIZE_TRAIN: 192
  MIN_SIZE_TEST: 160
  MAX_SIZE_TEST: 192
  TO_BGR255: false
  PIXEL_MEAN: [0.85, 0.85, 0.85]
  PIXEL_STD: [0.25, 0.25, 0.25]
MODEL:
  RELATION_ON: true
  BACKBONE:
    CONV_BODY: R-10-FPN
    NORM: group
  GROUP_NORM:
    NUM_GROUPS: 4
  RESNETS:
    STEM_OUT_CHANNELS: 16
    RES2_OUT_CHANNELS: 16
    BACKBONE_OUT_CHANNELS: 16
  RPN:
    RPN_MID_CHANNEL: 16
  ROI_BOX_HEAD:
    POOLER_RESOLUTION: 5
    POOLER_SCALES: [0.25]
    POOLER_SAMPLING_RATIO: 2
    MLP_HEAD_DIM: 128
  ROI_RELATION_HEAD:
    PREDICTOR: MotifPredictor
    USE_GT_BOX: true
    USE_GT_OBJECT_LABEL: true
    EMBED_DIM: 16
    CONTEXT_HIDDEN_DIM: 48
    CONTEXT_POOLING_DIM: 128
    BATCH_SIZE_PER_IMAGE: 24
    TRANSFORMER:
      OBJ_LAYER: 1
      REL_LAYER: 1
      NUM_HEAD: 4
      KEY_DIM: 12
      VAL_DIM: 12
      INNER_DIM: 96
    CAUSAL:
      SPATIAL_FOR_VISION: true
SOLVER:
  OPTIMIZER: AdamW
  IMS_PER_BATCH: 4
  BASE_LR: 0.0005
  BIAS_LR_FACTOR: 1.0
  WEIGHT_DECAY: 0.01
  MAX_ITER: 400
  WARMUP_ITERS: 30
  WARMUP_FACTOR: 0.1
  SCHEDULE:
    TYPE: WarmupCosineLR
  TO_VAL: false
  LOG_PERIOD: 100
