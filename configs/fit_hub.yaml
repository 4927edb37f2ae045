# MOTIFS in SGDet on a frozen DETR and a frozen DINOv2, for a few hundred photos of COCO's classes.
# `sgg fit --detector` trains this config, and sets the data, the schedule and a cache.
DATALOADER:
  NUM_WORKERS: 2
  SIZE_DIVISIBILITY: 32
INPUT:
  MIN_SIZE_TRAIN: [384]
  MAX_SIZE_TRAIN: 576
  MIN_SIZE_TEST: 384
  MAX_SIZE_TEST: 576
  HORIZONTAL_FLIP_PROB_TRAIN: 0.0  # a flip would swap left and right in the labels
MODEL:
  RELATION_ON: true
  DETECTOR:
    NAME: Hub
    OPTIONS:
      backbone: facebook/dinov2-small
      detector: facebook/detr-resnet-50
      size: 384
    RELABEL: true  # the data's labels are seldom COCO's 80 class names
  ROI_HEADS:
    SCORE_THRESH: 0.1
    DETECTIONS_PER_IMG: 32
  ROI_BOX_HEAD:
    POOLER_RESOLUTION: 2
    POOLER_SAMPLING_RATIO: 2
    MLP_HEAD_DIM: 256
  ROI_RELATION_HEAD:
    PREDICTOR: MotifPredictor
    USE_GT_BOX: false
    EMBED_DIM: 64
    CONTEXT_HIDDEN_DIM: 128
    CONTEXT_POOLING_DIM: 256
    FREQUENCY_SMOOTHING: 20.0
    BATCH_SIZE_PER_IMAGE: 32
    REQUIRE_BOX_OVERLAP: false
    ADD_GTBOX_TO_PROPOSAL_IN_TRAIN: true
SOLVER:
  OPTIMIZER: AdamW
  IMS_PER_BATCH: 4
  BASE_LR: 0.0003
  BIAS_LR_FACTOR: 1.0
  WEIGHT_DECAY: 0.05
  MAX_ITER: 1000
  WARMUP_ITERS: 50
  WARMUP_FACTOR: 0.05
  SCHEDULE:
    TYPE: WarmupCosineLR
  PRE_VAL: false
  LOG_PERIOD: 50
  KEEP_CHECKPOINTS: 1
TEST:
  RELATION:
    REQUIRE_OVERLAP: false
